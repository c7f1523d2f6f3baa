"""The passes of causal attention with channel gates, scalar gates, sinks and a window, each of them optional."""

from typing import Any

import torch
from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors
from popcorn.impls.triton.attention.channel_gates import apply_decay, decay_gradients
from popcorn.impls.triton.attention.gated_backward import gated_key_kernel, gated_query_kernel
from popcorn.impls.triton.attention.gated_forward import gated_kernel
from popcorn.impls.triton.attention.parts import sum_parts
from popcorn.impls.triton.attention.scalar_gates import gate_gradient, running_sums, sink_gradient
from popcorn.impls.triton.attention.tiles import count_tiles, full_side, padded
from popcorn.plugin import dense, differentiable

Tiling = tuple[int, ...]  # stages and, in the key pass, queries at a time


@tunable
def _forward_tiling(width: int, itemsize: int, channel_gates: bool) -> list[Tiling]:
    return [(2,), (3,)] if full_side(width, itemsize) == 64 else [(1,)]


@tunable
def _query_tiling(width: int, itemsize: int, channel_gates: bool) -> list[Tiling]:
    return [(2,), (3,)] if full_side(width, itemsize) == 64 else [(1,)]


@tunable
def _key_tiling(width: int, itemsize: int, channel_gates: bool) -> list[Tiling]:
    if (side := full_side(width, itemsize)) < 64:
        return [(1, side)]
    return [(3, 32), (2, 64), (4, 32)] if width > 64 else [(3, 64), (2, 64), (3, 32)]


def _launch(
    kernel: Any, tiling: tunable[Tiling], tensors: Tensors, window: int | None, scale: float, *flags: int
) -> None:
    q, _, v, local = tensors[:4]
    batch, seq, heads, dim = q.shape
    width, chunk = padded(dim), full_side(padded(dim), q.element_size())
    stages, *step = tiling(q.get_device(), width, q.element_size(), local is not None)
    sizes = seq, batch * heads, min(window or seq, seq), *flags
    constants = heads, heads // v.shape[2], dim, width, chunk, *step
    kernel(batch * heads * count_tiles(seq, chunk), 4, tensors, sizes, (scale,), constants, stages)


def _fwd(
    needs: Needs,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    g_scalar: Tensor | None,
    sinks: Tensor | None,
    window: int | None,
    scale: float,
) -> tuple[Tensor, Tensors]:
    q, k, v = dense(q), dense(k), dense(v)
    g, g_scalar, sinks = (x if x is None else dense(x) for x in (g, g_scalar, sinks))
    batch, seq, heads, dim = q.shape
    chunk = full_side(padded(dim), q.element_size())
    queries, keys, *channel_terms = (q, k, None, None) if g is None else apply_decay(q, k, g, chunk)
    scalar_terms = (None, None, None) if g_scalar is None else running_sums(q, k, g_scalar, scale, chunk)
    operands = queries, keys, v, *channel_terms, *scalar_terms
    y, lse = torch.empty_like(q), q.new_empty((batch, heads, seq), dtype=torch.float32)
    _launch(gated_kernel, _forward_tiling, (*operands, sinks, y, lse), window, scale)
    return y, (q, k, g, g_scalar, sinks, y, lse, *operands)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    q, k, g, g_scalar, sinks, y, lse, *operands = saved
    (local, decays), (window, scale) = operands[3:5], constants[6:]
    for_gates, group = needs[3] or needs[4], q.shape[2] // k.shape[2]
    dq, dk, dv = (torch.empty_like(q) for _ in range(3))
    terms, dsums = lse.new_empty((*lse.shape, 2)), None if g_scalar is None else torch.empty_like(lse)
    dlocal = None if g is None else torch.empty_like(local, dtype=q.dtype)
    totals: Tensors = (None, None) if g is None else (torch.empty_like(decays), torch.empty_like(decays))
    shared = *operands, lse, dense(grads[0]), terms, dsums

    wanted = int(needs[0] or for_gates)
    _launch(gated_query_kernel, _query_tiling, (*shared, y, dlocal, totals[0], dq), window, scale, wanted)
    if needs[1] or needs[2] or for_gates:
        _launch(gated_key_kernel, _key_tiling, (*shared, totals[1], dk, dv), window, scale)
    dg = None
    if dlocal is not None and (needs[0] or needs[1] or needs[3]):
        dg = decay_gradients(q, k, g, dlocal, totals, dq, dk)

    def over_group(x: Tensor) -> Tensor:
        return x if group == 1 else sum_parts(x, group, torch.empty_like(k))

    return (
        dq if needs[0] else None,
        over_group(dk) if needs[1] else None,
        over_group(dv) if needs[2] else None,
        dg if needs[3] else None,
        gate_gradient(g_scalar, dsums) if needs[4] and dsums is not None else None,
        sink_gradient(sinks, lse, terms) if needs[5] else None,
    )


gated_attention = differentiable(_fwd, _bwd)


def forgetting_attn(q: Tensor, k: Tensor, v: Tensor, g: Tensor, softmax_scale: float | None = None) -> Tensor:
    """`wall_attn` with its scalar gates alone."""
    return gated_attention(q, k, v, None, g, None, None, float(default_scale(softmax_scale, q)))


def wall_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    g_scalar: Tensor | None = None,
    sink_bias: Tensor | None = None,
    softmax_scale: float | None = None,
    window_size: int | None = None,
) -> Tensor:
    """No decay is ever inverted, so the gates may be of any strength."""
    return gated_attention(q, k, v, g, g_scalar, sink_bias, window_size, float(default_scale(softmax_scale, q)))
