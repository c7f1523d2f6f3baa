# mypy: allow-untyped-defs, allow-incomplete-defs
"""`bias_gelu` in Triton."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, as_rows, count_rows, empty_rows
from popcorn.impls.triton.common.activation_functions import gelu_tanh
from popcorn.impls.triton.common.tiles import (
    Sums,
    aligned,
    count_shares,
    load_rows,
    put_share,
    store_rows,
    strip,
    tile_rows,
    tiles_for,
    unit_of,
)
from popcorn.plugin import dense, differentiable


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "x_stride"])
def _forward_kernel(X, Bias, Y, rows, width, x_stride, UNIT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    col, exists, band, _ = strip(width, UNIT, COLS)
    row = tile_rows(band, ROWS)
    inside = (row < rows) & exists
    x = load_rows(X, row, x_stride, col, inside, UNIT)
    y, _ = gelu_tanh(x + load_rows(Bias, row, 0, col, inside, UNIT))
    store_rows(Y, row, width, col, y, inside, UNIT)


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "x_stride", "dy_stride"])
def _backward_kernel(
    X, Bias, DY, DX, DBias, Shares, rows, width, x_stride, dy_stride,
    UNIT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    col, exists, share, shares = strip(width, UNIT, COLS)
    bias = tl.load(Bias + col, exists, 0.0).to(tl.float32)
    dbias = tl.zeros((ROWS, COLS), tl.float32)
    for band in tl.range(share, tl.cdiv(rows, ROWS), shares, num_stages=STAGES):
        row = tile_rows(band, ROWS)
        inside = (row < rows) & exists
        _, slope = gelu_tanh(load_rows(X, row, x_stride, col, inside, UNIT) + bias)
        dx = slope * load_rows(DY, row, dy_stride, col, inside, UNIT)
        if DX is not None:
            store_rows(DX, row, width, col, dx, inside, UNIT)
        dbias += dx
    if DBias is not None:
        put_share(DBias, Shares, share, shares, aligned(width, UNIT), 0, col, tl.sum(dbias, 0), exists)


@tunable
def _forward_tiling(itemsize: int) -> list[tuple[int, int, int]]:
    """Warps, elements for each program, and the most columns."""
    return [(4, 2048, 512), (4, 1024, 1024), (4, 1024, 256), (8, 2048, 256), (4, 2048, 1024), (8, 4096, 2048)]


@tunable
def _backward_tiling(itemsize: int) -> list[tuple[int, int, int, int, int]]:
    """The forward's settings, then programs for each multiprocessor and pipeline stages."""
    return [(4, 1024, 1024, 8, 3)]


def _fwd(needs: Needs, x: Tensor, bias: Tensor) -> tuple[Tensor, Tensors]:
    rows, width, y = count_rows(x), x.shape[-1], empty_rows(x)
    (x_rows, x_stride), (warps, *shape) = as_rows(x), _forward_tiling(x.get_device(), x.element_size())
    tiles = tiles_for(rows, width, *shape)
    constants = unit_of(width, x_stride), tiles.rows, tiles.cols
    _forward_kernel(tiles.bands * tiles.strips, warps, (x_rows, dense(bias), y), (rows, width, x_stride), (), constants)
    return y, (x, bias)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (x, x_stride), bias, (dy, dy_stride) = as_rows(saved[0]), dense(saved[1]), as_rows(grads[0])
    rows, width, device = count_rows(x), x.shape[-1], x.get_device()
    warps, elements, most_cols, resident, stages = _backward_tiling(device, x.element_size())
    tiles = tiles_for(rows, width, elements, most_cols)
    shares = count_shares(device, rows, tiles.strips, tiles.bands, resident)
    dx, sums = empty_rows(x) if needs[0] else None, Sums([bias], needs[1], shares)
    _backward_kernel(
        shares * tiles.strips,
        warps,
        (x, bias, dy, dx, *sums.grads, sums.buffer),
        (rows, width, x_stride, dy_stride),
        (),
        (unit_of(width, x_stride, dy_stride), tiles.rows, tiles.cols, stages),
    )
    return dx, *sums.finish()


_apply = differentiable(_fwd, _bwd)


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return _apply(x, bias)
