# mypy: allow-untyped-defs, allow-incomplete-defs
"""`titans_linear`: the layer with momentum.

Within a span, P_t and W_t are sums of its first W, its first P and each k_j u_jᵀ. Their shares follow the
recurrences of P and W themselves. A rate may be 0, so neither they nor their gradients take a logarithm or divide.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, dense_if_given
from popcorn.impls.triton.fast_weights.passes import backward, forward
from popcorn.impls.triton.fast_weights.shares import (
    BLOCK_KEPT,
    BLOCK_LAST,
    BLOCK_OF_MEMORY,
    BLOCK_OF_MOMENTUM,
    BLOCK_WRITTEN,
    KEPT,
    NAMED_ROWS,
    OF_MEMORY,
    OF_MOMENTUM,
    WRITTEN,
    load_row,
    matrix_at,
    store_row,
)
from popcorn.impls.triton.fast_weights.spans import own_span, sizes_of, span_tokens
from popcorn.impls.triton.recurrences.tiles import product
from popcorn.plugin import differentiable


@triton.jit
def _products(factors, SPAN: tl.constexpr):
    """The product of the factors from j + 1 to t at (t, j), and from the start to t."""
    row, col = tl.arange(0, SPAN)[:, None], tl.arange(0, SPAN)[None, :]
    between = tl.cumprod(tl.where(row > col, factors[:, None], 1.0), 0)
    return tl.where(row >= col, between, 0.0), tl.cumprod(factors, 0)


@triton.jit
def _rates(Theta, Alpha, Eta, at, inside):
    """−2 θ, 1 − α and η."""
    theta, alpha = tl.load(Theta + at, inside, 0.0).to(tl.float32), tl.load(Alpha + at, inside, 0.0).to(tl.float32)
    return -2 * theta, 1 - alpha, tl.load(Eta + at, inside, 1.0).to(tl.float32)


@triton.jit
def _shares(step, keep, eta, inside, SPAN: tl.constexpr):
    """For W_t: M, a, b and the products of 1 − α. For P_t: the shares of the writes and of P, and the products of η."""
    keeps, of_memory = _products(keep, SPAN)
    carries, kept = _products(eta, SPAN)
    written, adds = carries * step[None, :], tl.where(inside[None, :], keeps, 0.0)
    return product(adds, written), of_memory, tl.sum(adds * kept[None, :], 1), keeps, written, kept, carries


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def _shares_kernel(
    Theta, Alpha, Eta, Offsets, Table, seq, sequences,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    place, _, first, count = own_span(Offsets, seq, sequences, HEADS, SPAN // TILE * SIZE)
    token, t, j = span_tokens(SIZE, TILE, SPAN), tl.arange(0, SPAN)[:, None], tl.arange(0, SPAN)[None, :]
    step, keep, eta = _rates(Theta, Alpha, Eta, first + token * HEADS, token < count)
    shares, of_memory, of_momentum, keeps, written, kept, carries = _shares(step, keep, eta, token < count, SPAN)
    tl.store(matrix_at(Table, place, SPAN), shares)
    store_row(Table, place, OF_MEMORY, of_memory)
    store_row(Table, place, OF_MOMENTUM, of_momentum)
    store_row(Table, place, WRITTEN, tl.sum(tl.where(t == SPAN - 1, written, 0.0), 0))
    store_row(Table, place, KEPT, kept)

    # A block's own shares, as if it began at j. The sweeps read those of W and P at its first row.
    ends_block = t == j // TILE * TILE + TILE - 1
    keeps_to_end = tl.sum(tl.where(ends_block, keeps, 0.0), 0)
    adds = tl.where((t // TILE == j // TILE) & (token < count)[:, None], keeps_to_end[:, None] * carries, 0.0)
    into_memory, into_momentum = tl.sum(adds, 0), tl.sum(tl.where(ends_block, carries, 0.0), 0)
    store_row(Table, place, BLOCK_LAST, into_memory * step)
    store_row(Table, place, BLOCK_WRITTEN, into_momentum * step)
    store_row(Table, place, BLOCK_OF_MEMORY, keeps_to_end * keep)
    store_row(Table, place, BLOCK_OF_MOMENTUM, into_memory * eta)
    store_row(Table, place, BLOCK_KEPT, into_momentum * eta)


@triton.jit
def _factor_gradients(pairs, d_start, SPAN: tl.constexpr):
    """A factor multiplies the row before its own. `pairs` has each row's gradient times each row's values."""
    token = tl.arange(0, SPAN)
    return tl.sum(tl.where(token[:, None] == token[None, :] + 1, pairs, 0.0), 1) + tl.where(token == 0, d_start, 0.0)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def _rates_kernel(
    Theta, Alpha, Eta, Offsets, DTable, DTheta, DAlpha, DEta, seq, sequences,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    place, _, first, count = own_span(Offsets, seq, sequences, HEADS, SPAN // TILE * SIZE)
    token, t, j = span_tokens(SIZE, TILE, SPAN), tl.arange(0, SPAN)[:, None], tl.arange(0, SPAN)[None, :]
    at, inside = first + token * HEADS, token < count
    step, keep, eta = _rates(Theta, Alpha, Eta, at, inside)
    shares, of_memory, of_momentum, keeps, written, kept, carries = _shares(step, keep, eta, inside, SPAN)
    d_shares = product(tl.trans(keeps), tl.load(matrix_at(DTable, place, SPAN)))
    d_memory = tl.sum(keeps * load_row(DTable, place, OF_MEMORY, SPAN)[:, None], 0)
    d_momentum = tl.sum(keeps * load_row(DTable, place, OF_MOMENTUM, SPAN)[:, None], 0)
    pairs = d_memory[:, None] * of_memory[None, :] + d_momentum[:, None] * of_momentum[None, :]
    tl.store(DAlpha + at, -_factor_gradients(product(d_shares, tl.trans(shares), pairs), d_memory, SPAN), inside)

    d_written = tl.where(t == SPAN - 1, load_row(DTable, place, WRITTEN, SPAN)[None, :], 0.0)
    d_written = product(tl.trans(carries), d_written + tl.where(inside[:, None], d_shares, 0.0))
    d_kept = tl.sum(carries * (load_row(DTable, place, KEPT, SPAN) + tl.where(inside, d_momentum, 0.0))[:, None], 0)
    pairs = product(d_written, tl.trans(written), d_kept[:, None] * kept[None, :])
    tl.store(DEta + at, _factor_gradients(pairs, d_kept, SPAN), inside)
    tl.store(DTheta + at, -2 * tl.sum(tl.where(t == j, d_written, 0.0), 1), inside)


def _fwd(needs: Needs, *arguments: Any) -> tuple[Any, Tensors]:
    *tensors, eps, size, output_final_state = arguments
    q, k, v, w, b, first, *rates, offsets = map(dense_if_given, tensors)
    sizes = sizes_of(q, offsets, size, momentum=True)
    table = q.new_empty((sizes.places, sizes.span + NAMED_ROWS.value, sizes.span), dtype=torch.float32)
    lengths, model = (sizes.seq, sizes.sequences), (sizes.heads, size, sizes.tile, sizes.span)
    _shares_kernel(sizes.places, sizes.span // 16, (*rates, offsets, table), lengths, (), model)
    result, saved = forward(sizes, (q, k, v, w, b, table, offsets, first), eps, q.dtype if output_final_state else None)
    return result, (*saved, *rates)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (eps, size, _), rates, offsets = constants[-3:], saved[-3:], saved[6]
    sizes, d_rates = sizes_of(saved[0], offsets, size, momentum=True), [*map(torch.empty_like, rates)]
    d_table = torch.empty_like(saved[5])
    found = backward(sizes, saved[:-3], grads, eps, d_table)
    lengths, model = (sizes.seq, sizes.sequences), (sizes.heads, size, sizes.tile, sizes.span)
    _rates_kernel(sizes.places, sizes.span // 16, (*rates, offsets, d_table, *d_rates), lengths, (), model)
    return *found, *d_rates


_apply = differentiable(_fwd, _bwd)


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
    result = _apply(q, k, v, w, b, initial_state, theta, alpha, eta, cu_seqlens, eps, chunk_size, output_final_state)
    return result if output_final_state else (result, None)
