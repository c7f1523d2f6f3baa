# mypy: allow-untyped-defs, allow-incomplete-defs
"""`titans_linear`: the layer with momentum.

Within a chunk, P_t and W_t are sums of its first W, its first P and each k_j u_jᵀ. Their shares follow the
recurrences of P and W themselves. A rate may be 0, so neither they nor their gradients take a logarithm or divide.
"""

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.fast_weights.blocks import (
    KEPT,
    OF_MEMORY,
    OF_MOMENTUM,
    WRITTEN,
    own_block,
    put_shares,
    row_at,
    square_at,
    table_at,
)
from popcorn.impls.triton.fast_weights.passes import layer
from popcorn.impls.triton.recurrences.tiles import product


@triton.jit
def _products(factors, TILE: tl.constexpr):
    """The product of the factors from j + 1 to t at (t, j), and from the start to t."""
    row, col = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    between = tl.cumprod(tl.where(row > col, factors[:, None], 1.0), 0)
    return tl.where(row >= col, between, 0.0), tl.cumprod(factors, 0)


@triton.jit
def _shares(Theta, Alpha, Eta, first, count, HEADS: tl.constexpr, TILE: tl.constexpr):
    """For W_t: M, a, b and the products of 1 − α. For P_t: the shares of the writes and of P, and the products of η."""
    token = tl.arange(0, TILE)
    at, inside = first + token * HEADS, token < count
    keeps, of_memory = _products(1 - tl.load(Alpha + at, inside, 0.0).to(tl.float32), TILE)
    carries, kept = _products(tl.load(Eta + at, inside, 1.0).to(tl.float32), TILE)
    written = carries * (-2 * tl.load(Theta + at, inside, 0.0).to(tl.float32))[None, :]
    adds = tl.where(inside[None, :], keeps, 0.0)
    return product(adds, written), of_memory, tl.sum(adds * kept[None, :], 1), keeps, written, kept, carries


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def _shares_kernel(
    Q, K, Theta, Alpha, Eta, Offsets, Shares, Scores, seq, sequences, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    place, _head, first, count = own_block(Offsets, seq, sequences, HEADS, SIZE)
    shares, of_memory, of_momentum, _keeps, written, kept, _ = _shares(Theta, Alpha, Eta, first, count, HEADS, TILE)
    put_shares(Q, K, Shares, Scores, place, first, count, shares, scale, HEADS, DIM, MOMENTUM, WIDTH, TILE)
    Table, is_last = table_at(Shares, place, MOMENTUM, TILE), tl.arange(0, TILE)[:, None] == TILE - 1
    tl.store(row_at(Table, OF_MEMORY, TILE), of_memory)
    tl.store(row_at(Table, OF_MOMENTUM, TILE), of_momentum)
    tl.store(row_at(Table, WRITTEN, TILE), tl.sum(tl.where(is_last, written, 0.0), 0))
    tl.store(row_at(Table, KEPT, TILE), kept)


@triton.jit
def _factor_gradients(pairs, d_start, TILE: tl.constexpr):
    """A factor multiplies the row before its own. `pairs` has each row's gradient times each row's values."""
    token = tl.arange(0, TILE)
    return tl.sum(tl.where(token[:, None] == token[None, :] + 1, pairs, 0.0), 1) + tl.where(token == 0, d_start, 0.0)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def _rates_kernel(
    Theta, Alpha, Eta, Offsets, DShares, DTheta, DAlpha, DEta, seq, sequences,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    place, _, first, count = own_block(Offsets, seq, sequences, HEADS, SIZE)
    shares, of_memory, of_momentum, keeps, written, kept, carries = _shares(
        Theta, Alpha, Eta, first, count, HEADS, TILE
    )
    token, Table = tl.arange(0, TILE), table_at(DShares, place, MOMENTUM, TILE)
    at, inside = first + token * HEADS, token < count
    d_shares = product(tl.trans(keeps), tl.load(square_at(Table, 0, TILE)))
    d_memory = tl.sum(keeps * tl.load(row_at(Table, OF_MEMORY, TILE))[:, None], 0)
    d_momentum = tl.sum(keeps * tl.load(row_at(Table, OF_MOMENTUM, TILE))[:, None], 0)
    pairs = d_memory[:, None] * of_memory[None, :] + d_momentum[:, None] * of_momentum[None, :]
    tl.store(DAlpha + at, -_factor_gradients(product(d_shares, tl.trans(shares), pairs), d_memory, TILE), inside)

    d_written = tl.where(token[:, None] == TILE - 1, tl.load(row_at(Table, WRITTEN, TILE))[None, :], 0.0)
    d_written = product(tl.trans(carries), d_written + tl.where(inside[:, None], d_shares, 0.0))
    d_kept = tl.sum(carries * (tl.load(row_at(Table, KEPT, TILE)) + tl.where(inside, d_momentum, 0.0))[:, None], 0)
    pairs = product(d_written, tl.trans(written), d_kept[:, None] * kept[None, :])
    tl.store(DEta + at, _factor_gradients(pairs, d_kept, TILE), inside)
    tl.store(DTheta + at, -2 * tl.sum(tl.where(token[:, None] == token[None, :], d_written, 0.0), 1), inside)


_layer = layer(_shares_kernel, _rates_kernel, momentum=True)


def titans_linear(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    b: Tensor,
    theta: Tensor,
    alpha: Tensor,
    eta: Tensor,
    eps: float = 1e-6,
    chunk_size: int = 16,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    last_dtype = q.dtype if output_final_state else None
    result = _layer(q, k, v, w, b, initial_state, theta, alpha, eta, cu_seqlens, eps, chunk_size, last_dtype)
    return result if output_final_state else (result, None)
