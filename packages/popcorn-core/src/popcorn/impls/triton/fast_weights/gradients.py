# mypy: allow-untyped-defs, allow-incomplete-defs
"""The gradients of each block's tokens and shares, from its first layer and the gradient of its last."""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.fast_weights.blocks import (
    KEPT,
    OF_MEMORY,
    OF_MOMENTUM,
    WRITTEN,
    columns_at,
    load_channels,
    load_columns,
    overlaps,
    own_block,
    row_at,
    square_at,
    store_columns,
    table_at,
)
from popcorn.impls.triton.fast_weights.errors import back_through_gradient, inner_gradient, mean, unpadded
from popcorn.impls.triton.fast_weights.readout import load_kept, put_norm_gradients
from popcorn.impls.triton.fast_weights.sweeps import state_at
from popcorn.impls.triton.recurrences.tiles import product


@triton.jit
def _inner(a, b):
    return tl.sum(a.to(tl.float32) * b.to(tl.float32))


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def gradients_kernel(
    Q, K, V, W, B, Shares, Offsets, X, DY, DU, States, DStates, DBiases, DQ, DK, DV, DShares, Parts,
    seq, sequences, scale, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    operand: tl.constexpr = States.dtype.element_ty
    place, head, first, count = own_block(Offsets, seq, sequences, HEADS, SIZE)
    Table, DTable = table_at(Shares, place, MOMENTUM, TILE), table_at(DShares, place, MOMENTUM, TILE)
    used, is_last = count > 0, tl.arange(0, TILE) == TILE - 1
    w, b = load_channels(W, head, DIM, WIDTH), load_channels(B, head, DIM, WIDTH)
    q = load_columns(Q, first, count, HEADS, DIM, WIDTH, TILE).to(operand)
    k = load_columns(K, first, count, HEADS, DIM, WIDTH, TILE).to(operand)
    target = load_columns(V, first, count, HEADS, DIM, WIDTH, TILE).to(tl.float32) - k.to(tl.float32)
    x, du = load_kept(X, place, count, WIDTH, TILE), load_kept(DU, place, count, WIDTH, TILE)
    u, normed, e, inverse, level, slope = inner_gradient(x, target, w, b, eps, DIM, MOMENTUM)
    de, dx = back_through_gradient(du, normed, e, inverse, level, slope, w, DIM, MOMENTUM)
    if MOMENTUM:
        # dx sums to zero. This W has a large mean, which would magnify what rounding leaves of that sum.
        dx = unpadded(dx - mean(dx, DIM), DIM)
    put_norm_gradients(Parts, 1, head, de * (2 * w * normed + (b - target)), w * de, HEADS, DIM)
    store_columns(DV, first, count, HEADS, DIM, -w * de)

    dy, rounded_u = tl.load(columns_at(DY, place, WIDTH, TILE)), u.to(operand)
    d_scores = product(tl.trans(dy), rounded_u)
    d_overlaps = (d_scores * tl.load(square_at(Table, 0, TILE)) * scale).to(operand)
    memory = tl.load(state_at(States, place, 0, MOMENTUM, WIDTH), used, 0.0)
    d_memory = tl.load(state_at(DStates, place, 0, MOMENTUM, WIDTH), used, 0.0)
    dq = product(tl.trans(memory), dy)
    dk = product(tl.trans(d_memory), rounded_u) * tl.load(row_at(Table, -1, TILE))[None, :] + w * de
    dk = product(tl.trans(memory), dx.to(operand), dk)
    # The terms of this sum over u cancel, so u is not rounded.
    recalled = product(d_memory, k)
    if MOMENTUM:
        d_kept = tl.sum(dq * q, 0) + tl.where(is_last, _inner(memory, d_memory), 0.0)
        tl.store(row_at(DTable, OF_MEMORY, TILE), d_kept)
        momentum = tl.load(state_at(States, place, 1, MOMENTUM, WIDTH), used, 0.0)
        d_read = product(tl.trans(momentum), dy)
        d_kept = tl.sum(d_read * q, 0) + tl.where(is_last, _inner(momentum, d_memory), 0.0)
        tl.store(row_at(DTable, OF_MOMENTUM, TILE), d_kept)
        dq *= tl.load(row_at(Table, OF_MEMORY, TILE))[None, :]
        dq += d_read * tl.load(row_at(Table, OF_MOMENTUM, TILE))[None, :]
        d_momentum = tl.load(state_at(DStates, place, 1, MOMENTUM, WIDTH), used, 0.0)
        tl.store(row_at(DTable, KEPT, TILE), tl.where(is_last, _inner(momentum, d_momentum), 0.0))
        d_written = product(tl.trans(d_momentum), rounded_u)
        tl.store(row_at(DTable, WRITTEN, TILE), tl.sum(d_written * k, 0))
        dk += d_written * tl.load(row_at(Table, WRITTEN, TILE))[None, :]
    else:
        dq *= scale
        recalled += load_kept(DBiases, place, count, WIDTH, 1)
    store_columns(DQ, first, count, HEADS, DIM, product(k, tl.trans(d_overlaps), dq))
    store_columns(DK, first, count, HEADS, DIM, product(q, d_overlaps, dk))
    d_shares = d_scores * overlaps(q, k, scale, MOMENTUM)
    d_shares += tl.where(is_last[:, None], tl.sum(recalled * u, 0)[None, :], 0.0)
    tl.store(square_at(DTable, 0, TILE), d_shares)
