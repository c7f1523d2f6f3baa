# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"
"""How rows are cut up, addressed, read and written.

A token's channels form GROUPS rows of WIDTH, and a program takes ROWS neighbouring rows at once. Triton's tiles are
powers of two, so it takes them as a tuple of pieces, each BLOCK wide: 5,120 channels are five pieces of 1,024. The
pieces that fit the registers are the row's head, HEAD wide. A wider row has a tail, which is read again at each use.
"""

import functools
import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from popcorn.impls._layout import as_rows, block_for
from popcorn.plugin import dense

VECTOR = 8  # 16 bytes of the narrowest dtype


class Tile(NamedTuple):
    warps: int
    rows: int
    block: int
    head: int


@functools.cache
def cut(width: int, per_thread: int, warps: int, most: int) -> Tile:
    """A tile of at least `warps`, whose threads hold up to `per_thread` elements each of a head of at most `most`."""
    held = min(width, most)
    # Eight lanes read a whole cache line.
    lanes = min(1024, max(block_for(-(-held // per_thread)), min(8, block_for(held) // VECTOR)))
    block = min(lanes * VECTOR, block_for(held))
    pieces = max(1, -(-held // block))
    threads = max(32 * warps, lanes)
    depth = block_for(per_thread // (pieces * VECTOR) + 1) // 2 or 1
    return Tile(threads // 32, threads // lanes * depth, block, pieces * block)


def read_as_rows(x: Tensor | None, width: int) -> tuple[Tensor | None, int]:
    """x or a copy, and the distance between its tokens in the units that `offsets` takes.

    The unit carries the alignment, so that one compiled kernel has wide loads for every stride.
    """
    if x is None:
        return None, 0
    x, stride = as_rows(x)
    unit = math.gcd(width, VECTOR)
    return (dense(x), x.shape[-1] // unit) if stride % unit else (x, stride // unit)


def spread(tokens: int, groups: int, tile_rows: int, most: int) -> int:
    """How many programs share the tiles out evenly, at most about `most`, with each lane keeping to one group."""
    period = groups // math.gcd(groups, tile_rows)
    bands = -(-tokens * groups // (tile_rows * period))
    turns = -(-bands // max(1, most // period))
    return -(-bands // (turns or 1)) * period


@triton.jit
def locate(WIDTH: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The tokens and channels of the first piece of the program's first tile."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    # Parameters are read in the tile's shape even if its rows share them, or Triton moves the tile to their layout.
    return row // GROUPS, row % GROUPS * WIDTH + tl.arange(0, BLOCK)[None, :]


@triton.jit
def offsets(token, channel, stride, WIDTH: tl.constexpr):
    return token * stride * min(WIDTH & -WIDTH, 8) + channel


@triton.jit
def within(like, start, WIDTH: tl.constexpr):
    """Which columns of the piece at `start` are in the row."""
    return tl.arange(0, like.shape[1])[None, :] + start < WIDTH


@triton.jit
def load(X, at, live, start, WIDTH: tl.constexpr, EVICT: tl.constexpr = None):
    """A piece in its own dtype. It is zero outside the rows, and if there is no X."""
    if X is None:
        piece = tl.zeros((1, 1), tl.float32)
    else:
        piece = tl.load(X + at + start, within(at, start, WIDTH) & live, 0.0, eviction_policy=EVICT)
    return piece


@triton.jit
def load_head(X, at, live, WIDTH: tl.constexpr, HEAD: tl.constexpr):
    pieces = ()
    for start in tl.static_range(0, HEAD, at.shape[1]):
        pieces += (load(X, at, live, start, WIDTH),)
    return pieces


@triton.jit
def store(X, at, live, start, value, WIDTH: tl.constexpr):
    if X is not None:
        tl.store(X + at + start, value, within(at, start, WIDTH) & live)


@triton.jit
def wide(x):
    return x.to(tl.float32)


@triton.jit
def row_sums(x):
    return tl.sum(x, 1)[:, None]
