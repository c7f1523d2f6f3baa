"""State and packing, as every recurrent op has them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn._ops._common import NORMAL, packed_lengths
from popcorn.spec import Int, MixedFloat, Rule, offsets_into

Offsets = Int[Tensor, "boundaries", offsets_into("seq")]
MatrixState = MixedFloat[Tensor, "states v_heads key_dim value_dim", NORMAL]

# One state for each batch entry, or for each packed sequence.
STATES = {"states": lambda batch, boundaries: batch if boundaries is None else boundaries - 1}
PACKING = [
    Rule("cu_seqlens needs the sequences packed into a batch of 1", lambda batch, boundaries: batch == 1),
    Rule("cu_seqlens needs at least two entries", lambda boundaries: boundaries >= 2),
]

Step = Callable[..., tuple[Tensor, Tensor]]


def starting_state(initial_state: Tensor | None, like: Tensor, cu_seqlens: Tensor | None, *shape: int) -> Tensor:
    """The given state in the dtype of `like`, or zeros of [states, *shape]."""
    if initial_state is not None:
        return initial_state.to(like.dtype)
    return like.new_zeros(like.shape[0] if cu_seqlens is None else len(cu_seqlens) - 1, *shape)


def each_sequence(
    run: Callable[..., tuple[Tensor, Any]], state: Tensor | None, tokens: Sequence[Tensor], cu_seqlens: Tensor | None
) -> tuple[Tensor, Any]:
    """`output, state = run(state, *tokens)` on the batch, or on each packed sequence. Either state may be None."""
    if cu_seqlens is None:
        return run(state, *tokens)
    lengths = packed_lengths(cu_seqlens, tokens[0].shape[1])
    states = [None] * len(lengths) if state is None else state.split(1)
    outputs, finals = zip(*map(run, states, *(x.split(lengths, 1) for x in tokens)), strict=True)
    return torch.cat(outputs, 1), None if finals[0] is None else torch.cat(finals)


def scan(step: Step, state: Tensor, tokens: Sequence[Tensor], cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run `state, output = step(state, *token)` along axis 1. Returns the outputs and the last state."""
    if cu_seqlens is not None:
        return each_sequence(lambda first, *own: scan(step, first, own, None), state, tokens, cu_seqlens)
    if tokens[0].shape[1] == 0:
        # For an empty sequence, one discarded step on zeros gives the output its shape and its place in the graph.
        return step(state, *(x.sum(1) for x in tokens))[1][:, None][:, :0], state.clone()
    outputs = []
    for token in zip(*(x.unbind(1) for x in tokens), strict=True):
        state, output = step(state, *token)
        outputs.append(output)
    return torch.stack(outputs, 1), state


def read(state: Tensor, x: Tensor) -> Tensor:
    """Sᵀx for each batch entry and head."""
    return (x[..., None, :] @ state)[..., 0, :]


def outer(x: Tensor, y: Tensor) -> Tensor:
    return x[..., :, None] * y[..., None, :]


def scan_blocks(
    step: Step, size: int, state: Tensor, tokens: Sequence[Tensor], cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`scan`, with a step that takes and returns up to `size` tokens. Each sequence starts a new block."""
    if cu_seqlens is not None:
        return each_sequence(lambda first, *own: scan_blocks(step, size, first, own, None), state, tokens, cu_seqlens)
    blocks = []
    for block in zip(*(x.split(size, 1) for x in tokens), strict=True):  # an empty sequence is one empty block
        state, output = step(state, *block)
        blocks.append(output)
    return torch.cat(blocks, 1), state
