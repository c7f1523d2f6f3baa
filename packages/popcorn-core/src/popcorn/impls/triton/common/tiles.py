# mypy: allow-untyped-defs, allow-incomplete-defs
"""Cuts [rows, width] into tiles for pointwise kernels, and sums the gradients of per-channel parameters.

Sizes and strides are never specialised on, so one compiled kernel serves them all. What the compiler needs for wide
loads is told by one constant, the unit: the number of elements, up to 8, that divides the width and every stride.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import block_for, empty_rows, multiprocessors

SUM_TILE = 4096
FEW_ROWS = 64  # up to here a second launch costs more than it saves


def unit_of(*sizes: int) -> int:
    return math.gcd(8, *sizes)


@triton.jit
def aligned(n, UNIT: tl.constexpr):
    """Returns n, a multiple of UNIT, written so that the compiler knows it is one and uses wide loads."""
    return n // UNIT * UNIT


@triton.jit
def strip(width, UNIT: tl.constexpr, COLS: tl.constexpr):
    """This program's columns, which of them exist, its index among the programs that share them, and their number."""
    strips = tl.cdiv(width, COLS)
    col = tl.program_id(0) % strips * COLS + tl.arange(0, COLS)
    return col, col < aligned(width, UNIT), tl.program_id(0) // strips, tl.num_programs(0) // strips


@triton.jit
def tile_rows(tile, ROWS: tl.constexpr):
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load_rows(X, row, stride, col, inside, UNIT: tl.constexpr):
    return tl.load(X + row * aligned(stride, UNIT) + col, inside, 0.0).to(tl.float32)


@triton.jit
def store_rows(X, row, stride, col, value, inside, UNIT: tl.constexpr):
    tl.store(X + row * aligned(stride, UNIT) + col, value, inside)


class Tiles(NamedTuple):
    rows: int
    cols: int
    strips: int  # tiles across
    bands: int  # tiles down


def columns_for(width: int, most: int) -> int:
    """A power of two up to `most` that leaves few lanes idle, but does not cut rows into runs of under 256."""
    return min(most, block_for(width), max(width & -width, 256))


def tiles_for(rows: int, width: int, elements: int, most_cols: int) -> Tiles:
    cols = columns_for(width, most_cols)
    return Tiles(elements // cols, cols, -(-width // cols), -(-rows * cols // elements))


def count_shares(device: int, rows: int, strips: int, most: int, resident: int) -> int:
    """How many programs divide the rows of a strip, for `resident` programs on each multiprocessor."""
    if rows <= FEW_ROWS:
        return 1
    return max(1, min(most, resident * multiprocessors(device) // max(strips, 1)))


@triton.jit
def put_share(Grad, Shares, share, shares, total, start, index, value, inside):
    """Stores one program's share of Grad[index]: in place if it is the only one, else at `start` in its row."""
    if shares == 1:
        tl.store(Grad + index, value, inside)
    else:
        tl.store(Shares + tl.cast(share, tl.int64) * total + start + index, value, inside)


@triton.jit
def _put_sum(Grad, index, size, summed):
    if Grad is not None:
        tl.store(Grad + index, summed, (index >= 0) & (index < size))
    return index - size


@Launcher
@triton.jit(do_not_specialize=["shares", "total", "n0", "n1", "n2", "n3", "n4", "n5"])
def _sum_kernel(
    Shares, G0, G1, G2, G3, G4, G5, shares, total, n0, n1, n2, n3, n4, n5,
    UNIT: tl.constexpr, SHARES: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Adds the rows of Shares in a fixed order. Each holds the gradients end to end, with the sizes n."""
    col, exists, _, _ = strip(total, UNIT, COLS)
    sums = tl.zeros((SHARES, COLS), tl.float32)
    for tile in range(tl.cdiv(shares, SHARES)):
        share = tile_rows(tile, SHARES)
        sums += load_rows(Shares, share, total, col, (share < shares) & exists, UNIT)
    summed = tl.sum(sums, 0)
    col = _put_sum(G0, col, n0, summed)
    col = _put_sum(G1, col, n1, summed)
    col = _put_sum(G2, col, n2, summed)
    col = _put_sum(G3, col, n3, summed)
    col = _put_sum(G4, col, n4, summed)
    _put_sum(G5, col, n5, summed)


class Sums:
    """The gradients of up to six parameters, of which each of `shares` programs computes a part.

    A kernel hands its parts to `put_share`. They lie end to end in a row of `buffer`, which has `total` columns.
    """

    def __init__(self, parameters: Sequence[Tensor | None], needed: bool, shares: int) -> None:
        self.grads = [empty_rows(x) if needed and x is not None else None for x in parameters]
        self._sizes = [0 if grad is None else grad.numel() for grad in self.grads]
        self._shares, self.total = shares, sum(self._sizes)
        first = self.grads[0]
        self.buffer = None if first is None else first.new_empty((shares, self.total), dtype=torch.float32)

    def finish(self) -> list[Tensor | None]:
        if self._shares > 1:
            absent = 6 - len(self.grads)
            tensors = (self.buffer, *self.grads, *[None] * absent)
            integers = (self._shares, self.total, *self._sizes, *[0] * absent)
            cols = min(max(block_for(self.total) // 256, 8), 128)  # the fewer the columns, the more the shares
            _sum_kernel(-(-self.total // cols), 8, tensors, integers, (), (unit_of(self.total), SUM_TILE // cols, cols))
        return self.grads
