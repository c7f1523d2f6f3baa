# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"
"""`rwkv7_addcmul` in Triton: all the blends in one launch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, as_rows, count_rows, dense_if_given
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
from popcorn.plugin import differentiable


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "x_stride", "delta_stride"])
def _forward_kernel(
    X, Delta, M0, M1, M2, M3, M4, M5, Y0, Y1, Y2, Y3, Y4, Y5, rows, width, x_stride, delta_stride,
    BLENDS: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    col, exists, band, _ = strip(width, UNIT, COLS)
    row = tile_rows(band, ROWS)
    inside = (row < rows) & exists
    x, delta = load_rows(X, row, x_stride, col, inside, UNIT), load_rows(Delta, row, delta_stride, col, inside, UNIT)
    for n in tl.static_range(BLENDS):
        mix = load_rows((M0, M1, M2, M3, M4, M5)[n], row, 0, col, inside, UNIT)
        store_rows((Y0, Y1, Y2, Y3, Y4, Y5)[n], row, width, col, x + delta * mix, inside, UNIT)


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "delta_stride", "total"])
def _backward_kernel(
    DY0, DY1, DY2, DY3, DY4, DY5, Delta, M0, M1, M2, M3, M4, M5, DX, DDelta, DM0, DM1, DM2, DM3, DM4, DM5, Shares,
    rows, width, delta_stride, total,
    BLENDS: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    col, exists, share, shares = strip(width, UNIT, COLS)
    mixes, dmixes = (), ()
    for n in tl.static_range(BLENDS):
        mixes += (tl.load((M0, M1, M2, M3, M4, M5)[n] + col, exists, 0.0),)
        dmixes += (tl.zeros((ROWS, COLS), tl.float32),)
    for band in tl.range(share, tl.cdiv(rows, ROWS), shares, num_stages=STAGES):
        row = tile_rows(band, ROWS)
        inside = (row < rows) & exists
        delta = 0.0 if Delta is None else load_rows(Delta, row, delta_stride, col, inside, UNIT)
        dx, ddelta, sums = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32), ()
        for n in tl.static_range(BLENDS):
            dy = load_rows((DY0, DY1, DY2, DY3, DY4, DY5)[n], row, width, col, inside, UNIT)
            dx += dy
            ddelta += dy * mixes[n].to(tl.float32)
            sums += (dmixes[n] + dy * delta,)
        dmixes = sums
        if DX is not None:
            store_rows(DX, row, width, col, dx, inside, UNIT)
        if DDelta is not None:
            store_rows(DDelta, row, width, col, ddelta, inside, UNIT)
    if Shares is not None:
        for n in tl.static_range(BLENDS):
            DMix = (DM0, DM1, DM2, DM3, DM4, DM5)[n]
            put_share(DMix, Shares, share, shares, total, n * width, col, tl.sum(dmixes[n], 0), exists)


@tunable
def _forward_tiling(itemsize: int) -> list[tuple[int, int, int]]:
    """Warps, elements for each program, and the most columns."""
    return [(4, 1024, 1024), (4, 1024, 256), (4, 2048, 512), (8, 2048, 2048), (8, 4096, 512)]


@tunable
def _backward_tiling(itemsize: int) -> list[tuple[int, int, int, int, int]]:
    """The forward's settings, then programs for each multiprocessor and pipeline stages."""
    return [(4, 1024, 1024, 2, 3)]


def _fwd(needs: Needs, x: Tensor, delta: Tensor, *others: Any) -> tuple[Tensors, Tensors]:
    rows, width, (*mixes, dtype) = count_rows(x), x.shape[-1], others
    ys = tuple(None if m is None else x.new_empty(x.shape, dtype=torch.promote_types(dtype, m.dtype)) for m in mixes)
    (x, x_stride), (delta_rows, delta_stride) = as_rows(x), as_rows(delta)
    warps, elements, most_cols = _forward_tiling(x.get_device(), x.element_size())
    tiles, sizes = tiles_for(rows, width, elements, most_cols), (width, x_stride, delta_stride)
    _forward_kernel(
        tiles.bands * tiles.strips,
        warps,
        (x, delta_rows, *map(dense_if_given, mixes), *ys),
        (rows, *sizes),
        (),
        (5 + (mixes[5] is not None), unit_of(*sizes), tiles.rows, tiles.cols),
    )
    return ys, (delta if any(needs[2:8]) else None, *mixes)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    like, mixes, dtype = grads[0], saved[1:], constants[8]
    rows, width, device = count_rows(like), like.shape[-1], like.get_device()
    delta, delta_stride = (None, 0) if saved[0] is None else as_rows(saved[0])
    warps, elements, most_cols, resident, stages = _backward_tiling(device, like.element_size())
    tiles = tiles_for(rows, width, elements, most_cols)
    shares = count_shares(device, rows, tiles.strips, tiles.bands, resident)
    dx, ddelta = (like.new_empty(like.shape, dtype=dtype) if need else None for need in needs[:2])
    sums = Sums(mixes, delta is not None, shares)
    _backward_kernel(
        shares * tiles.strips,
        warps,
        (*map(dense_if_given, grads), delta, *map(dense_if_given, mixes), dx, ddelta, *sums.grads, sums.buffer),
        (rows, width, delta_stride, sums.total),
        (),
        (5 + (mixes[5] is not None), unit_of(width, delta_stride), tiles.rows, tiles.cols, stages),
    )
    return dx, ddelta, *sums.finish()


_apply = differentiable(_fwd, _bwd)


def rwkv7_addcmul(
    hidden_states: Tensor, delta: Tensor, xr: Tensor, xw: Tensor, xk: Tensor, xv: Tensor, xa: Tensor, xg: Tensor | None
) -> tuple[Tensor | None, ...]:
    return _apply(hidden_states, delta, xr, xw, xk, xv, xa, xg, delta.dtype)
