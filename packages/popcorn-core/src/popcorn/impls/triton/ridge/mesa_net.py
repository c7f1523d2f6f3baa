"""The forward and backward pass of `mesa_net`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.impls._layout import Needs, Tensors, block_for, dense_if_given
from popcorn.impls.triton.common.tiles import Sums
from popcorn.impls.triton.ridge.gradients import gradients_kernel
from popcorn.impls.triton.ridge.solve import backward_kernel, forward_kernel
from popcorn.impls.triton.ridge.statistics import GATE_ROWS, gates_kernel, sweep_kernel
from popcorn.plugin import differentiable

_SWEEP = 64, 32, 3  # rows, columns and stages


class _Sizes(NamedTuple):
    seq: int
    sequences: int
    slots: int
    heads: int
    dim: int
    chunk: int
    width: int
    rows: int  # of a tile of the statistics
    cols: int


def _sizes_of(k: Tensor, offsets: Tensor | None) -> _Sizes:
    (batch, seq, heads, dim), chunk = k.shape, 64 if k.element_size() == 2 else 16
    sequences = batch if offsets is None else offsets.shape[0] - 1
    slots = batch * -(-seq // chunk) if offsets is None else seq // chunk + sequences
    width = max(block_for(dim), chunk)
    return _Sizes(seq, sequences, slots, heads, dim, chunk, width, min(width, _SWEEP[0]), min(width, _SWEEP[1]))


def _sweep(sizes: _Sizes, tensors: Tensors) -> None:
    seq, sequences, _, heads, dim, chunk, width, rows, cols = sizes
    programs = sequences * heads * (width // rows) * (width // cols)
    sweep_kernel(programs, 4, tensors, (seq,), (), (heads, dim, chunk, width, rows, cols, _SWEEP[2]))


def _fwd(needs: Needs, *arguments: Any) -> tuple[Any, Tensors]:
    q, k, v, g, beta, lamb, first, offsets = map(dense_if_given, arguments[:-1])
    seq, sequences, slots, heads, dim, chunk, width, _, _ = sizes = _sizes_of(k, offsets)
    gates = k.new_empty((slots, heads, GATE_ROWS.value, chunk), dtype=torch.float32)
    gates_kernel(slots * heads, 1, (g, beta, offsets, gates), (seq, sequences), (), (heads, chunk))
    a, b = gates.new_empty((slots, heads, dim, dim)), k.new_empty((slots, heads, dim, dim))
    last = gates.new_empty((sequences, heads, dim, 2 * dim)) if arguments[-1] else None
    _sweep(sizes, (k, k, v, gates, offsets, first, last, a, b, None, None, None))
    x, out = torch.empty_like(q) if any(needs) else None, torch.empty_like(q)
    tensors = q, k, v, lamb, gates, offsets, a, b, x, out
    forward_kernel(slots * heads, 4, tensors, (seq, sequences), (), (heads, dim, chunk, width))
    return out if last is None else (out, last), (k, v, g, beta, lamb, first, offsets, gates, a, b, x)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    k, v, g, beta, lamb, first, offsets, gates, a, b, x = saved
    d_out, d_last = map(dense_if_given, (*grads, None)[:2])
    seq, sequences, slots, heads, dim, chunk, width, _, cols = sizes = _sizes_of(k, offsets)
    y, dk, dv, dg, d_beta, da, db = map(torch.empty_like, (x, k, v, g, beta, b, b))
    d_from_start, d_lambs = gates.new_empty((slots, heads, chunk)), Sums([lamb], True, slots)
    tensors: Tensors = d_out, k, v, lamb, gates, offsets, a, b, x, y, d_from_start, *d_lambs.grads, d_lambs.buffer
    backward_kernel(slots * heads, 4, tensors, (seq, sequences), (), (heads, dim, chunk, width))
    d_first = None if first is None else torch.empty_like(first)
    d_across = gates.new_empty((slots, heads, width // cols * width))
    _sweep(sizes, (x, y, d_out, gates, offsets, d_last, d_first, da, db, a, b, d_across))
    tensors = k, v, x, y, d_out, gates, offsets, da, db, d_across, d_from_start, dk, dv, dg, d_beta
    gradients_kernel(slots * heads, 4, tensors, (seq, sequences), (), (heads, dim, chunk, width, d_across.shape[2]))
    d_lamb = d_lambs.finish()[0] if slots else torch.zeros_like(lamb)
    return y, dk, dv, dg, d_beta, d_lamb, d_first


_apply = differentiable(_fwd, _bwd)


def mesa_net(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    lamb: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    return _apply(q, k, v, g, beta, lamb, initial_state, cu_seqlens, output_final_state)
