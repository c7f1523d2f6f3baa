# mypy: allow-untyped-defs, allow-incomplete-defs
"""Tiles of a chunk in which each token takes STEPS rows, read from and written to tensors with one entry a token.

A token's gate belongs to its first row, and its query and output to its last. With a second tensor `Even`, a token has
two rows, of which `Even` holds the first. `first` and `count` are those of the tokens.
"""

import triton
import triton.language as tl

from popcorn.impls.triton.recurrences.tiles import load_tile, store_tile


@triton.jit
def count_at(count, row, STEP: tl.constexpr, STEPS: tl.constexpr):
    """`count` for the rows that are step STEP of their token, and 0 for the others."""
    return count if STEPS == 1 else tl.where(row % STEPS == STEP, count, 0)


@triton.jit
def load_first(X, first, count, row, col, HEADS: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr):
    return load_tile(X, first, count_at(count, row, 0, STEPS), row // STEPS, col, HEADS, WIDTH)


@triton.jit
def store_first(X, first, count, row, col, HEADS: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr, tile):
    store_tile(X, first, count_at(count, row, 0, STEPS), row // STEPS, col, HEADS, WIDTH, tile)


@triton.jit
def load_last(X, Even, first, count, row, col, HEADS: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr):
    if Even is None:
        tile = load_tile(X, first, count_at(count, row, STEPS - 1, STEPS), row // STEPS, col, HEADS, WIDTH)
    else:
        tile = load_tile(tl.where(row % 2 == 0, Even, X), first, count, row // 2, col, HEADS, WIDTH)
    return tile


@triton.jit
def store_last(X, Even, first, count, row, col, HEADS: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr, tile):
    if Even is None:
        store_tile(X, first, count_at(count, row, STEPS - 1, STEPS), row // STEPS, col, HEADS, WIDTH, tile)
    else:
        store_tile(tl.where(row % 2 == 0, Even, X), first, count, row // 2, col, HEADS, WIDTH, tile)


@triton.jit
def load_written(X, Even, start, head, count, row, col, HEADS: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr):
    """Keys or values from token `start` on. Without `Even`, X has an entry for every row."""
    if Even is None:
        tile = load_tile(X, start * (STEPS * HEADS) + head, count * STEPS, row, col, HEADS, WIDTH)
    else:
        tile = load_last(X, Even, start * HEADS + head, count, row, col, HEADS, WIDTH, STEPS)
    return tile


@triton.jit
def store_written(
    X, Even, start, head, count, row, col, HEADS: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr, tile
):  # fmt: skip
    if Even is None:
        store_tile(X, start * (STEPS * HEADS) + head, count * STEPS, row, col, HEADS, WIDTH, tile)
    else:
        store_last(X, Even, start * HEADS + head, count, row, col, HEADS, WIDTH, STEPS, tile)
