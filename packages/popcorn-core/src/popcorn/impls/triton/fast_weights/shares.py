# mypy: allow-untyped-defs, allow-incomplete-defs
"""Where the kernels get their shares, and leave the gradients of those.

Without momentum, Rates is η in float32: M_tj is −η_t within a block, and for an earlier j minus the η that ends
j's block. With momentum, Rates is a table for each span, with the rows of M and then those named here.
"""

import triton
import triton.language as tl

from popcorn.impls.triton.fast_weights.spans import rows_at

OF_MEMORY, OF_MOMENTUM, WRITTEN, KEPT = map(tl.constexpr, range(4))  # a, b, d, and e as the last entry
# The same for each block by itself, and the last row of its M. These get no gradient.
BLOCK_OF_MEMORY, BLOCK_OF_MOMENTUM, BLOCK_WRITTEN, BLOCK_KEPT, BLOCK_LAST = map(tl.constexpr, range(4, 9))
NAMED_ROWS = tl.constexpr(9)


@triton.jit
def matrix_at(Rates, place, SPAN: tl.constexpr):
    return rows_at(Rates, place * (SPAN + NAMED_ROWS), SPAN, SPAN)


@triton.jit
def row_at(Rates, place, row, SPAN: tl.constexpr):
    """The start of one of the rows after M. Row −1 is the last of M itself."""
    return Rates + (place * (SPAN + NAMED_ROWS) + SPAN + row) * SPAN


@triton.jit
def load_row(Rates, place, row, SPAN: tl.constexpr):
    return tl.load(row_at(Rates, place, row, SPAN) + tl.arange(0, SPAN))


@triton.jit
def store_row(Rates, place, row, values):
    tl.store(row_at(Rates, place, row, values.shape[0]) + tl.arange(0, values.shape[0]), values)


@triton.jit
def block_writes(
    Rates, place, first, count, row,
    HEADS: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, TILE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """The share of each of these rows' k uᵀ in the W that its block leaves."""
    if MOMENTUM:
        writes = tl.load(row_at(Rates, place, BLOCK_LAST, SPAN) + row)
    else:
        end = row // TILE * SIZE + SIZE - 1
        writes = -tl.load(Rates + first + end * HEADS, (end < count) & (row % TILE < SIZE), 0.0)
    return writes


@triton.jit
def matrix(
    Rates, place, first, count, token,
    HEADS: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, TILE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """M_tj, or M_sj for KEYS."""
    SPAN: tl.constexpr = token.shape[0]
    t, j = tl.arange(0, SPAN)[:, None], tl.arange(0, SPAN)[None, :]
    if MOMENTUM:
        row = t // TILE * TILE - 1 if KEYS else t
        shares = tl.load(row_at(Rates, place, row - SPAN, SPAN) + j, row >= 0, 0.0)
    else:
        writes = block_writes(Rates, place, first, count, j, HEADS, SIZE, MOMENTUM, TILE, SPAN)
        shares = tl.where(j // TILE < t // TILE, writes, 0.0)
        if not KEYS:
            eta = tl.load(Rates + first + token * HEADS, token < count, 0.0)
            shares = tl.where((j // TILE == t // TILE) & (j <= t), -eta[:, None], shares)
    return shares


@triton.jit
def of_layer(Rates, place, TILE: tl.constexpr, SPAN: tl.constexpr, KEYS: tl.constexpr):
    """a_t and b_t as columns, or a_s and b_s for KEYS."""
    row = tl.arange(0, SPAN)[:, None]
    row = row // TILE * TILE - 1 if KEYS else row
    of_memory = tl.load(row_at(Rates, place, OF_MEMORY, SPAN) + row, row >= 0, 1.0)
    return of_memory, tl.load(row_at(Rates, place, OF_MOMENTUM, SPAN) + row, row >= 0, 0.0)


@triton.jit
def at_block_ends(x, TILE: tl.constexpr):
    """Adds up the rows t of each block in its row s."""
    row, total = tl.arange(0, x.shape[0])[:, None], tl.zeros_like(x)
    for block in tl.static_range(1, x.shape[0] // TILE):
        total = tl.where(row == block * TILE - 1, tl.sum(tl.where(row // TILE == block, x, 0.0), 0)[None, :], total)
    return total


@triton.jit
def put_matrix_gradient(
    DRates, place, first, count, token, of_queries, of_keys, of_last,
    HEADS: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """From the gradients of M_tj, of M_sj and of M's last row."""
    SPAN: tl.constexpr = token.shape[0]
    t, j = tl.arange(0, SPAN)[:, None], tl.arange(0, SPAN)[None, :]
    if MOMENTUM:
        total = of_queries + at_block_ends(of_keys, TILE) + tl.where(t == SPAN - 1, of_last[None, :], 0.0)
        tl.store(matrix_at(DRates, place, SPAN), total)
    else:
        of_writes = of_last + tl.sum(tl.where(j // TILE < t // TILE, of_queries + of_keys, 0.0), 0)
        total = of_queries + tl.where(t % TILE == SIZE - 1, of_writes[None, :], 0.0)
        d_eta = -tl.sum(tl.where((j // TILE == t // TILE) & (j <= t), total, 0.0), 1)
        tl.store(DRates + first + token * HEADS, d_eta, token < count)
