# mypy: allow-untyped-defs, allow-incomplete-defs
"""o = y + w ⊙ N(y) + b for all spans at once, and all of the backward pass that comes before the sweep."""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.fast_weights.errors import back_through_norm, cancelled_means, effective, standardise
from popcorn.impls.triton.fast_weights.shares import matrix, of_layer
from popcorn.impls.triton.fast_weights.spans import (
    load_channels,
    load_kept,
    load_rows,
    own_span,
    put_norm_gradients,
    rows_at,
    span_tokens,
    store_rows,
)
from popcorn.impls.triton.recurrences.tiles import product


@triton.jit
def overlaps(rows, k, scale, MOMENTUM: tl.constexpr):
    """Each row's product with each key, with the feature of 1 if there is a bias."""
    return product(rows, tl.trans(k)) * scale + (0.0 if MOMENTUM else 1.0)


@triton.jit
def _read(
    rows, k, u, memory, Others, Rates, place, first, count, token, scale,
    HEADS: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, TILE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """y from queries, or x from KEYS, and the weight of each u in it."""
    WIDTH: tl.constexpr = rows.shape[1]
    total = product(rows, tl.trans(memory))
    if MOMENTUM:
        of_memory, of_momentum = of_layer(Rates, place, TILE, rows.shape[0], KEYS)
        total = total * of_memory + product(rows, tl.trans(load_kept(Others, place, count, WIDTH, WIDTH))) * of_momentum
    else:
        total = total * scale + load_kept(Others, place, count, 1, WIDTH)
    scores = matrix(Rates, place, first, count, token, HEADS, SIZE, MOMENTUM, TILE, KEYS)
    scores = (scores * overlaps(rows, k, scale, MOMENTUM)).to(u.dtype)
    return product(scores, u, total), scores


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def output_kernel(
    Q, K, W, B, Rates, Offsets, U, Memories, Others, Out, seq, sequences, scale, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    place, head, first, count = own_span(Offsets, seq, sequences, HEADS, SPAN // TILE * SIZE)
    token, u = span_tokens(SIZE, TILE, SPAN), load_kept(U, place, count, SPAN, WIDTH)
    q = load_rows(Q, first, count, token, HEADS, DIM, WIDTH).to(u.dtype)
    k = load_rows(K, first, count, token, HEADS, DIM, WIDTH).to(u.dtype)
    memory = load_kept(Memories, place, count, WIDTH, WIDTH)
    y = _read(q, k, u, memory, Others, Rates, place, first, count, token, scale, HEADS, SIZE, MOMENTUM, TILE, False)[0]
    w, b = load_channels(W, head, DIM, WIDTH)[None, :], load_channels(B, head, DIM, WIDTH)[None, :]
    store_rows(Out, first, count, token, HEADS, DIM, y + w * standardise(y, eps, DIM, 1)[0] + b)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def errors_kernel(
    Q, K, V, W, B, Rates, Offsets, First, U, Memories, Others, DOut, Normed, Misses, Moments, DY, DU, Parts,
    seq, sequences, scale, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Finds the gradient of y, and again the terms of u, so that the sweep waits for fewer sums."""
    place, head, first, count = own_span(Offsets, seq, sequences, HEADS, SPAN // TILE * SIZE)
    token, u = span_tokens(SIZE, TILE, SPAN), load_kept(U, place, count, SPAN, WIDTH)
    q = load_rows(Q, first, count, token, HEADS, DIM, WIDTH).to(u.dtype)
    k = load_rows(K, first, count, token, HEADS, DIM, WIDTH).to(u.dtype)
    memory, d_out = (
        load_kept(Memories, place, count, WIDTH, WIDTH),
        load_rows(DOut, first, count, token, HEADS, DIM, WIDTH),
    )
    v = load_rows(V, first, count, token, HEADS, DIM, WIDTH)
    w, b = load_channels(W, head, DIM, WIDTH)[None, :], load_channels(B, head, DIM, WIDTH)[None, :]

    y, scores = _read(
        q, k, u, memory, Others, Rates, place, first, count, token, scale, HEADS, SIZE, MOMENTUM, TILE, False
    )
    normed, inverse = standardise(y, eps, DIM, 1)
    d_out = d_out.to(tl.float32)
    put_norm_gradients(Parts, place // HEADS, head, tl.sum(d_out * normed, 0), tl.sum(d_out, 0), HEADS, DIM)
    level, slope = cancelled_means(w * d_out, normed, DIM, 1)
    dy = back_through_norm(w * d_out, normed, inverse, level, slope, DIM, 1, False)
    dy = (dy + effective(d_out, First, DIM, 1, MOMENTUM)).to(u.dtype)
    tl.store(rows_at(DY, place * SPAN, SPAN, WIDTH), dy)
    tl.store(rows_at(DU, place * SPAN, SPAN, WIDTH), product(tl.trans(scores), dy))

    x = _read(k, k, u, memory, Others, Rates, place, first, count, token, 1.0, HEADS, SIZE, MOMENTUM, TILE, True)[0]
    normed, inverse = standardise(x, eps, DIM, 1)
    misses = w * normed + b + (k.to(tl.float32) - v.to(tl.float32))
    level, slope = cancelled_means(w * misses, normed, DIM, 1)
    tl.store(rows_at(Normed, place * SPAN, SPAN, WIDTH), normed)
    tl.store(rows_at(Misses, place * SPAN, SPAN, WIDTH), misses)
    tl.store(rows_at(Moments, 3 * place * SPAN, SPAN, 1), inverse)
    tl.store(rows_at(Moments, (3 * place + 1) * SPAN, SPAN, 1), level)
    tl.store(rows_at(Moments, (3 * place + 2) * SPAN, SPAN, 1), slope)
