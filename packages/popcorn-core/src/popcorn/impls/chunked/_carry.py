"""Carries a state from chunk to chunk: the only sequential part of a chunked recurrence."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from popcorn.impls.chunked._chunks import Chunks


def first_state(initial_state: Tensor | None, like: Tensor, cu_seqlens: Tensor | None, *shape: int) -> Tensor:
    """The given state, or zeros of [states, *shape], in the working precision for `like`, which is not widened."""
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    if initial_state is not None:
        return initial_state.to(dtype)
    return like.new_zeros(like.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, *shape, dtype=dtype)


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat([*pieces])


def carry(chunks: Chunks, step: Callable[..., Sequence[Tensor]], state: Tensor, *inputs: Tensor) -> list[Tensor]:
    """Run `state, *outputs = step(state, *inputs)` once for each round. Returns the outputs, then the last states.

    `state` is [states, heads, ...]; inputs and outputs are [chunks, heads, ...]. `step` sees the first two axes
    as one, which is what `bmm` takes.
    """
    states, heads = state.shape[:2]
    sizes = [count * heads for count in chunks.rounds]
    state = state.flatten(0, 1)
    outputs, finished = [], []
    # One split has one backward step. Indexing in the loop would fill a whole gradient in every round.
    for size, *pieces in zip(sizes, *(x.flatten(0, 1).split(sizes) for x in inputs), strict=True):
        if size < state.shape[0]:
            state, done = state.split([size, state.shape[0] - size])
            finished.append(done)
        state, *output = step(state, *pieces)
        outputs.append(output)
    last = _joined([state, *reversed(finished)]).unflatten(0, (states, heads))
    return [*(_joined(x).unflatten(0, (sum(chunks.rounds), heads)) for x in zip(*outputs, strict=True)), last]


def carry_decayed(chunks: Chunks, state: Tensor, decays: Tensor, writes: Tensor) -> list[Tensor]:
    """S ← decay ⊙ S + write, where the decay broadcasts. Returns the state before each chunk, and the last."""
    return carry(chunks, lambda S, decay, write: (torch.addcmul(write, decay, S), S), state, decays, writes)


def carry_linear(chunks: Chunks, state: Tensor, transitions: Tensor, writes: Tensor) -> list[Tensor]:
    """S ← transition @ S + write. Returns the state before each chunk, and the last."""
    return carry(chunks, lambda S, matrix, write: (torch.baddbmm(write, matrix, S), S), state, transitions, writes)
