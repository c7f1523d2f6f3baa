# mypy: allow-untyped-defs, allow-incomplete-defs
"""The gradients of each span's queries, keys and shares, from its first layer and the gradient of its last."""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.fast_weights.readout import overlaps
from popcorn.impls.triton.fast_weights.shares import (
    KEPT,
    OF_MEMORY,
    OF_MOMENTUM,
    WRITTEN,
    at_block_ends,
    block_writes,
    load_row,
    matrix,
    of_layer,
    put_matrix_gradient,
    store_row,
)
from popcorn.impls.triton.fast_weights.spans import load_kept, load_rows, own_span, span_tokens, store_rows
from popcorn.impls.triton.recurrences.tiles import product


@triton.jit
def _at_last(state, d_state, SPAN: tl.constexpr):
    """The gradient of a share of the whole state, in the span's last row."""
    return tl.where(tl.arange(0, SPAN) == SPAN - 1, tl.sum(state.to(tl.float32) * d_state.to(tl.float32)), 0.0)


@triton.jit
def _through_state(state, d_memory, q, k, dy, dx, DRates, place, row, TILE: tl.constexpr):
    """What the gradients of q and k get through W or P, short of its shares, whose own gradients this stores."""
    dq, dk = product(dy, state), product(dx, state)
    d_shares = tl.sum(dq * q, 1) + tl.sum(at_block_ends(tl.sum(dk * k, 1)[:, None], TILE), 1)
    store_row(DRates, place, row, d_shares + _at_last(state, d_memory, q.shape[0]))
    return dq, dk


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def gradients_kernel(
    Q, K, Rates, Offsets, U, Memories, Others, DY, DMemories, DOthers, DX, DV, DQ, DK, DRates, seq, sequences, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    place, _, first, count = own_span(Offsets, seq, sequences, HEADS, SPAN // TILE * SIZE)
    token, u = span_tokens(SIZE, TILE, SPAN), load_kept(U, place, count, SPAN, WIDTH)
    q = load_rows(Q, first, count, token, HEADS, DIM, WIDTH).to(u.dtype)
    k = load_rows(K, first, count, token, HEADS, DIM, WIDTH).to(u.dtype)
    dy, dx = load_kept(DY, place, count, SPAN, WIDTH), load_kept(DX, place, count, SPAN, WIDTH)
    memory, d_memory = load_kept(Memories, place, count, WIDTH, WIDTH), load_kept(DMemories, place, count, WIDTH, WIDTH)

    d_last = tl.sum(product(u, d_memory) * k, 1)
    if not MOMENTUM:
        d_last += tl.sum(u * load_kept(DOthers, place, count, 1, WIDTH), 1)
    of_y, of_x = product(dy, tl.trans(u)), product(dx, tl.trans(u))
    d_qk = matrix(Rates, place, first, count, token, HEADS, SIZE, MOMENTUM, TILE, False)
    d_qk = (d_qk * of_y * scale).to(u.dtype)
    d_kk = (matrix(Rates, place, first, count, token, HEADS, SIZE, MOMENTUM, TILE, True) * of_x).to(u.dtype)
    of_y, of_x = of_y * overlaps(q, k, scale, MOMENTUM), of_x * overlaps(k, k, 1.0, MOMENTUM)
    put_matrix_gradient(DRates, place, first, count, token, of_y, of_x, d_last, HEADS, SIZE, MOMENTUM, TILE)

    if MOMENTUM:
        momentum, d_momentum = (
            load_kept(Others, place, count, WIDTH, WIDTH),
            load_kept(DOthers, place, count, WIDTH, WIDTH),
        )
        a_t, b_t = of_layer(Rates, place, TILE, SPAN, False)
        a_s, b_s = of_layer(Rates, place, TILE, SPAN, True)
        dq, dk = _through_state(memory, d_memory, q, k, dy, dx, DRates, place, OF_MEMORY, TILE)
        more_dq, more_dk = _through_state(momentum, d_memory, q, k, dy, dx, DRates, place, OF_MOMENTUM, TILE)
        dq, dk, d_written = dq * a_t + more_dq * b_t, dk * a_s + more_dk * b_s, product(u, d_momentum)
        store_row(DRates, place, WRITTEN, tl.sum(d_written * k, 1))
        store_row(DRates, place, KEPT, _at_last(momentum, d_momentum, SPAN))
        dk += d_written * load_row(Rates, place, WRITTEN, SPAN)[:, None]
        last = load_row(Rates, place, -1, SPAN)
    else:
        dq = product(dy, memory) * scale
        last = block_writes(Rates, place, first, count, tl.arange(0, SPAN), HEADS, SIZE, MOMENTUM, TILE, SPAN)
    store_rows(DQ, first, count, token, HEADS, DIM, product(d_qk, k, dq))
    total = product(u, d_memory) * last[:, None] - load_rows(DV, first, count, token, HEADS, DIM, WIDTH).to(tl.float32)
    total = total + dk if MOMENTUM else product(dx, memory, total)
    total = product(tl.trans(d_qk), q, total)
    store_rows(DK, first, count, token, HEADS, DIM, product(tl.trans(d_kk), k, product(d_kk, k, total)))
