"""The forward and backward pass of `mesa_net`.

16-bit inputs go through the 16-bit kernels, and then through the float32 ones. Those end at once, but where the first
have marked a sequence's head as ill-conditioned: there they write every result again. The host never sees the marks.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, block_for, count_slots, dense_if_given
from popcorn.impls.triton.common.tiles import Sums
from popcorn.impls.triton.ridge import precise, solve
from popcorn.impls.triton.ridge.gradients import gradients_kernel
from popcorn.impls.triton.ridge.statistics import GATE_ROWS, prepare_kernel, sweep_kernel
from popcorn.plugin import differentiable

_CHUNK = 64


class _Sizes(NamedTuple):
    seq: int
    sequences: int
    slots: int
    heads: int
    dim: int
    is_precise: bool

    @property
    def rows(self) -> int:
        """The tokens that are multiplied at a time."""
        return 16 if self.is_precise else _CHUNK

    @property
    def width(self) -> int:
        """Holds a key."""
        return max(block_for(self.dim), self.rows)

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns of the statistics that one program of a sweep holds."""
        return min(self.width, 64), min(self.width, 32)

    def launch(self, kernel: Launcher, tensors: Tensors, *constants: int) -> None:
        """With a program for each chunk and head."""
        warps, model = 8 if self.is_precise and self.dim > 64 else 4, (self.heads, self.dim, _CHUNK, self.width)
        # Without a cap, the assembler gives a float32 kernel that spills much only 32 registers.
        registers, lengths = 255 if self.is_precise else None, (self.seq, self.sequences)
        kernel(self.slots * self.heads, warps, tensors, lengths, (), (*model, *constants), registers=registers)

    def sweep(self, tensors: Tensors) -> None:
        programs = self.sequences * self.heads * self.width**2 // math.prod(self.tile)
        constants = self.heads, self.dim, _CHUNK, self.width, *self.tile, 1 if self.is_precise else 3
        sweep_kernel(programs, 4, tensors, (self.seq,), (), constants)


def _sizes_of(k: Tensor, offsets: Tensor | None) -> tuple[_Sizes, _Sizes]:
    """For the 16-bit kernels, and for the float32 ones."""
    (_, seq, heads, dim), counts = k.shape, count_slots(k, offsets, _CHUNK)
    return _Sizes(seq, *counts, heads, dim, False), _Sizes(seq, *counts, heads, dim, True)


def _statistics(sizes: _Sizes, inputs: Tensors, first: Tensor | None, last: Tensor | None) -> tuple[Tensor, Tensor]:
    """A and B at each chunk's start. `inputs` are k, v, λ, the gates and the offsets."""
    k, shape = inputs[0], (sizes.slots, sizes.heads, sizes.dim, sizes.dim)
    a = k.new_empty(shape, dtype=torch.float32 if sizes.is_precise else torch.float16)
    b = k.new_empty(shape, dtype=torch.float32 if sizes.is_precise else k.dtype)
    sizes.sweep((k, *inputs, first, last, a, b, None, None, None))
    return a, b


def _fwd(needs: Needs, *arguments: Any) -> tuple[Any, Tensors]:
    tensors: Tensors = tuple(map(dense_if_given, arguments[:-1]))
    (q, k, v, g, beta, lamb, first, offsets), output_final_state = tensors, arguments[-1]
    narrow, wide = _sizes_of(k, offsets)
    _, sequences, slots, heads, dim, _ = narrow
    gates, out = k.new_empty((slots, heads, GATE_ROWS.value, _CHUNK), dtype=torch.float32), torch.empty_like(q)
    last = gates.new_empty((sequences, heads, dim, 2 * dim)) if output_final_state else None
    inputs = k, v, lamb, gates, offsets
    kept: Tensors = ()
    if k.element_size() == 2:
        keys = k.new_empty((slots, heads, _CHUNK, narrow.width), dtype=torch.float16)
        roots, x = gates.new_empty((heads, 2, narrow.width)), torch.empty_like(q) if any(needs) else None
        narrow.launch(prepare_kernel, (k, g, beta, lamb, offsets, gates, keys, roots))
        kept = keys, roots, *_statistics(narrow, inputs, first, last), x
        narrow.launch(solve.forward_kernel, (q, v, gates, offsets, *kept, out))
    else:
        narrow.launch(prepare_kernel, (k, g, beta, lamb, offsets, gates, None, None))
    x = torch.empty_like(q, dtype=torch.float32)
    wide.launch(precise.forward_kernel, (q, *inputs, *_statistics(wide, inputs, first, last), x, out), wide.rows)
    return out if last is None else (out, last), (*inputs, g, beta, first, x, *kept)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    inputs, (g, beta, first, wide_x), kept = saved[:5], saved[5:9], saved[9:]
    k, v, lamb, gates, offsets = inputs
    d_out, d_last = map(dense_if_given, (*grads, None)[:2])
    narrow, wide = _sizes_of(k, offsets)
    slots, heads = narrow.slots, narrow.heads
    dq, dk, dv, dg, d_beta = map(torch.empty_like, (k, k, v, g, beta))
    d_first, d_lambs = None if first is None else torch.empty_like(first), Sums([lamb], True, slots)
    solved = dq, gates.new_empty((slots, heads, _CHUNK)), *d_lambs.grads, d_lambs.buffer

    def through_statistics(sizes: _Sizes, a: Tensor, b: Tensor, x: Tensor, y: Tensor) -> None:
        parts = sizes.width // sizes.tile[1] * sizes.width
        d_across, held = (gates.new_empty((slots, heads, n)) for n in (parts, (3 + _CHUNK // sizes.rows) * _CHUNK))
        da, db = (a, b) if sizes.is_precise else (torch.empty_like(b), torch.empty_like(b))
        sizes.sweep((x, y, d_out, lamb, gates, offsets, d_last, d_first, da, db, a, b, d_across))
        tensors = k, v, x, y, d_out, gates, offsets, da, db, d_across, solved[1], held, dk, dv, dg, d_beta
        sizes.launch(gradients_kernel, tensors, sizes.rows, parts)

    if kept:
        narrow.launch(solve.backward_kernel, (d_out, k, v, gates, offsets, *kept, *solved))
        a, b, x = kept[2:]
        through_statistics(narrow, a, b, x, dq)
    # The float32 statistics are found again, as most calls would keep them in vain. With a last state to fill, the
    # forward pass's compiled kernel serves.
    a, b = _statistics(wide, inputs, first, None if d_last is None else torch.empty_like(d_last))
    y = torch.empty_like(wide_x)
    wide.launch(precise.backward_kernel, (d_out, *inputs, a, b, wide_x, y, *solved), wide.rows)
    through_statistics(wide, a, b, wide_x, y)
    return dq, dk, dv, dg, d_beta, d_lambs.finish()[0] if slots else torch.zeros_like(lamb), d_first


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
