"""`kda` and `gla` for Hopper, in CUDA C++. `channel_chunks.cuh` has the mathematics.

Each pass is one kernel, whose blocks take equal spans of all the chunks. Where spans cut sequences, a kernel before it
summarises what crosses each cut. The host never reads an offset.
"""

import math
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn._runtime.tensor_maps import launch_with_maps
from popcorn.impls._layout import Needs, Tensors, cast, count_slots, dense_if_given, multiprocessors, shared_bytes
from popcorn.impls.cuda.common.kernel import hopper_kernel
from popcorn.plugin import dense, differentiable

_TAIL = struct.Struct("7i4xf4x")  # what follows the pointers of `Arguments`
_ARGUMENTS = ["1280s"]
_forward_kernel = hopper_kernel("channel_forward.cu", "channel_forward", _ARGUMENTS)
_backward_kernel = hopper_kernel("channel_backward.cu", "channel_backward", _ARGUMENTS)
_summary_kernel = hopper_kernel("channel_summary.cu", "channel_summary", _ARGUMENTS)

_CHUNK, _DIM = 64, 128
_WORKERS, _THREADS = 256, 384
_SAVED, _SUMMARY = 48 << 10, 97 << 10  # bytes
_FORWARD, _BACKWARD = 1, -1


class _Plan(NamedTuple):
    """The first fields are those of `Sequences` in spans.cuh."""

    has_wide_offsets: bool
    seq: int
    sequences: int
    slots: int
    heads: int
    unit: int
    blocks: int
    has_cuts: bool


def _plan(v: Tensor, offsets: Tensor | None) -> _Plan:
    (batch, seq, heads, _), most = v.shape, multiprocessors(v.get_device())
    chunks, (sequences, slots) = -(-seq // _CHUNK), count_slots(v, offsets, _CHUNK)
    # A block chains the summaries of all the blocks before it in its sequence, so there must not be too many.
    blocks = max(1, min(most, slots * heads // 2, sequences * heads * 3 * math.isqrt(chunks)))
    blocks = -(-slots * heads // -(-slots * heads // blocks))  # no more than the longest span needs
    if offsets is not None:
        return _Plan(offsets.dtype == torch.int64, seq, sequences, slots, heads, 1, blocks, blocks > 1)
    # Summaries take from two chunks' time, if the gates forget, to most of the span's.
    if 1.4 * slots * heads / blocks + 2 < -(-batch * heads // most) * chunks:
        return _Plan(False, seq, sequences, slots, heads, 1, blocks, True)
    return _Plan(False, seq, sequences, slots, heads, chunks, min(most, batch * heads), False)


def _rows(x: Tensor) -> Tensor:
    """[tokens, heads, width] in 16-bit words, as a tensor map takes it."""
    return x.view(-1, *x.shape[2:]).view(torch.bfloat16)


def _run(
    step: int, plan: _Plan, scale: float, inputs: Tensors, states: Tensors, out: Tensor, grads: Tensors, offsets: Any
) -> None:
    """`inputs` are q, k, v, g and beta, and `states` the one that enters, the one that leaves and those saved."""
    q, k, v, g, beta = inputs
    dq, dk, dv, dg, dbeta = grads or (q, k, None, g, None)
    summaries = q.new_empty(plan.blocks * _SUMMARY, dtype=torch.uint8) if plan.has_cuts else None
    maps = [(_rows(x), _CHUNK) for x in (q, k, g, dq, dk, dg)]
    tensors = v, beta, *states, summaries, out, dv, dbeta, offsets
    device, variant = q.get_device(), (q.dtype, g.dtype, beta is not None)
    tail, shared = _TAIL.pack(*plan[:5], q.shape[2], plan.unit, scale), shared_bytes(device)
    if plan.has_cuts:
        launch_with_maps(_summary_kernel(device, (*variant, step), _WORKERS, shared), plan.blocks, maps, tensors, tail)
    kernel = _forward_kernel if step == _FORWARD else _backward_kernel
    launch_with_maps(kernel(device, variant, _THREADS, shared, early=plan.has_cuts), plan.blocks, maps, tensors, tail)


def _wide(x: Tensor | None) -> Tensor | None:
    return None if x is None else dense(cast(x, torch.float32))


def _new_states(v: Tensor, plan: _Plan) -> Tensor:
    return v.new_empty((plan.sequences, plan.heads, _DIM, _DIM), dtype=torch.float32)


def _fwd(
    needs: Needs, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, first: Tensor | None,
    offsets: Tensor | None, scale: float, output_final_state: bool,
) -> tuple[Result, Tensors]:  # fmt: skip
    inputs = dense(q), dense(k), dense(v), dense(g) if g.dtype == q.dtype else _wide(g), _wide(beta)
    offsets, plan = dense_if_given(offsets), _plan(v, offsets)
    out, last = v.new_empty(v.shape), _new_states(v, plan) if output_final_state else None
    saved = v.new_empty(plan.slots * plan.heads * _SAVED, dtype=torch.uint8) if any(needs) else None
    _run(_FORWARD, plan, scale, inputs, (_wide(first), last, saved), out, (), offsets)
    return out if last is None else (out, last), (*inputs, offsets, saved)


def _bwd(needs: Needs, grads: Tensors, residuals: Tensors, *constants: Any) -> Tensors:
    kept: tuple[Any, ...] = tuple(map(dense_if_given, residuals))
    inputs, (offsets, saved), (scale, output_final_state) = kept[:5], kept[5:], constants[-2:]
    q, _, v, g, beta = inputs
    plan = _plan(v, offsets)
    d_last, d_first = _wide(grads[1]) if output_final_state else None, _new_states(v, plan) if needs[5] else None
    dq, dk, dv, dg = map(torch.empty_like, (v, v, v, g))
    dbeta = None if beta is None else torch.empty_like(beta)
    _run(_BACKWARD, plan, scale, inputs, (d_last, d_first, saved), dense(grads[0]), (dq, dk, dv, dg, dbeta), offsets)
    if q.shape != v.shape:
        dq, dk = (x.unflatten(2, (q.shape[2], -1)).sum(3) for x in (dq, dk))
    return dq, dk, dv, dg, dbeta, d_first


_apply = differentiable(_fwd, _bwd)


def kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, softmax_scale: float | None,
    initial_state: Tensor | None, output_final_state: bool, cu_seqlens: Tensor | None,
) -> Result:  # fmt: skip
    scale = _DIM**-0.5 if softmax_scale is None else float(softmax_scale)
    return _apply(q, k, v, g, beta, initial_state, cu_seqlens, scale, output_final_state)


def gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, softmax_scale: float | None, initial_state: Tensor | None,
    output_final_state: bool, cu_seqlens: Tensor | None,
) -> Result:  # fmt: skip
    return kda(q, k, v, g, None, softmax_scale, initial_state, output_final_state, cu_seqlens)
