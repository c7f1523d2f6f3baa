# mypy: allow-untyped-defs, allow-incomplete-defs
"""`sparsemax` in Triton, without sorting.

Σ max(x − τ, 0) is convex and piecewise linear in τ, so Newton's method from below reaches 1 exactly, most often in a
handful of steps. A program holds the first block of its rows, and reads any others again at each step.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, as_rows, block_for, count_rows, empty_rows
from popcorn.plugin import differentiable


@triton.jit
def _read(Row, col, length, PADDING: tl.constexpr):
    return tl.load(Row + col, col < length, PADDING).to(tl.float32)


@triton.jit
def _support(h, tau):
    """The sum and the number of the entries above τ."""
    return tl.sum(tl.where(h > tau, h, 0.0), 1)[:, None], tl.sum(tl.where(h > tau, 1, 0), 1)[:, None]


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _forward_kernel(X, Y, Stats, rows, width, stride, LOOPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, BLOCK)[None, :]
    Row, length, end = X + row * stride, (row < rows).to(tl.int32) * width, width if LOOPS else BLOCK
    x = _read(Row, col, length, float("-inf"))
    peak = tl.max(x, 1)[:, None]
    for first in range(BLOCK, end, BLOCK):
        peak = tl.maximum(peak, tl.max(_read(Row, first + col, length, float("-inf")), 1)[:, None])
    h = x - peak
    tau, count = tl.full((ROWS, 1), -1.0, tl.float32), tl.full((ROWS, 1), width + 1, tl.int32)
    shrinking = tl.full((), 1, tl.int32)
    while shrinking > 0:
        total, above = _support(h, tau)
        for first in range(BLOCK, end, BLOCK):
            more_total, more_above = _support(_read(Row, first + col, length, float("-inf")) - peak, tau)
            total, above = total + more_total, above + more_above
        shrinking = tl.max(count - above)
        tau, count = tl.maximum(tau, (total - 1) / above), above
    tl.store(Y + row * width + col, tl.where(h < tau, 0.0, h - tau), col < length)
    for first in range(BLOCK, end, BLOCK):
        gap = _read(Row, first + col, length, 0.0) - peak - tau
        tl.store(Y + row * width + first + col, tl.where(gap < 0, 0.0, gap), first + col < length)
    if Stats is not None:
        tl.store(Stats + row * 3, peak, row < rows)
        tl.store(Stats + row * 3 + 1, tau, row < rows)
        tl.store(Stats + row * 3 + 2, count.to(tl.float32), row < rows)


@triton.jit
def _passed(XRow, DYRow, col, length, peak, tau):
    """The upstream gradient of the entries that it passes through, and the mask of those that τ depends on."""
    h = _read(XRow, col, length, float("-inf")) - peak
    return tl.where(h >= tau, _read(DYRow, col, length, 0.0), 0.0), h > tau


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _backward_kernel(
    X, Stats, DY, DX, rows, width, x_stride, dy_stride, LOOPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, BLOCK)[None, :]
    XRow, DYRow, Own, exists = X + row * x_stride, DY + row * dy_stride, Stats + row * 3, row < rows
    length, end = exists.to(tl.int32) * width, width if LOOPS else BLOCK
    peak, tau, count = tl.load(Own, exists, 0.0), tl.load(Own + 1, exists, 0.0), tl.load(Own + 2, exists, 1.0)
    dy, moves = _passed(XRow, DYRow, col, length, peak, tau)
    total = tl.sum(dy, 1)[:, None]
    for first in range(BLOCK, end, BLOCK):
        total += tl.sum(_passed(XRow, DYRow, first + col, length, peak, tau)[0], 1)[:, None]
    mean = total / count
    tl.store(DX + row * width + col, tl.where(moves, dy - mean, dy), col < length)
    for first in range(BLOCK, end, BLOCK):
        dy, moves = _passed(XRow, DYRow, first + col, length, peak, tau)
        tl.store(DX + row * width + first + col, tl.where(moves, dy - mean, dy), first + col < length)


@tunable
def _tiling(block: int, itemsize: int, backward: bool) -> list[tuple[int, int, int]]:
    """Warps, rows and block."""
    if block <= 1024:
        return [(warps, max(1, tile // block), block) for warps, tile in ((1, 512), (1, 1024), (2, 1024), (4, 2048))]
    if block <= 16384:
        return [(block // entries, 1, block) for entries in (1024, 512, 2048) if block >= entries]
    return [(16, 1, 16384), (16, 1, 8192)] if block > 32768 else [(32, 1, block), (16, 1, block), (16, 1, 16384)]


def _launch(kernel: Launcher, tensors: Tensors, strides: tuple[int, ...]) -> None:
    x = tensors[0]
    width, rows = x.shape[-1], count_rows(x)
    key = min(block_for(width), 65536), x.element_size(), kernel is _backward_kernel
    warps, tile_rows, block = _tiling(x.get_device(), *key)
    kernel(-(-rows // tile_rows), warps, tensors, (rows, width, *strides), (), (width > block, tile_rows, block))


def _fwd(needs: Needs, x: Tensor) -> tuple[Tensor, Tensors]:
    (source, stride), y = as_rows(x), empty_rows(x)
    stats = x.new_empty(3 * count_rows(x), dtype=torch.float32) if needs[0] else None
    _launch(_forward_kernel, (source, y, stats), (stride,))
    return y, (x, stats)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (x, x_stride), (dy, dy_stride), dx = as_rows(saved[0]), as_rows(grads[0]), empty_rows(saved[0])
    _launch(_backward_kernel, (x, saved[1], dy, dx), (x_stride, dy_stride))
    return (dx,)


_apply = differentiable(_fwd, _bwd)


def sparsemax(x: Tensor, dim: int = -1) -> Tensor:
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"sparsemax: dim must lie in [{-x.ndim}, {x.ndim - 1}] for x of {tuple(x.shape)}, got {dim}")
    if dim % x.ndim == x.ndim - 1:
        return _apply(x)
    return _apply(x.movedim(dim, -1)).movedim(-1, dim).contiguous()
