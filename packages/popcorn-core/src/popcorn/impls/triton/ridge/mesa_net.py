"""The forward and backward pass of `mesa_net`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, block_for, count_slots, dense_if_given
from popcorn.impls.triton.common.tiles import Sums
from popcorn.impls.triton.ridge.gradients import gradients_kernel
from popcorn.impls.triton.ridge.solve import backward_kernel, forward_kernel
from popcorn.impls.triton.ridge.statistics import GATE_ROWS, prepare_kernel, sweep_kernel
from popcorn.plugin import differentiable

_STAGES = 3


class _Sizes(NamedTuple):
    seq: int
    sequences: int
    slots: int
    heads: int
    dim: int
    chunk: int
    width: int  # holds a key

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns of the statistics that one program of a sweep holds."""
        return min(self.width, 64), min(self.width, 32)

    def launch(self, kernel: Launcher, tensors: Tensors, *constants: int) -> None:
        """With a program for each chunk and head."""
        model = self.heads, self.dim, self.chunk, self.width
        kernel(self.slots * self.heads, 4, tensors, (self.seq, self.sequences), (), (*model, *constants))

    def sweep(self, tensors: Tensors) -> None:
        programs = self.sequences * self.heads * self.width**2 // math.prod(self.tile)
        constants = self.heads, self.dim, self.chunk, self.width, *self.tile, _STAGES
        sweep_kernel(programs, 4, tensors, (self.seq,), (), constants)


def _sizes_of(k: Tensor, offsets: Tensor | None) -> _Sizes:
    (_, seq, heads, dim), chunk = k.shape, 64 if k.element_size() == 2 else 16
    sequences, slots = count_slots(k, offsets, chunk)
    return _Sizes(seq, sequences, slots, heads, dim, chunk, max(block_for(dim), chunk))


def _fwd(needs: Needs, *arguments: Any) -> tuple[Any, Tensors]:
    tensors: Tensors = tuple(map(dense_if_given, arguments[:-1]))
    (q, k, v, g, beta, lamb, first, offsets), output_final_state = tensors, arguments[-1]
    _, sequences, slots, heads, dim, chunk, width = sizes = _sizes_of(k, offsets)
    gates = k.new_empty((slots, heads, GATE_ROWS.value, chunk), dtype=torch.float32)
    keys = k.new_empty((slots, heads, chunk, width), dtype=torch.float16 if k.element_size() == 2 else k.dtype)
    roots = gates.new_empty((heads, 2, width))
    sizes.launch(prepare_kernel, (k, g, beta, lamb, offsets, gates, keys, roots))
    a, b = keys.new_empty((slots, heads, dim, dim)), k.new_empty((slots, heads, dim, dim))
    last = gates.new_empty((sequences, heads, dim, 2 * dim)) if output_final_state else None
    sizes.sweep((k, k, v, lamb, gates, offsets, first, last, a, b, None, None, None))
    x, out = torch.empty_like(q) if any(needs) else None, torch.empty_like(q)
    solved = v, keys, roots, gates, offsets, a, b, x
    sizes.launch(forward_kernel, (q, *solved, out))
    return out if last is None else (out, last), (g, beta, lamb, first, k, *solved)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    g, beta, lamb, first, k, v, _, _, gates, offsets, a, b, x = saved
    d_out, d_last = map(dense_if_given, (*grads, None)[:2])
    _, _, slots, heads, _, chunk, width = sizes = _sizes_of(k, offsets)
    y, dk, dv, dg, d_beta, da, db = map(torch.empty_like, (x, k, v, g, beta, b, b))
    d_from_start, d_lambs = gates.new_empty((slots, heads, chunk)), Sums([lamb], True, slots)
    sizes.launch(backward_kernel, (d_out, *saved[4:], y, d_from_start, *d_lambs.grads, d_lambs.buffer))
    d_first, parts = None if first is None else torch.empty_like(first), width // sizes.tile[1] * width
    d_across = gates.new_empty((slots, heads, parts))
    sizes.sweep((x, y, d_out, lamb, gates, offsets, d_last, d_first, da, db, a, b, d_across))
    held = gates.new_empty((slots, heads, 3, chunk))
    tensors = k, v, x, y, d_out, gates, offsets, da, db, d_across, d_from_start, held, dk, dv, dg, d_beta
    sizes.launch(gradients_kernel, tensors, parts)
    return y, dk, dv, dg, d_beta, d_lambs.finish()[0] if slots else torch.zeros_like(lamb), d_first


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
    # With 16-bit operands the solve loses digits as lamb shrinks, and no rule can see its values.
    result = _apply(q.float(), k.float(), v.float(), g, beta, lamb, initial_state, cu_seqlens, output_final_state)
    return (result[0].to(q.dtype), result[1]) if output_final_state else result.to(q.dtype)
