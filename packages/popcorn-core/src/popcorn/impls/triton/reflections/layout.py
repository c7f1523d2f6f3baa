# mypy: allow-untyped-defs, allow-incomplete-defs
"""Where the tiles of chunks, levels and nodes lie. A lane is one head of one batch entry.

At each level a chunk takes part with its queries if that bit of its index is set, and otherwise with its keys.
"""

import triton
import triton.language as tl

from popcorn.impls.triton.attention.tiles import first_row
from popcorn.impls.triton.recurrences.tiles import load_tile, store_tile


@triton.jit
def tile_at(X, index, ROWS: tl.constexpr, COLS: tl.constexpr):
    """The addresses of a tile of [..., ROWS, COLS]."""
    return X + index * (ROWS * COLS) + (tl.arange(0, ROWS)[:, None] * COLS + tl.arange(0, COLS)[None, :])


@triton.jit
def load_chunk(X, lane, chunk, seq, HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr):
    """A chunk of [batch, seq, HEADS, DIM], padded with zeros."""
    first = first_row(lane, seq, HEADS) + tl.cast(chunk, tl.int64) * (CHUNK * HEADS)
    return load_tile(
        X, first, seq - chunk * CHUNK, tl.arange(0, CHUNK)[:, None], tl.arange(0, WIDTH)[None, :], HEADS, DIM
    )


@triton.jit
def load_whole_chunk(
    X, lane, chunk, seq, HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr
):
    """The same for one that is not a sequence's last."""
    first = first_row(lane, seq, HEADS) + tl.cast(chunk, tl.int64) * (CHUNK * HEADS)
    return load_tile(X, first, CHUNK, tl.arange(0, CHUNK)[:, None], tl.arange(0, WIDTH)[None, :], HEADS, DIM)


@triton.jit
def store_chunk(X, lane, chunk, seq, HEADS: tl.constexpr, DIM: tl.constexpr, tile):
    token, channel = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    first = first_row(lane, seq, HEADS) + tl.cast(chunk, tl.int64) * (tile.shape[0] * HEADS)
    store_tile(X, first, seq - chunk * tile.shape[0], token, channel, HEADS, DIM, tile)


@triton.jit
def sibling(chunk, level):
    """The first chunk of the node beside this chunk's."""
    return ((chunk >> level) ^ 1) << level


@triton.jit
def takes_part(chunk, level, chunks, QUERIES: tl.constexpr):
    other = sibling(chunk, level)
    return other < chunk if QUERIES else (chunk < other) & (other < chunks)


@triton.jit
def goes_on(chunk, level, chunks, QUERIES: tl.constexpr):
    """Whether any chunk lies beyond the sibling, so that this one's rows are carried through it."""
    parent = chunk >> (level + 1)
    return parent > 0 if QUERIES else (parent + 1) << (level + 1) < chunks


@triton.jit
def carried_at(lane, level, chunk, chunks, levels, QUERIES: tl.constexpr):
    """The index of a chunk's carried rows. A level keeps only the chunks that take part, so one bit drops out."""
    room = chunks // 2 if QUERIES else (1 << levels) // 2
    return (lane * levels + level) * room + ((chunk >> (level + 1) << level) | (chunk & ((1 << level) - 1)))


@triton.jit
def node_at(lane, level, chunk, levels):
    """The index of the node that holds a chunk. Node n has the children 2n and 2n + 1."""
    return lane * (2 << levels) + (((1 << levels) + chunk) >> level)


@triton.jit
def gates_at(Gates, lane, level, chunk, chunks, levels, CHUNK: tl.constexpr):
    """The addresses of the gates' sums between a chunk's tokens and the point where the level's two nodes meet."""
    return Gates + ((lane * levels + level) * chunks + chunk) * CHUNK + tl.arange(0, CHUNK)
