# mypy: allow-untyped-defs, allow-incomplete-defs
"""DeltaFormer's backward kernels. `_delta_forward` explains the terms.

The whole gradient of m solves the transposed system, from the last chunk to the first. That chain is also the pass
with resident keys, so it gives the gradients of k, v and β. That of q follows as in any attention.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls._attention_tl._chain import join, publish, reset, wait_past
from popcorn.impls._attention_tl._delta_forward import load_rates, own_weights
from popcorn.impls._attention_tl._softmax import HIDDEN, LOG2_E, NO_ROW, key_step, load_terms, query_step, store_terms
from popcorn.impls._attention_tl._tiles import (
    first_row,
    load_chunk,
    load_rows,
    place,
    product,
    row_products,
    store_rows,
)


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes"])
def odds_kernel(
    DY, U, M, Odds, DOdds, Progress, seq, lanes,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """The gradient of the natural log-odds of each token's own key."""
    lane, chunk = place(tl.program_id(0), lanes, tl.cdiv(seq, CHUNK))
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    row, inside = first_row(lane, seq, HEADS) + token.to(tl.int64) * HEADS, token < seq
    if chunk == 0:
        reset(Progress, lane, lanes)
    gap = load_rows(U, row, inside, DIM, WIDTH).to(tl.float32) - load_rows(M, row, inside, DIM, WIDTH)
    of_own, of_earlier = own_weights(tl.load(Odds + lane * seq + token, inside, 0.0))
    dodds = row_products(load_rows(DY, row, inside, DIM, WIDTH), gap) * of_own * of_earlier
    tl.store(DOdds + lane * seq + token, dodds, inside)


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes"])
def unsolve_kernel(
    Q, K, U, DOdds, DM, Terms, Lse, M, Beta, Odds, Inverses, Progress, DY, DK, DV, DBeta, seq, lanes, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    chunks = tl.cdiv(seq, CHUNK)
    lane, turn = join(Progress, lanes, chunks)
    index, base = tl.arange(0, CHUNK), first_row(lane, seq, HEADS)
    token = (chunks - 1 - turn) * CHUNK + index
    row, inside = base + token.to(tl.int64) * HEADS, token < seq
    Terms += lane * seq * 2
    k, u = load_rows(K, row, inside, DIM, WIDTH), load_rows(U, row, inside, DIM, WIDTH)
    of_own, of_earlier = own_weights(tl.load(Odds + lane * seq + token, inside, 0.0))
    dodds, rate = tl.load(DOdds + lane * seq + token, inside, 0.0), load_rates(Beta, row, inside)
    own_lse = tl.load(Lse + lane * seq + token, inside, NO_ROW)
    inverse = load_rows(Inverses, lane * seq + token, inside, CHUNK, CHUNK)
    du = of_own[:, None] * load_rows(DY, row, inside, DIM, WIDTH)
    dk = dodds[:, None] * load_rows(Q, row, inside, DIM, WIDTH)

    seen = 0
    while seen < turn:
        finished = wait_past(Progress, lane, seen)
        for step in range(seen, finished):
            query = (chunks - 1 - step) * CHUNK + index
            q = load_chunk(Q + base * DIM, HEADS, chunks - 1 - step, query < seq, DIM, WIDTH, CHUNK)
            dm = load_chunk(DM + base * DIM, HEADS, chunks - 1 - step, query < seq, DIM, WIDTH, CHUNK)
            lse, delta = load_terms(Terms, query, query < seq)
            dlogits, du = key_step(product(k, tl.trans(q)) * (scale * LOG2_E) - lse[None, :], dm, u, delta, du)
            dk = product(dlogits, q, dk)
        seen = finished
    given = of_earlier[:, None] * load_rows(DY, row, inside, DIM, WIDTH) - rate[:, None] * du
    own_dm = product(tl.trans(inverse), given.to(k.dtype), given).to(k.dtype)
    own_delta = row_products(own_dm, load_rows(M, row, inside, DIM, WIDTH)) + dodds
    store_rows(DM, row, inside, own_dm, DIM)
    store_terms(Terms, token, inside, own_lse, own_delta)
    publish(Progress, lane, turn)

    own_q = load_rows(Q, row, inside, DIM, WIDTH)
    logits = tl.where(index[:, None] < index[None, :], product(k, tl.trans(own_q)) * (scale * LOG2_E), HIDDEN)
    own_dlogits, du = key_step(logits - own_lse[None, :], own_dm, u, own_delta, du)
    store_rows(DK, row, inside, product(own_dlogits, own_q, dk) * scale, DIM)
    store_rows(DV, row, inside, du, DIM)
    if Beta is not None:
        tl.store(DBeta + row, -row_products(du, load_rows(M, row, inside, DIM, WIDTH)), inside)


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes"])
def delta_query_kernel(
    Q, K, U, DOdds, DM, Terms, DQ, seq, lanes, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(seq, ROWS)
    lane, turn = place(tl.program_id(0), lanes, tiles)
    start, base = (tiles - 1 - turn) * ROWS, first_row(lane, seq, HEADS)
    query = start + tl.arange(0, ROWS)
    row, inside = base + query.to(tl.int64) * HEADS, query < seq
    q, dm = load_rows(Q, row, inside, DIM, WIDTH), load_rows(DM, row, inside, DIM, WIDTH)
    lse, delta = load_terms(Terms, lane * seq + query, inside)
    dq = tl.load(DOdds + lane * seq + query, inside, 0.0)[:, None] * load_rows(K, row, inside, DIM, WIDTH)
    for step in range(tl.cdiv(tl.minimum(start + ROWS, seq), KEYS)):
        key = step * KEYS + tl.arange(0, KEYS)
        k = load_chunk(K + base * DIM, HEADS, step, key < seq, DIM, WIDTH, KEYS)
        u = load_chunk(U + base * DIM, HEADS, step, key < seq, DIM, WIDTH, KEYS)
        scores = product(q, tl.trans(k))
        if (step + 1) * KEYS > start:
            scores = tl.where(key[None, :] < query[:, None], scores, HIDDEN)
        dq = product(query_step(scores * (scale * LOG2_E) - lse[:, None], dm, u, delta), k, dq)
    store_rows(DQ, row, inside, dq * scale, DIM)
