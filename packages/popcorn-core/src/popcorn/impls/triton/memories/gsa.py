"""Gated slot attention, a chunk at a time: what each chunk writes, the states between chunks, and what each reads."""

from typing import Any

import torch
from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn._ops._sequences import Result
from popcorn.impls._layout import Needs, Tensors, block_for, count_slots, dense_if_given
from popcorn.impls.triton.memories.prefix import accumulate, padded
from popcorn.impls.triton.memories.slot_reads import read_kernel
from popcorn.impls.triton.memories.slot_writes import write_gradients_kernel, write_kernel
from popcorn.impls.triton.memories.steps import is_step, step_slots
from popcorn.plugin import dense, differentiable

_STAGES = 2


def _settings(k: Tensor, v: Tensor, s: Tensor, offsets: Tensor | None) -> tuple[int, int, int, tuple[int, ...]]:
    """Tokens in a chunk, sequences, the chunks' slots, and the kernels' constants."""
    chunk, (heads, slots), key_dim, value_dim = 128 // k.element_size(), s.shape[2:], k.shape[3], v.shape[3]
    constants = heads, slots, key_dim, value_dim, chunk, max(chunk, block_for(slots))
    return chunk, *count_slots(k, offsets, chunk), constants


def _accumulate_sides(keys: Tensor, values: Tensor, key_dim: int, *arguments: Any) -> None:
    # The keys go first, as their padding lands on the first columns of the leaving state's values.
    accumulate(keys, *arguments)
    accumulate(values, *arguments, skip=-key_dim)  # type: ignore[misc]


def _fwd(
    needs: Needs, q: Tensor, k: Tensor, v: Tensor, s: Tensor, g: Tensor, first: Tensor | None, offsets: Tensor | None,
    scale: float, output_final_state: bool,
) -> tuple[Result, Tensors]:  # fmt: skip
    q, k, v, s, g = map(dense, (q, k, v, s, g))
    first, offsets = dense_if_given(first), dense_if_given(offsets)
    chunk, sequences, places, constants = _settings(k, v, s, offsets)
    (batch, seq, heads, slots), key_dim, value_dim = s.shape, k.shape[3], v.shape[3]
    keys = k.new_empty((places, heads, slots, padded(key_dim)), dtype=torch.float32)
    values = v.new_empty((places, heads, slots, padded(value_dim)))
    decays, halves = keys.new_empty((places, heads, slots)), keys.new_empty((places, heads, 2, slots))
    last = keys.new_empty((sequences, heads, slots, key_dim + value_dim)) if output_final_state else None
    out, programs = torch.empty_like(v), places * heads
    shares, mixes = (k.new_empty(s.shape), k.new_empty((batch, seq, heads, chunk))) if any(needs) else (None, None)
    rounded = k.new_empty(keys.shape) if any(needs) and k.dtype != keys.dtype else None  # enough for the gradients
    tensors: Tensors = k, v, s, g, offsets, keys, values, decays, halves
    write_kernel(programs, 4, tensors, (seq, sequences), (), constants, _STAGES)
    _accumulate_sides(keys, values, key_dim, decays, offsets, first, last, sequences, seq, chunk, False)
    tensors = q, k, v, s, g, offsets, keys, values, halves, out, shares, mixes, rounded, None, None, None, None
    read_kernel(programs, 4, tensors, (seq, sequences), (scale,), constants, _STAGES)
    saved = q, k, v, s, g, offsets, keys if rounded is None else rounded, values, halves, decays, shares, mixes, first
    return out if last is None else (out, last), saved


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *given: Any) -> Tensors:
    q, k, v, s, g, offsets, keys, values, halves, decays, shares, mixes, first = saved
    scale, output_final_state = given[-2:]
    d_out, d_last = dense(grads[0]), dense(grads[1]) if output_final_state else None
    chunk, sequences, places, constants = _settings(k, v, s, offsets)
    seq, programs = s.shape[1], places * s.shape[2]
    dq, dk, dv, ds, dg = map(torch.empty_like, (q, k, v, s, g))
    d_keys, d_values, d_matches, key_mixes = map(torch.empty_like, (keys, values, shares, mixes))
    d_first = None if first is None else torch.empty_like(first)
    swapped = d_out, v, k, s, g, offsets, values, keys, halves
    tensors: Tensors = *swapped, dq, d_matches, key_mixes, None, shares, q, d_keys, d_values
    read_kernel(programs, 4, tensors, (seq, sequences), (scale,), constants, _STAGES)
    _accumulate_sides(d_keys, d_values, k.shape[3], decays, offsets, d_last, d_first, sequences, seq, chunk, True)
    tensors = *saved[:9], d_keys, d_values, shares, mixes, d_matches, key_mixes, d_out, dk, dv, ds, dg
    write_gradients_kernel(programs, 4, tensors, (seq, sequences), (), constants, _STAGES)
    return dq, dk, dv, ds, dg, d_first


_apply = differentiable(_fwd, _bwd)


def repeated(x: Tensor, axis: int, times: int) -> Tensor:
    """`repeat_interleave`, with a gradient that is summed in a fixed order."""
    return x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], times, *x.shape[axis + 1 :]).flatten(axis, axis + 1)


def gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    scale = float(default_scale(softmax_scale, q))
    if initial_state is not None and is_step(cu_seqlens, q, k, v, s, g, initial_state):
        return step_slots(q, k, v, s, g, initial_state, scale, output_final_state)
    if q.shape[2] == k.shape[2]:
        return _apply(q, k, v, s, g, initial_state, cu_seqlens, scale, output_final_state)
    group = q.shape[2] // k.shape[2]
    first = None if initial_state is None else repeated(initial_state, 1, group)
    result = _apply(q, *(repeated(x, 2, group) for x in (k, v, s, g)), first, cu_seqlens, scale, output_final_state)
    return (result[0], result[1][:, ::group].contiguous()) if output_final_state else result
