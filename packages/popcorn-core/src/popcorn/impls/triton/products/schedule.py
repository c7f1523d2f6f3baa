# mypy: allow-untyped-defs, allow-incomplete-defs
"""Assigns the tiles of a grouped product to programs. Group sizes stay on the device, so each program reads them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from popcorn.impls._layout import block_for

_BAND = tl.constexpr(8)  # rows of tiles that advance together, to share their operands in L2


class Groups(NamedTuple):
    """Consecutive runs of at most `rows` rows in all. Without offsets there is one run, of all the rows."""

    rows: int
    number: int = 1
    offsets: Tensor | None = None

    @property
    def block(self) -> int:
        return max(64, block_for(self.number))

    def most_tiles(self, height: int) -> int:
        """Each group that has a row may end in a partial tile."""
        busy = min(self.number, self.rows)
        return busy + (self.rows - busy) // height


@triton.jit
def tile_position(tile, height, width):
    """The row and column of a tile, in a grid that is so many tiles high and wide."""
    top = tile // (_BAND * width) * _BAND
    rows, within = tl.minimum(height - top, _BAND), tile - top * width
    return top + within % rows, within // rows


@triton.jit
def group_layout(Offsets, groups, rows, ROWS: tl.constexpr, GROUPS: tl.constexpr, CHECK: tl.constexpr):
    """Each group's rows and the tiles up to its end; the rows of tiles in all; and what sums start from.

    With CHECK, offsets that don't rise from 0 to `rows` become one group whose sums start from NaN.
    """
    origin = 0.0
    if Offsets is None:
        sizes, ends, height = rows, tl.cdiv(rows, ROWS), tl.cdiv(rows, ROWS)
    else:
        group = tl.arange(0, GROUPS)
        start, end = tl.load(Offsets + group, group < groups, 0), tl.load(Offsets + 1 + group, group < groups, 0)
        sizes = (end - start).to(tl.int32)
        if CHECK:
            wrong = (end < start) | ((group == 0) & (start != 0)) | ((group == groups - 1) & (end != rows))
            valid = tl.sum(wrong.to(tl.int32)) == 0
            sizes, origin = tl.where(valid, sizes, tl.where(group == 0, rows, 0)), tl.where(valid, 0.0, float("nan"))
        tiles = tl.cdiv(sizes, ROWS)
        ends, height = tl.cumsum(tiles), tl.sum(tiles)
    return (sizes, ends), height, origin


@triton.jit
def _add_four(a0, a1, a2, a3, b0, b1, b2, b3):
    return a0 + b0, a1 + b1, a2 + b2, a3 + b3


@triton.jit
def locate(surveyed, tile_row, ROWS: tl.constexpr):
    """The group that a row of tiles is in, and its span."""
    sizes, ends = surveyed
    if len(sizes.shape) == 0:
        group, start, size, passed = 0, 0, sizes, 0
    else:
        tiles = tl.cdiv(sizes, ROWS)
        before = (ends <= tile_row).to(tl.int32)
        own = tl.where(ends - tiles <= tile_row, 1 - before, 0)
        group, start, size, passed = tl.reduce((before, before * sizes, own * sizes, before * tiles), 0, _add_four)
    return group, (start, size, (tile_row - passed) * ROWS)


@triton.jit
def steps(depth, DEPTH: tl.constexpr):
    """A loop's number of steps. It is at least 1, or the compiler emits a second copy of a flattened loop."""
    count = tl.maximum(tl.cdiv(depth, DEPTH), 1)
    tl.assume(count > 0)
    return count
