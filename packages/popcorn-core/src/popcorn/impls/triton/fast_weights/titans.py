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
    row_at,
    store_row,
)
from popcorn.impls.triton.fast_weights.spans import own_span, sizes_of, span_tokens
from popcorn.plugin import differentiable


@triton.jit
def _rates(Theta, Alpha, Eta, at, inside):
    """−2 θ, 1 − α and η, and 1 where P is added to W. Rows of padding change nothing."""
    theta, alpha = tl.load(Theta + at, inside, 0.0).to(tl.float32), tl.load(Alpha + at, inside, 0.0).to(tl.float32)
    return -2 * theta, 1 - alpha, tl.load(Eta + at, inside, 1.0).to(tl.float32), inside.to(tl.float32)


@triton.jit
def _entry(x, t):
    return tl.sum(tl.where(tl.arange(0, x.shape[0]) == t, x, 0.0), 0)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def _shares_kernel(
    Theta, Alpha, Eta, Offsets, Table, seq, sequences,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Every entry of a, b and e follows the recurrence up to its own row, and a block's shares only within it."""
    place, _, first, count = own_span(Offsets, seq, sequences, HEADS, SPAN // TILE * SIZE)
    token, j, zeros = span_tokens(SIZE, TILE, SPAN), tl.arange(0, SPAN), tl.zeros((SPAN,), tl.float32)
    steps, keeps, etas, adds = _rates(Theta, Alpha, Eta, first + token * HEADS, token < count)
    shares, written, a, b, e = zeros, zeros, zeros + 1, zeros, zeros + 1
    block_shares, block_written, block_a, block_b, block_e = shares, written, a, b, e
    for t in range(SPAN):
        keep, eta, add = _entry(keeps, t), _entry(etas, t), _entry(adds, t)
        written = tl.where(j == t, steps, eta * written)
        shares = keep * shares + add * written
        store_row(Table, place, t - SPAN, shares)
        e = tl.where(j >= t, eta * e, e)
        a, b = tl.where(j >= t, keep * a, a), tl.where(j >= t, keep * b + add * e, b)
        own = j // TILE == t // TILE
        block_shares, block_written = tl.where(own, shares, block_shares), tl.where(own, written, block_written)
        block_e = tl.where(own, eta * block_e, block_e)
        block_a, block_b = (
            tl.where(own, keep * block_a, block_a),
            tl.where(own, keep * block_b + add * block_e, block_b),
        )
    store_row(Table, place, OF_MEMORY, a)
    store_row(Table, place, OF_MOMENTUM, b)
    store_row(Table, place, WRITTEN, written)
    store_row(Table, place, KEPT, e)
    store_row(Table, place, BLOCK_OF_MEMORY, block_a)
    store_row(Table, place, BLOCK_OF_MOMENTUM, block_b)
    store_row(Table, place, BLOCK_WRITTEN, block_written)
    store_row(Table, place, BLOCK_KEPT, block_e)
    store_row(Table, place, BLOCK_LAST, block_shares)


@triton.jit
def _before(Table, place, row, start, SPAN: tl.constexpr):
    """One of a, b and e, as each token finds it."""
    j = tl.arange(0, SPAN)
    return tl.load(row_at(Table, place, row, SPAN) + j - 1, j > 0, start)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def _rates_kernel(
    Theta, Alpha, Eta, Offsets, Table, DTable, DTheta, DAlpha, DEta, seq, sequences,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Goes back through the rows, leaving the gradients of P's shares in DTable, and then finds those shares again."""
    place, _, first, count = own_span(Offsets, seq, sequences, HEADS, SPAN // TILE * SIZE)
    token, j, zeros = span_tokens(SIZE, TILE, SPAN), tl.arange(0, SPAN), tl.zeros((SPAN,), tl.float32)
    at, inside = first + token * HEADS, token < count
    steps, keeps, etas, adds = _rates(Theta, Alpha, Eta, at, inside)
    given_a, given_b = load_row(DTable, place, OF_MEMORY, SPAN), load_row(DTable, place, OF_MOMENTUM, SPAN)
    d_shares, d_written, d_steps, d_keeps = zeros, load_row(DTable, place, WRITTEN, SPAN), zeros, zeros
    da, db, de = zeros, zeros, zeros + tl.load(row_at(DTable, place, KEPT, SPAN) + SPAN - 1)
    for done in tl.range(SPAN, num_stages=4):
        t = SPAN - 1 - done
        keep, eta, add = _entry(keeps, t), _entry(etas, t), _entry(adds, t)
        d_shares += load_row(DTable, place, t - SPAN, SPAN)
        earlier = tl.load(row_at(Table, place, t - 1 - SPAN, SPAN) + j, t > 0, 0.0)
        d_written += add * d_shares
        d_keeps, d_steps = (
            tl.where(j == t, tl.sum(d_shares * earlier, 0), d_keeps),
            tl.where(j == t, d_written, d_steps),
        )
        store_row(DTable, place, t - SPAN, d_written)
        d_shares, d_written = keep * d_shares, eta * d_written
        da, db = tl.where(j <= t, da + _entry(given_a, t), da), tl.where(j <= t, db + _entry(given_b, t), db)
        de = tl.where(j <= t, de + add * db, de)
        da, db, de = tl.where(j < t, keep * da, da), tl.where(j < t, keep * db, db), tl.where(j < t, eta * de, de)
    d_keeps += da * _before(Table, place, OF_MEMORY, 1.0, SPAN) + db * _before(Table, place, OF_MOMENTUM, 0.0, SPAN)
    tl.store(DAlpha + at, -d_keeps, inside)
    tl.store(DTheta + at, -2 * d_steps, inside)

    tl.debug_barrier()  # an entry may be read by another thread than the one that wrote it
    written, d_etas = zeros, de * _before(Table, place, KEPT, 1.0, SPAN)
    for t in tl.range(SPAN, num_stages=4):
        d_etas += tl.where(j == t, tl.sum(load_row(DTable, place, t - SPAN, SPAN) * written, 0), 0.0)
        written = tl.where(j == t, steps, _entry(etas, t) * written)
    tl.store(DEta + at, d_etas, inside)


def _fwd(needs: Needs, *arguments: Any) -> tuple[Any, Tensors]:
    tensors: Tensors = tuple(map(dense_if_given, arguments[:-3]))
    (q, k, v, w, b, first, *rates, offsets), (eps, size, output_final_state) = tensors, arguments[-3:]
    sizes = sizes_of(q, offsets, size, momentum=True)
    table = q.new_empty((sizes.places, sizes.span + NAMED_ROWS.value, sizes.span), dtype=torch.float32)
    lengths, model = (sizes.seq, sizes.sequences), (sizes.heads, size, sizes.tile, sizes.span)
    _shares_kernel(sizes.places, 1, (*rates, offsets, table), lengths, (), model)
    result, saved = forward(sizes, (q, k, v, w, b, table, offsets, first), eps, q.dtype if output_final_state else None)
    return result, (*saved, *rates)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (eps, size, _), rates, offsets = constants[-3:], saved[-3:], saved[6]
    sizes, d_rates = sizes_of(saved[0], offsets, size, momentum=True), [*map(torch.empty_like, rates)]
    d_table = torch.empty_like(saved[5])
    found = backward(sizes, saved[:-3], grads, eps, d_table)
    lengths, model = (sizes.seq, sizes.sequences), (sizes.heads, size, sizes.tile, sizes.span)
    _rates_kernel(sizes.places, 1, (*rates, offsets, saved[5], d_table, *d_rates), lengths, (), model)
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
