"""State and packing, as every recurrent op has them."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from popcorn._ops._common import NORMAL, offsets_into
from popcorn.spec import Int, MixedFloat, Rule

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


def scan(step: Step, state: Tensor, tokens: Sequence[Tensor], cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run `state, output = step(state, *token)` along axis 1. Returns the outputs and the last state."""
    if cu_seqlens is not None:
        runs = [
            scan(step, state[n : n + 1], [x[:, start:end] for x in tokens], None)
            for n, (start, end) in enumerate(pairwise(cu_seqlens.tolist()))
        ]
        return torch.cat([output for output, _ in runs], 1), torch.cat([last for _, last in runs])
    if tokens[0].shape[1] == 0:
        # A step on zeros, then dropped, gives the empty output its shape and its place in the graph.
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
        pieces = zip(state.split(1), *(x.split(cu_seqlens.diff().tolist(), 1) for x in tokens), strict=True)
        outputs, lasts = zip(*(scan_blocks(step, size, first, rest, None) for first, *rest in pieces), strict=True)
        return torch.cat(outputs, 1), torch.cat(lasts)
    blocks = []
    for block in zip(*(x.split(size, 1) for x in tokens), strict=True):  # an empty sequence is one empty block
        state, output = step(state, *block)
        blocks.append(output)
    return torch.cat(blocks, 1), state
