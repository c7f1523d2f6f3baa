# mypy: allow-untyped-defs, allow-incomplete-defs
"""Reading, writing and multiplying tiles, and the order in which programs take them."""

import triton
import triton.language as tl

from popcorn.impls._layout import block_for

Tiling = tuple[int, int, int, int]  # queries, keys, warps and stages


def padded(dim: int) -> int:
    """The width of a tile that holds `dim` channels. No side of a product is under 16."""
    return max(16, block_for(dim))


def full_side(width: int, itemsize: int) -> int:
    """A tile's rows: 64 for Hopper's tensor cores, or fewer if rows of `width` would not fit the registers."""
    if itemsize == 2:
        return 64 if width <= 128 else 32
    return 32 if width <= 32 else 16


def query_tilings(width: int, itemsize: int) -> list[Tiling]:
    """The tilings to try for a kernel that keeps its queries in registers."""
    if (side := full_side(width, itemsize)) < 64:
        return [(side, side, 4, 1)]
    return [(64, 64, 4, 2), (64, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 3)]


def count_tiles(length: int, side: int) -> int:
    return -(-length // side)


@triton.jit
def load_rows(X, row, inside, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Rows of X as [..., DIM], filled up with zeros. `inside` is None if they all exist."""
    channel = tl.arange(0, WIDTH)[None, :]
    mask = channel < DIM
    if inside is not None:
        mask = mask & inside[:, None]
    return tl.load(X + row[:, None] * DIM + channel, mask, 0.0)


@triton.jit
def load_chunk(X, heads, chunk, inside, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    X += tl.cast(chunk, tl.int64) * heads * (CHUNK * DIM)
    return load_rows(X, tl.arange(0, CHUNK) * heads, inside, DIM, WIDTH)


@triton.jit
def store_rows(X, row, inside, tile, DIM: tl.constexpr):
    channel = tl.arange(0, tile.shape[1])[None, :]
    tl.store(X + row[:, None] * DIM + channel, tile, inside[:, None] & (channel < DIM))


@triton.jit
def add_rows(X, row, inside, tile, adds, DIM: tl.constexpr):
    """Stores the tile, on top of what is there if `adds`."""
    tile += load_rows(X, row, inside & (adds != 0), DIM, tile.shape[1])
    tl.debug_barrier()  # an entry may be read by other threads than the one that writes it
    store_rows(X, row, inside, tile, DIM)


@triton.jit
def product(a, b, total=None):
    """total + a · b, with a rounded to the dtype of b."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="tf32x3")


@triton.jit
def row_products(a, b):
    return tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)


@triton.jit
def place(program, lanes, tiles, together=8):
    """A program's lane, which is one head of one batch entry, and its turn among that lane's tiles.

    Lanes advance together so that all their long tiles start early, but only a few, so that their keys stay in L2.
    """
    first = program // tiles // together * together
    present = tl.minimum(lanes - first, together)
    within = program - first * tiles
    return (first + within % present).to(tl.int64), within // present


@triton.jit
def first_row(lane, seq, heads):
    """The row of a lane's first token in [batch, seq, heads, ...]."""
    return lane // heads * seq * heads + lane % heads
