# mypy: allow-untyped-defs, allow-incomplete-defs
"""DeltaFormer's backward kernels. `delta_forward` explains the terms.

The whole gradient of m solves the transposed system, from the last chunk to the first, and gives those of v and β.
Those of q and k follow as in any attention. Finding that of k within the chain saves a product, but was slower.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.attention.chain import claim_turn, publish, wait_past
from popcorn.impls.triton.attention.delta_forward import load_rates, own_weights
from popcorn.impls.triton.attention.softmax import HIDDEN, NO_ROW, load_terms, query_step
from popcorn.impls.triton.attention.tiles import (
    first_row,
    load_chunk,
    load_rows,
    place,
    product,
    row_products,
    store_rows,
)
from popcorn.impls.triton.common.activation_functions import LOG2_E


@triton.jit
def _log_weights(k, q, lse, scale):
    return product(k, tl.trans(q)) * (scale * LOG2_E) - lse[None, :]


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes", "together"])
def solve_backward_kernel(
    Q, K, U, DOdds, DM, Terms, M, Beta, Lse, Odds, Inverses, Progress, DY, DV, DBeta, seq, lanes, together, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """DOdds gets the gradient of the natural log-odds of each token's own key."""
    chunks = tl.cdiv(seq, CHUNK)
    lane, turn = claim_turn(Progress, lanes, chunks, together)
    index, base = tl.arange(0, CHUNK), first_row(lane, seq, HEADS)
    token = (chunks - 1 - turn) * CHUNK + index
    row, inside = base + token.to(tl.int64) * HEADS, token < seq
    k, dy = load_rows(K, row, inside, DIM, WIDTH), load_rows(DY, row, inside, DIM, WIDTH)
    of_own, of_earlier = own_weights(tl.load(Odds + lane * seq + token, inside, 0.0))
    rate, inverse = load_rates(Beta, row, inside), load_rows(Inverses, lane * seq + token, inside, CHUNK, CHUNK)

    du, seen = of_own[:, None] * dy, 0
    while seen < turn:
        finished = wait_past(Progress, lane, seen)
        for step in range(seen, finished):
            query = (chunks - 1 - step) * CHUNK + index
            q = load_chunk(Q + base * DIM, HEADS, chunks - 1 - step, query < seq, DIM, WIDTH, CHUNK)
            dm = load_chunk(DM + base * DIM, HEADS, chunks - 1 - step, query < seq, DIM, WIDTH, CHUNK)
            lse = load_terms(Terms + lane * seq * 2, query, query < seq)[0]
            du = product(tl.exp2(_log_weights(k, q, lse, scale)), dm, du)
        seen = finished
    given = of_earlier[:, None] * dy - rate[:, None] * du
    wide_dm = product(tl.trans(inverse), given.to(k.dtype), given)
    own_dm = wide_dm.to(k.dtype)
    own_lse = tl.load(Lse + lane * seq + token, inside, NO_ROW)
    store_rows(DM, row, inside, own_dm, DIM)
    tl.store(Terms + (lane * seq + token) * 2, own_lse, inside)
    publish(Progress, lane, turn)

    log_weights = _log_weights(k, load_rows(Q, row, inside, DIM, WIDTH), own_lse, scale)
    weights = tl.where(index[:, None] < index[None, :], tl.exp2(log_weights), 0.0)
    du = product(weights, own_dm, du)
    if Beta is not None and k.dtype != tl.float32:
        # The first tokens' terms are large, and may cancel in the gradient of β, so add back what rounding took.
        du = product(weights - weights.to(k.dtype), own_dm, du)
        du = product(weights, (wide_dm - own_dm).to(k.dtype), du)
    store_rows(DV, row, inside, du, DIM)
    m = load_rows(M, row, inside, DIM, WIDTH)
    dodds = row_products(dy, load_rows(U, row, inside, DIM, WIDTH).to(tl.float32) - m) * of_own * of_earlier
    tl.store(DOdds + lane * seq + token, dodds, inside)
    tl.store(Terms + (lane * seq + token) * 2 + 1, row_products(own_dm, m) + dodds, inside)
    if Beta is not None:
        tl.store(DBeta + row, -row_products(du, m), inside)


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes"])
def delta_key_kernel(
    Q, K, U, DOdds, DM, Terms, DK, seq, lanes, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    lane, turn = place(tl.program_id(0), lanes, tl.cdiv(seq, ROWS))
    start, base = turn * ROWS, first_row(lane, seq, HEADS)
    key = start + tl.arange(0, ROWS)
    row, inside = base + key.to(tl.int64) * HEADS, key < seq
    k, u = load_rows(K, row, inside, DIM, WIDTH), load_rows(U, row, inside, DIM, WIDTH)
    dk = tl.load(DOdds + lane * seq + key, inside, 0.0)[:, None] * load_rows(Q, row, inside, DIM, WIDTH)
    for step in range(start // STEP, tl.cdiv(seq, STEP)):
        query = step * STEP + tl.arange(0, STEP)
        q = load_chunk(Q + base * DIM, HEADS, step, query < seq, DIM, WIDTH, STEP)
        dm = load_chunk(DM + base * DIM, HEADS, step, query < seq, DIM, WIDTH, STEP)
        lse, delta = load_terms(Terms + lane * seq * 2, query, query < seq)
        log_weights = _log_weights(k, q, lse, scale)
        if step * STEP < start + ROWS:
            log_weights = tl.where(key[:, None] < query[None, :], log_weights, HIDDEN)
        dk = product(tl.exp2(log_weights) * (product(u, tl.trans(dm)) - delta[None, :]), q, dk)
    store_rows(DK, row, inside, dk * scale, DIM)


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes"])
def delta_query_kernel(
    Q, K, U, DOdds, DM, Terms, DQ, seq, lanes, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(seq, ROWS)
    lane, turn = place(tl.program_id(0), lanes, tiles)
    start, base = (tiles - 1 - turn) * ROWS, first_row(lane, seq, HEADS)
    query = start + tl.arange(0, ROWS)
    row, inside = base + query.to(tl.int64) * HEADS, query < seq
    q, dm = load_rows(Q, row, inside, DIM, WIDTH), load_rows(DM, row, inside, DIM, WIDTH)
    lse, delta = load_terms(Terms, lane * seq + query, inside)
    dq = tl.load(DOdds + lane * seq + query, inside, 0.0)[:, None] * load_rows(K, row, inside, DIM, WIDTH)
    for step in range(tl.cdiv(tl.minimum(start + ROWS, seq), STEP)):
        key = step * STEP + tl.arange(0, STEP)
        k = load_chunk(K + base * DIM, HEADS, step, key < seq, DIM, WIDTH, STEP)
        u = load_chunk(U + base * DIM, HEADS, step, key < seq, DIM, WIDTH, STEP)
        scores = product(q, tl.trans(k))
        if (step + 1) * STEP > start:
            scores = tl.where(key[None, :] < query[:, None], scores, HIDDEN)
        dq = product(query_step(scores * (scale * LOG2_E) - lse[:, None], dm, u, delta), k, dq)
    store_rows(DQ, row, inside, dq * scale, DIM)
