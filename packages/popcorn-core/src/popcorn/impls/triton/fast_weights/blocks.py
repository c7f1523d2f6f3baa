# mypy: allow-untyped-defs, allow-incomplete-defs
"""The sizes of a call, and the tiles and tables that are kept for each block.

Tiles have a column for each token. The state is then the left operand of its products, which Hopper's matrix units
take straight from registers. A block's place is its slot times the number of heads, plus its head.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn.impls._layout import block_for
from popcorn.impls.triton.recurrences.tiles import find_chunk, load_tile, product, store_tile

# A table of shares has the rows of M, then with momentum these four. Only the last entry of KEPT, e, is used.
OF_MEMORY, OF_MOMENTUM, WRITTEN, KEPT = map(tl.constexpr, range(4))


class Sizes(NamedTuple):
    seq: int
    sequences: int
    slots: int
    heads: int
    dim: int
    size: int  # tokens in a block
    momentum: bool
    width: int  # of a tile
    tile: int  # its columns
    operands: torch.dtype

    @property
    def model(self) -> tuple[Any, ...]:
        """The constants that every kernel starts with."""
        return self.heads, self.dim, self.size, self.momentum, self.width, self.tile

    @property
    def places(self) -> int:
        return self.slots * self.heads

    @property
    def warps(self) -> int:
        return 8 if self.width > 64 else 4

    @property
    def scale(self) -> float:
        return 1.0 if self.momentum else self.dim**-0.5


def sizes_of(q: Tensor, offsets: Tensor | None, size: int, momentum: bool) -> Sizes:
    batch, seq, heads, dim = q.shape
    sequences = batch if offsets is None else offsets.shape[0] - 1
    slots = batch * -(-seq // size) if offsets is None else seq // size + sequences
    # From a state of zeros, gradients are of the order of 1 / eps, which is past the range of float16.
    operands = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float32
    width, tile = max(16, block_for(dim)), max(16, block_for(size))
    return Sizes(seq, sequences, slots, heads, dim, size, momentum, width, tile, operands)


@triton.jit
def own_block(Offsets, seq, sequences, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """This program's place and head, the row of its first token in [tokens, HEADS, ...], and its number of tokens."""
    place, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % HEADS
    start, count = find_chunk(Offsets, tl.program_id(0) // HEADS, seq, sequences, SIZE)
    return place, head, start * HEADS + head, count


@triton.jit
def load_columns(X, first, count, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    return load_tile(X, first, count, tl.arange(0, TILE)[None, :], tl.arange(0, WIDTH)[:, None], HEADS, DIM)


@triton.jit
def load_rows(X, first, count, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    return load_tile(X, first, count, tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH)[None, :], HEADS, DIM)


@triton.jit
def store_columns(X, first, count, HEADS: tl.constexpr, DIM: tl.constexpr, tile):
    token, channel = tl.arange(0, tile.shape[1])[None, :], tl.arange(0, tile.shape[0])[:, None]
    store_tile(X, first, count, token, channel, HEADS, DIM, tile)


@triton.jit
def load_channels(X, row, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """A row of [..., DIM], as one column."""
    channel = tl.arange(0, WIDTH)[:, None]
    return tl.load(X + row * DIM + channel, channel < DIM, 0.0).to(tl.float32)


@triton.jit
def columns_at(X, place, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """The addresses of a block's tile in [places, TILE, WIDTH]."""
    return X + place * (TILE * WIDTH) + (tl.arange(0, TILE)[None, :] * WIDTH + tl.arange(0, WIDTH)[:, None])


@triton.jit
def square_at(X, start, SIDE: tl.constexpr):
    return X + start + (tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :])


@triton.jit
def table_at(Shares, place, MOMENTUM: tl.constexpr, TILE: tl.constexpr):
    return Shares + place * ((TILE + 4 * MOMENTUM) * TILE)


@triton.jit
def row_at(Table, row, TILE: tl.constexpr):
    """One of the rows after M. Row −1 is the last of M itself."""
    return Table + (TILE + row) * TILE + tl.arange(0, TILE)


@triton.jit
def last_of(Table, row, TILE: tl.constexpr):
    return tl.load(Table + (TILE + row) * TILE + TILE - 1)


@triton.jit
def overlaps(q, k, scale, MOMENTUM: tl.constexpr):
    """q_t·k_j at (t, j), with the feature of 1 if there is a bias."""
    return product(tl.trans(q), k) * scale + (0.0 if MOMENTUM else 1.0)


@triton.jit
def put_shares(
    Q, K, Shares, Scores, place, first, count, shares, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Stores M, and the weight of u_j in y_t. The tile's last row of M must be that of the block's last token."""
    q, k = (
        load_columns(Q, first, count, HEADS, DIM, WIDTH, TILE),
        load_columns(K, first, count, HEADS, DIM, WIDTH, TILE),
    )
    tl.store(square_at(table_at(Shares, place, MOMENTUM, TILE), 0, TILE), shares)
    tl.store(square_at(Scores, place * (TILE * TILE), TILE), shares * overlaps(q, k, scale, MOMENTUM))
