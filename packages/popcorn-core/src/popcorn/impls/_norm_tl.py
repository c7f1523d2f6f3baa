# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device code and launches for the row norms. A program holds whole rows, so each is read once.

The backward pass works the statistics out again from x, which it has to read anyway.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, as_rows, block_for, count_rows, empty_rows, multiprocessors
from popcorn.plugin import dense


@triton.jit
def _normalize(x, inside, eps, WIDTH: tl.constexpr, CENTRE: tl.constexpr):
    if CENTRE:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    rstd = tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
    return x * rstd, rstd


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _forward_kernel(
    X, Residual, Weight, Bias, Y, Total, rows, x_stride, residual_stride, eps, offset,
    WIDTH: tl.constexpr, CENTRE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (col < WIDTH)
    x = tl.load(X + row * x_stride + col, inside, 0.0)
    if Residual is not None:
        residual = tl.load(Residual + row * residual_stride + col, inside, 0.0)
        x = (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype)
        tl.store(Total + row * WIDTH + col, x, inside)
    y, _ = _normalize(x.to(tl.float32), inside, eps, WIDTH, CENTRE)
    if not CENTRE:
        y = y.to(x.dtype).to(tl.float32)  # as the reference rounds
    y *= tl.load(Weight + col, col < WIDTH, 0.0).to(tl.float32) + offset
    if Bias is not None:
        y += tl.load(Bias + col, col < WIDTH, 0.0).to(tl.float32)
    tl.store(Y + row * WIDTH + col, y, inside)


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _backward_kernel(
    X, Weight, DY, DTotal, DX, Partial, rows, x_stride, dy_stride, dtotal_stride, eps, offset,
    WIDTH: tl.constexpr, CENTRE: tl.constexpr, SUMS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each program takes every n-th tile, and leaves its share of the parameters' gradients in Partial."""
    col = tl.arange(0, BLOCK)[None, :]
    weight = tl.load(Weight + col, col < WIDTH, 0.0)
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    dbias = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (col < WIDTH)
        x = tl.load(X + row * x_stride + col, inside, 0.0).to(tl.float32)
        dy = tl.load(DY + row * dy_stride + col, inside, 0.0).to(tl.float32)
        unit, rstd = _normalize(x, inside, eps, WIDTH, CENTRE)
        if ROWS > 1:
            unit = tl.where(row < rows, unit, 0.0)  # with eps = 0 a padding row is NaN
        dunit = dy * (weight.to(tl.float32) + offset)
        if CENTRE:
            # A row of one has no gradient, and a fused multiply-add would leave it one.
            dunit = dunit - tl.sum(dunit, 1)[:, None] / WIDTH if WIDTH > 1 else dunit * 0
        dx = (dunit - unit * (tl.sum(dunit * unit, 1)[:, None] / WIDTH)) * rstd
        if DTotal is not None:
            dx += tl.load(DTotal + row * dtotal_stride + col, inside, 0.0).to(tl.float32)
        tl.store(DX + row * WIDTH + col, dx, inside)
        if SUMS > 0:
            dweight += dy * unit
        if SUMS > 1:
            dbias += dy
    if SUMS > 0:
        own = Partial + tl.program_id(0) * (SUMS * WIDTH) + col
        tl.store(own, tl.sum(dweight, 0)[None, :], col < WIDTH)
        if SUMS > 1:
            tl.store(own + WIDTH, tl.sum(dbias, 0)[None, :], col < WIDTH)


@Launcher
@triton.jit(do_not_specialize=["shares"])
def _sum_kernel(
    Partial, DWeight, DBias, shares,
    WIDTH: tl.constexpr, SUMS: tl.constexpr, SHARES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds the shares in a fixed order, so the gradients are deterministic."""
    which = tl.program_id(0) % SUMS
    col = tl.program_id(0) // SUMS * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((SHARES, BLOCK), tl.float32)
    for first in range(0, shares, SHARES):
        share = first + tl.arange(0, SHARES)[:, None]
        inside = (share < shares) & (col < WIDTH)[None, :]
        total += tl.load(Partial + (share * SUMS + which) * WIDTH + col[None, :], inside, 0.0)
    summed = tl.sum(total, 0)
    if which == 0:
        tl.store(DWeight + col, summed, col < WIDTH)
    elif SUMS > 1:
        tl.store(DBias + col, summed, col < WIDTH)


# Both tilings come from a sweep in bfloat16 on an H100, where 32 elements for each thread was at or near the best.
@functools.cache
def _forward_tiling(width: int) -> tuple[int, int, int]:
    """Warps, rows and block."""
    block = block_for(width)
    return max(4, block // 1024), max(1, 2048 // block), block


@functools.cache
def _backward_tiling(width: int, itemsize: int) -> tuple[int, int, int, int, int]:
    """Warps, programs for each multiprocessor, rows, block and pipeline stages (which shared memory limits)."""
    block = block_for(width)
    tile = max(block, 4096)
    warps = 8 if block <= 128 else min(16, tile // 1024)
    stages = 1 if tile > 8192 else 3 if tile * itemsize <= 16384 else 2
    return warps, max(1, 8192 // tile), tile // block, block, stages


def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, offset: float, centre: bool
) -> tuple[Tensor, Tensor | None]:
    """The normalized rows, and x + residual if there is one."""
    width, rows = x.shape[-1], count_rows(x)
    x, x_stride = as_rows(x)
    y, total, residual_stride = empty_rows(x), None, 0
    if residual is not None:
        total = empty_rows(x)
        residual, residual_stride = as_rows(residual)
    warps, tile_rows, block = _forward_tiling(width)
    _forward_kernel(
        -(-rows // tile_rows),
        warps,
        (x, residual, dense(weight), bias if bias is None else dense(bias), y, total),
        (rows, x_stride, residual_stride),
        (float(eps), float(offset)),
        (width, centre, tile_rows, block),
    )
    return y, total


def backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dy: Tensor,
    dtotal: Tensor | None,
    parameters: bool,
    eps: float,
    offset: float,
    centre: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of x and, if `parameters`, of the weight and bias."""
    width, rows = x.shape[-1], count_rows(x)
    (x, x_stride), (dy, dy_stride) = as_rows(x), as_rows(dy)
    dtotal, dtotal_stride = (None, 0) if dtotal is None else as_rows(dtotal)
    warps, resident, tile_rows, block, stages = _backward_tiling(width, x.element_size())
    programs = min(-(-rows // tile_rows), resident * multiprocessors(x.get_device()))
    sums = parameters * (1 if bias is None else 2)
    dx = empty_rows(x)
    partial = x.new_empty((programs, sums * width), dtype=torch.float32) if sums else None
    _backward_kernel(
        programs,
        warps,
        (x, dense(weight), dy, dtotal, dx, partial),
        (rows, x_stride, dy_stride, dtotal_stride),
        (float(eps), float(offset)),
        (width, centre, sums, tile_rows, block, stages),
    )
    if not sums:
        return dx, None, None
    dweight, dbias = empty_rows(weight), bias if bias is None else empty_rows(bias)
    _sum_kernel(sums * -(-width // 32), 8, (partial, dweight, dbias), (programs,), (), (width, sums, 128, 32))
    return dx, dweight, dbias


def norm_fwd(
    centre: bool, needs: Needs, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensors]:
    return forward(x, None, weight, bias, eps, offset, centre)[0], (x, weight, bias)


def norm_bwd(centre: bool, needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (x, weight, bias), (eps, offset) = saved, constants[3:]
    return backward(x, weight, bias, grads[0], None, needs[1] or needs[2], eps, offset, centre)
