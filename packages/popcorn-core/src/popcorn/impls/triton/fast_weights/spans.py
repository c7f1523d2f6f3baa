# mypy: allow-untyped-defs, allow-incomplete-defs
"""The sizes of a call, and the tiles that are kept for each span.

A span has SPAN rows, TILE for each of its blocks, of which the first SIZE are tokens. Its place is its slot times the
number of heads, plus its head.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn.impls._layout import block_for
from popcorn.impls.triton.recurrences.tiles import find_chunk, load_tile, store_tile


class Sizes(NamedTuple):
    seq: int
    sequences: int
    slots: int
    heads: int
    dim: int
    size: int
    momentum: bool
    width: int  # holds a head
    tile: int
    span: int
    operands: torch.dtype

    @property
    def model(self) -> tuple[Any, ...]:
        """The constants that every kernel starts with."""
        return self.heads, self.dim, self.size, self.momentum, self.width, self.tile, self.span

    @property
    def places(self) -> int:
        return self.slots * self.heads

    @property
    def scale(self) -> float:
        return 1.0 if self.momentum else self.dim**-0.5


def sizes_of(q: Tensor, offsets: Tensor | None, size: int, momentum: bool) -> Sizes:
    # From a state of zeros, gradients are of the order of 1 / eps, which is past the range of float16.
    (batch, seq, heads, dim), operands = q.shape, torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float32
    least = 64 if operands == torch.bfloat16 else 16
    width, tile = max(least, block_for(dim)), max(16, block_for(size))
    span = max(least, tile)
    tokens, sequences = span // tile * size, batch if offsets is None else offsets.shape[0] - 1
    slots = batch * -(-seq // tokens) if offsets is None else seq // tokens + sequences
    return Sizes(seq, sequences, slots, heads, dim, size, momentum, width, tile, span, operands)


@triton.jit
def span_tokens(SIZE: tl.constexpr, TILE: tl.constexpr, SPAN: tl.constexpr):
    """The token of each row, or SPAN for padding."""
    row = tl.arange(0, SPAN)
    return row if SIZE == TILE else tl.where(row % TILE < SIZE, row // TILE * SIZE + row % TILE, SPAN)


@triton.jit
def own_span(Offsets, seq, sequences, HEADS: tl.constexpr, TOKENS: tl.constexpr):
    """This program's place and head, the row of its first token in [tokens, HEADS, ...], and its number of tokens."""
    place, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % HEADS
    start, count = find_chunk(Offsets, tl.program_id(0) // HEADS, seq, sequences, TOKENS)
    return place, head, start * HEADS + head, count


@triton.jit
def load_rows(X, first, count, token, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    return load_tile(X, first, count, token[:, None], tl.arange(0, WIDTH)[None, :], HEADS, DIM)


@triton.jit
def store_rows(X, first, count, token, HEADS: tl.constexpr, DIM: tl.constexpr, tile):
    store_tile(X, first, count, token[:, None], tl.arange(0, tile.shape[1])[None, :], HEADS, DIM, tile)


@triton.jit
def load_channels(X, row, DIM: tl.constexpr, WIDTH: tl.constexpr):
    channel = tl.arange(0, WIDTH)
    return tl.load(X + row * DIM + channel, channel < DIM, 0.0).to(tl.float32)


@triton.jit
def rows_at(X, first, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """The addresses of some rows of [..., WIDTH]."""
    return X + first * WIDTH + (tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def load_kept(X, index, count, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """A tile that a sweep has left in [..., ROWS, WIDTH], or zeros in a slot that no span uses."""
    return tl.load(rows_at(X, index * ROWS, ROWS, WIDTH), count > 0, 0.0)


@triton.jit
def put_norm_gradients(Parts, part, head, dw, db, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Stores some terms of the gradients of w and b in a row of Parts."""
    channel = tl.arange(0, dw.shape[0])
    Own = Parts + part.to(tl.int64) * (2 * HEADS * DIM) + head * DIM + channel
    tl.store(Own, dw, channel < DIM)
    tl.store(Own + HEADS * DIM, db, channel < DIM)
