# mypy: allow-untyped-defs, allow-incomplete-defs
"""y_t = e^(g_t) · y_(t−1) + x_t. The gradient that reaches y_(t−1) from later tokens is the same scan in reverse."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, dense_if_given
from popcorn.impls.triton.scans.walk import entering, launch_walk, load, locate, walk_affine
from popcorn.plugin import dense, differentiable


@triton.jit
def _load(tensors, token, at, inside):
    return load(tensors[0] + at, inside), load(tensors[1] + at, inside)


@triton.jit
def _step(tensors, state, loaded, at, inside, kept):
    decay = tl.exp(loaded[1])
    y = decay * state[1] + loaded[0]
    tl.store(tensors[2] + at, y, kept)
    return decay * state[0], y


@Launcher
@triton.jit(do_not_specialize=["seq", "parts", "totalling"])
def _forward_kernel(
    X, G, Y, First, Last, Offsets, Totals, seq, parts, totalling,
    WIDTH: tl.constexpr, RUN: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    place = locate(Offsets, seq, parts, WIDTH, COLS)
    walk_affine(_load, _step, False, (X, G, Y), place, First, Last, Totals, parts, totalling, WIDTH, RUN, STAGES)


@triton.jit
def _load_saved(tensors, token, at, inside):
    DY, G, Previous, first, _, _ = tensors
    previous = tl.where(token > 0, load(Previous + at, inside & (token > 0)), first)
    return load(DY + at, inside), load(G + at, inside), previous


@triton.jit
def _step_back(tensors, state, loaded, at, inside, kept):
    dy, g, previous = loaded
    decay, dx = tl.exp(g), state[1] + dy
    tl.store(tensors[4] + at, dx, kept)
    tl.store(tensors[5] + at, decay * dx * previous, kept)
    return decay * state[0], decay * dx


@Launcher
@triton.jit(do_not_specialize=["seq", "parts", "totalling"])
def _backward_kernel(
    DY, G, Y, First, DX, DG, DLast, DFirst, Offsets, Totals, seq, parts, totalling,
    WIDTH: tl.constexpr, RUN: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    place = locate(Offsets, seq, parts, WIDTH, COLS)
    tensors = DY, G, Y - WIDTH, entering(First, place, WIDTH), DX, DG
    walk_affine(
        _load_saved, _step_back, True, tensors, place, DLast, DFirst, Totals, parts, totalling, WIDTH, RUN, STAGES
    )


def _fwd(
    needs: Needs, x: Tensor, g: Tensor, first: Tensor | None, offsets: Tensor | None, output_final_state: bool
) -> tuple[Result, Tensors]:
    x, g, first, offsets = dense(x), dense(g), dense_if_given(first), dense_if_given(offsets)
    y, last = torch.empty_like(x), None
    if output_final_state:
        last = x.new_empty((len(x) if offsets is None else len(offsets) - 1, x.shape[2]), dtype=torch.float32)
    launch_walk(_forward_kernel, (x, g, y, first, last), offsets)
    return y if last is None else (y, last), (g, y, first, offsets)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    g, y, first, offsets = saved
    dx, dg, d_first = torch.empty_like(y), torch.empty_like(g), None if first is None else torch.empty_like(first)
    d_last = dense(grads[1]) if constants[-1] else None
    launch_walk(_backward_kernel, (dense(grads[0]), g, y, first, dx, dg, d_last, d_first), offsets)
    return dx, dg, d_first


_apply = differentiable(_fwd, _bwd)


def hgrn(
    x: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return _apply(x, g, initial_state, cu_seqlens, output_final_state)
