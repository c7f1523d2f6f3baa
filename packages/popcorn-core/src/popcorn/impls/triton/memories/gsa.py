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
    constants = (
        heads,
        slots,
        key_dim,
        value_dim,
        padded(key_dim + value_dim),
        chunk,
        max(chunk, block_for(slots)),
    )
    return chunk, *count_slots(k, offsets, chunk), constants


def _fwd(
    needs: Needs, q: Tensor, k: Tensor, v: Tensor, s: Tensor, g: Tensor, first: Tensor | None, offsets: Tensor | None,
    scale: float, output_final_state: bool,
) -> tuple[Result, Tensors]:  # fmt: skip
    q, k, v, s, g = map(dense, (q, k, v, s, g))
    first, offsets = dense_if_given(first), dense_if_given(offsets)
    chunk, sequences, places, constants = _settings(k, v, s, offsets)
    (batch, seq, heads, slots), width = s.shape, k.shape[3] + v.shape[3]
    states = k.new_empty((places, heads, slots, padded(width)))
    decays = k.new_empty((places, heads, slots), dtype=torch.float32)
    halves = decays.new_empty((places, heads, 2, slots))
    last = k.new_empty((sequences, heads, slots, width), dtype=torch.float32) if output_final_state else None
    out = torch.empty_like(v)
    shares, mixes = (torch.empty_like(s), s.new_empty((batch, seq, heads, chunk))) if any(needs) else (None, None)
    write_kernel(
        places * heads, 4, (k, v, s, g, offsets, states, decays, halves), (seq, sequences), (), constants, _STAGES
    )
    accumulate(states, decays, offsets, first, last, sequences, seq, chunk, False)
    tensors = q, k, v, s, g, offsets, states, halves
    read_kernel(
        places * heads,
        4,
        (*tensors, out, shares, mixes, None, None, None),
        (seq, sequences),
        (scale,),
        constants,
        _STAGES,
    )
    return out if last is None else (out, last), (*tensors, decays, shares, mixes, first)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *given: Any) -> Tensors:
    q, k, v, s, g, offsets, states, _, decays, shares, mixes, first = saved
    scale, output_final_state = given[-2:]
    d_out, d_last = dense(grads[0]), dense(grads[1]) if output_final_state else None
    chunk, sequences, places, constants = _settings(k, v, s, offsets)
    seq, programs = s.shape[1], places * s.shape[2]
    dq, dk, dv, ds, dg, d_states, d_matches, key_mixes = map(torch.empty_like, (q, k, v, s, g, states, shares, mixes))
    d_first = None if first is None else torch.empty_like(first)
    tensors: Tensors = d_out, v, k, *saved[3:8], dq, d_matches, key_mixes, shares, q, d_states
    read_kernel(programs, 4, tensors, (seq, sequences), (scale,), constants, _STAGES)
    accumulate(d_states, decays, offsets, d_last, d_first, sequences, seq, chunk, True)
    tensors = *saved[:8], d_states, shares, mixes, d_matches, key_mixes, d_out, dk, dv, ds, dg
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
