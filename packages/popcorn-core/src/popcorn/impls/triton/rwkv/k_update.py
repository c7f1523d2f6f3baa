# mypy: allow-untyped-defs, allow-incomplete-defs
"""`rwkv7_k_update` in Triton."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, as_rows, count_rows, empty_rows
from popcorn.impls.triton.common.tiles import (
    Sums,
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
@triton.jit(do_not_specialize=["rows", "width", "k_stride", "a_stride"])
def _forward_kernel(
    K, A, Mix, Y, rows, width, k_stride, a_stride, UNIT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    col, exists, band, _ = strip(width, UNIT, COLS)
    row = tile_rows(band, ROWS)
    inside = (row < rows) & exists
    k, a = load_rows(K, row, k_stride, col, inside, UNIT), load_rows(A, row, a_stride, col, inside, UNIT)
    store_rows(Y, row, width, col, k * (1 + (a - 1) * load_rows(Mix, row, 0, col, inside, UNIT)), inside, UNIT)


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "k_stride", "a_stride", "dy_stride"])
def _backward_kernel(
    K, A, Mix, DY, DK, DA, DMix, Shares, rows, width, k_stride, a_stride, dy_stride,
    UNIT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    col, exists, share, shares = strip(width, UNIT, COLS)
    mix = tl.load(Mix + col, exists, 0.0).to(tl.float32)
    dmix = tl.zeros((ROWS, COLS), tl.float32)
    for band in tl.range(share, tl.cdiv(rows, ROWS), shares, num_stages=STAGES):
        row = tile_rows(band, ROWS)
        inside = (row < rows) & exists
        dy = load_rows(DY, row, dy_stride, col, inside, UNIT)
        step = load_rows(A, row, a_stride, col, inside, UNIT) - 1
        dfactor = dy * load_rows(K, row, k_stride, col, inside, UNIT)
        if DK is not None:
            store_rows(DK, row, width, col, dy * (1 + step * mix), inside, UNIT)
        if DA is not None:
            store_rows(DA, row, width, col, dfactor * mix, inside, UNIT)
        dmix += dfactor * step
    if DMix is not None:
        put_share(DMix, Shares, share, shares, width, 0, col, tl.sum(dmix, 0), exists)


@tunable
def _forward_tiling(itemsize: int) -> list[tuple[int, int, int]]:
    """Warps, elements for each program, and the most columns."""
    return [(4, 1024, 1024), (4, 1024, 256), (4, 2048, 512), (8, 2048, 2048), (8, 4096, 512)]


@tunable
def _backward_tiling(itemsize: int) -> list[tuple[int, int, int, int, int]]:
    """The forward's settings, then programs for each multiprocessor and pipeline stages."""
    return [(4, 1024, 1024, 4, 3)]


def _fwd(needs: Needs, k: Tensor, a: Tensor, ka: Tensor) -> tuple[Tensor, Tensors]:
    rows, width, y = count_rows(k), k.shape[-1], empty_rows(k)
    (k_rows, k_stride), (a_rows, a_stride) = as_rows(k), as_rows(a)
    warps, elements, most_cols = _forward_tiling(k.get_device(), k.element_size())
    tiles, sizes = tiles_for(rows, width, elements, most_cols), (width, k_stride, a_stride)
    constants = unit_of(*sizes), tiles.rows, tiles.cols
    _forward_kernel(tiles.bands * tiles.strips, warps, (k_rows, a_rows, dense(ka), y), (rows, *sizes), (), constants)
    return y, (k, a, ka)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (k, k_stride), (a, a_stride), (dy, dy_stride) = as_rows(saved[0]), as_rows(saved[1]), as_rows(grads[0])
    rows, width, device, ka = count_rows(k), k.shape[-1], k.get_device(), dense(saved[2])
    warps, elements, most_cols, resident, stages = _backward_tiling(device, k.element_size())
    tiles, sizes = tiles_for(rows, width, elements, most_cols), (width, k_stride, a_stride, dy_stride)
    shares = count_shares(device, rows, tiles.strips, tiles.bands, resident)
    dk, da = (empty_rows(k) if need else None for need in needs[:2])
    sums = Sums([ka], needs[2], shares)
    _backward_kernel(
        shares * tiles.strips,
        warps,
        (k, a, ka, dy, dk, da, *sums.grads, sums.buffer),
        (rows, *sizes),
        (),
        (unit_of(*sizes), tiles.rows, tiles.cols, stages),
    )
    return dk, da, *sums.finish()


_apply = differentiable(_fwd, _bwd)


def rwkv7_k_update(k: Tensor, a: Tensor, ka: Tensor) -> Tensor:
    return _apply(k, a, ka)
