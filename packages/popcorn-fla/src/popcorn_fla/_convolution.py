"""Short filters along the sequence."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn.plugin import Rule
from popcorn_fla._backend import FLA, GRID_AXIS, NO_BACKWARD, at_most, on_grid_axis
from popcorn_fla._launch import Needs, Tensors, launcher, packing
from popcorn_fla._recurrence import CHUNK, Result

_UNROLLED_TAPS = at_most(16, "kernel_size")
_GRID = (
    on_grid_axis("batch"),
    Rule(
        f"needs at most {GRID_AXIS} chunks of {CHUNK} tokens, the length of a grid axis",
        lambda seq, states: seq // CHUNK + min(seq, states) <= GRID_AXIS,
    ),
)


def _as_cache(state: Tensor) -> Tensor:
    """FLA keeps [states, hidden, kernel_size], with one more token than the filter reads."""
    return F.pad(state.mT, (1, 0))


def _as_state(cache: Tensor) -> Tensor:
    return cache[..., 1:].mT.contiguous()


def _conv_fwd(needs: Needs, x: Tensor, weight: Tensor, bias: Tensor | None, cache: Tensor | None, *others: Any) -> Any:
    from fla.modules.causal_conv1d.ops import causal_conv1d_fwd

    offsets, activation, final = others
    where = packing(offsets, CHUNK)
    y, last = causal_conv1d_fwd(x, weight, bias, None, cache, final, activation, **where)
    return (y, last) if final else y, (x, weight, bias, cache, *where.values())


def _conv_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.modules.causal_conv1d.ops import causal_conv1d_bwd

    (x, weight, bias, cache, offsets, chunks), (*_, activation, final) = saved, constants
    dx, dweight, dbias, _, dcache = causal_conv1d_bwd(
        x, grads[0], grads[1] if final else None, weight, bias, None, cache, activation, offsets, chunk_indices=chunks
    )
    return dx, dweight, dbias, dcache


_conv = launcher(_conv_fwd, _conv_bwd)


@FLA.implements(
    "causal_conv1d",
    _UNROLLED_TAPS,
    *_GRID,
    Rule(
        "indexes its states and its partial sums of the weight's gradient in 32 bits",
        lambda batch, seq, states, hidden, kernel_size: (batch * seq // CHUNK + states) * hidden * kernel_size < 2**31,
    ),
)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Result:
    cache = initial_state if initial_state is None else _as_cache(initial_state)
    result = _conv(x, weight, bias, cache, cu_seqlens, activation, output_final_state)
    return (result[0], _as_state(result[1])) if output_final_state else result


def _step_fwd(needs: Needs, x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: Any) -> Any:
    from fla.modules.causal_conv1d.ops import causal_conv1d_update

    y, cache = causal_conv1d_update(x, _as_cache(state), None, weight, bias, activation)  # it writes over the copy
    return (y, _as_state(cache)), ()


_step = launcher(_step_fwd)


@FLA.implements("causal_conv1d_step", _UNROLLED_TAPS, NO_BACKWARD)
def causal_conv1d_step(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    return _step(x, state, weight, bias, activation)


def _unless_empty(offsets: Tensor | None, found: Tensor | None, kept: Tensor | None) -> Tensor | None:
    """No program runs for an empty sequence, so FLA leaves its row of `found` unwritten."""
    if offsets is None or found is None:
        return found
    return torch.where(offsets.diff()[:, None] > 0, found, 0 if kept is None else kept)


def _shift_fwd(needs: Needs, x: Tensor, state: Tensor | None, offsets: Tensor | None, final: bool) -> Any:
    from fla.modules.token_shift.ops import token_shift_fwd

    where = packing(offsets, CHUNK)
    y, last = token_shift_fwd(x, cache=state, output_cache=final, **where)
    return (y, _unless_empty(offsets, last, state)) if final else y, tuple(where.values())


def _shift_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.modules.token_shift.ops import token_shift_bwd

    (offsets, chunks), dlast = saved, grads[1] if constants[-1] else None
    dx, dstate = token_shift_bwd(grads[0], dlast, offsets, chunk_indices=chunks, output_dcache=needs[1])
    return dx, _unless_empty(offsets, dstate, dlast)


_shift = launcher(_shift_fwd, _shift_bwd)


@FLA.implements("token_shift", *_GRID)
def token_shift(x: Tensor, initial_state: Tensor | None, output_final_state: bool, cu_seqlens: Tensor | None) -> Result:
    return _shift(x, initial_state, cu_seqlens, output_final_state)
