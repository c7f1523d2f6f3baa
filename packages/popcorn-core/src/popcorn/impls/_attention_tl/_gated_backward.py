# mypy: allow-untyped-defs, allow-incomplete-defs
"""The two backward kernels of gated attention. `_gated_forward` explains the terms.

The query kernel runs first. It leaves the key kernel Terms, in which the log-sum-exp lacks the scalar gates since
the chunk's first token, and DSums, the row sums of the logits' gradient. Those sums are nearly zero, but with them
the rounding of Y cancels from the scalar gates' gradient, where it would otherwise add up along the sequence.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls._attention_tl._gated_forward import chunk_decay, cross, far_scores, lane_keys, near_logits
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


@triton.jit
def _reload(X, row, inside, DIM: tl.constexpr, WIDTH: tl.constexpr):
    tl.debug_barrier()  # or the compiler would keep the first load's registers throughout the loop
    return load_rows(X, row, inside, DIM, WIDTH)


@triton.jit
def _store_totals(Totals, terms, lane, first, seq, DIM: tl.constexpr, CHUNK: tl.constexpr):
    """The sum of `terms` over each chunk of a resident tile."""
    part, channel, chunks = tl.arange(0, terms.shape[0]) // CHUNK, tl.arange(0, terms.shape[1]), tl.cdiv(seq, CHUNK)
    for near in tl.static_range(terms.shape[0] // CHUNK):
        total = tl.sum(tl.where(part[:, None] == near, terms, 0.0), 0)
        inside = (channel < DIM) & (first + near < chunks)
        tl.store(Totals + (lane * chunks + first + near) * DIM + channel, total, inside)


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes", "window", "wanted"])
def gated_query_kernel(
    Q, K, V, Local, Decays, Sums, Tails, Lse, DY, Terms, DSums, Y, DLocal, Totals, DQ,
    seq, lanes, window, wanted, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """Unless `wanted`, this skips the far chunks, and DQ, DSums and Totals are of no use."""
    tiles = tl.cdiv(seq, ROWS)
    lane, turn = place(tl.program_id(0), lanes, tiles)
    start = (tiles - 1 - turn) * ROWS
    first, query = start // CHUNK, start + tl.arange(0, ROWS)
    row, inside = first_row(lane, seq, HEADS) + query.to(tl.int64) * HEADS, query < seq
    K, key_heads, V, value_heads = lane_keys(K, V, Decays, lane, seq, HEADS, GROUP, DIM)
    q, dy = load_rows(Q, row, inside, DIM, WIDTH), load_rows(DY, row, inside, DIM, WIDTH)
    lse = tl.load(Lse + lane * seq + query, inside, NO_ROW)
    delta = row_products(dy, load_rows(Y, row, inside, DIM, WIDTH))
    sums = None if Sums is None else tl.load(Sums + lane * seq + query, inside, 0.0)
    offset = lse
    if Sums is not None:
        offset -= (sums - tl.load(Sums + lane * seq + query // CHUNK * CHUNK, inside, 0.0)).to(tl.float32)
    store_terms(Terms, lane * seq + query, inside, offset, delta)
    dq, dsums = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS,), tl.float32)

    crossed = cross(q, query >= start + CHUNK, Decays, lane, first, seq, DIM, CHUNK)
    between = tl.full((1, WIDTH), 1.0, tl.float32)
    for step in range(wanted * (first - tl.maximum(start - window + 1, 0) // CHUNK)):
        chunk = first - 1 - step
        decay = None if Decays is None else chunk_decay(Decays, lane, chunk, seq, DIM, WIDTH, CHUNK)
        k = load_chunk(K, key_heads, chunk, None, DIM, WIDTH, CHUNK)
        v = load_chunk(V, value_heads, chunk, None, DIM, WIDTH, CHUNK)
        if Decays is not None:
            k *= between.to(k.dtype)
            between *= decay
        scores, factor, shift = far_scores(crossed, k, start, chunk, sums, Sums, Tails, lane, seq, window, scale)
        dlogits = query_step(scores * factor - (lse - shift)[:, None], dy, v, delta)
        dq = product(dlogits, k, dq)
        if Sums is not None:
            dsums += tl.sum(dlogits, 1)
    dq = cross(dq, query >= start + CHUNK, Decays, lane, first, seq, DIM, CHUNK)

    if Decays is not None:
        q = _reload(Q, row, inside, DIM, WIDTH)
    for near in tl.static_range(ROWS // CHUNK):
        key = start + near * CHUNK + tl.arange(0, CHUNK)
        k = load_chunk(K, key_heads, first + near, key < seq, DIM, WIDTH, CHUNK)
        v = load_chunk(V, value_heads, first + near, key < seq, DIM, WIDTH, CHUNK)
        scores = product(q, tl.trans(k))
        logits = near_logits(scores, query[:, None], key[None, :], Local, Sums, lane, seq, window, scale, CHUNK)
        dlogits = query_step(logits - lse[:, None], dy, v, delta)
        if Sums is not None:
            dsums += tl.sum(tl.where(query[:, None] == key[None, :], 0.0, dlogits), 1)
        if Local is not None:
            own = (query // CHUNK == first + near)[:, None]
            at = (lane * seq + query)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
            tl.store(DLocal + at, dlogits * scale, own & inside[:, None])
            dlogits = tl.where(own, 0.0, dlogits)
        if Local is None or near < ROWS // CHUNK - 1:
            dq = product(dlogits, k, dq)

    store_rows(DQ, row, inside, dq * scale, DIM)
    if Sums is not None:
        tl.store(DSums + lane * seq + query, dsums, inside)
    if Decays is not None:
        _store_totals(Totals, dq * scale * q, lane, first, seq, DIM, CHUNK)


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes", "window"])
def gated_key_kernel(
    Q, K, V, Local, Decays, Sums, Tails, Lse, DY, Terms, DSums, Totals, DK, DV,
    seq, lanes, window, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """DK and DV have a head for each query head. Far queries come STEP at a time, as a chunk may spill registers."""
    lane, turn = place(tl.program_id(0), lanes, tl.cdiv(seq, ROWS))
    start = turn * ROWS
    first, key = start // CHUNK, start + tl.arange(0, ROWS)
    inside, base = key < seq, first_row(lane, seq, HEADS)
    K, key_heads, V, value_heads = lane_keys(K, V, Decays, lane, seq, HEADS, GROUP, DIM)
    Q, DY = Q + base * DIM, DY + base * DIM
    k = load_rows(K, key.to(tl.int64) * key_heads, inside, DIM, WIDTH)
    v = load_rows(V, key.to(tl.int64) * value_heads, inside, DIM, WIDTH)
    sums = None if Sums is None else tl.load(Sums + lane * seq + key, inside, 0.0)
    dk, dv = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    dsums = tl.zeros((ROWS,), tl.float32)

    crossed = cross(k, key < start + CHUNK, Decays, lane, first + 1, seq, DIM, CHUNK)
    between = tl.full((1, WIDTH), 1.0, tl.float32)
    for step in range((start + ROWS) // STEP, tl.cdiv(start + tl.minimum(seq - start, ROWS - 1 + window), STEP)):
        chunk, query = step // (CHUNK // STEP), step * STEP + tl.arange(0, STEP)
        decay = None if Decays is None else chunk_decay(Decays, lane, chunk, seq, DIM, WIDTH, CHUNK)
        q = load_chunk(Q, HEADS, step, query < seq, DIM, WIDTH, STEP)
        dy = load_chunk(DY, HEADS, step, query < seq, DIM, WIDTH, STEP)
        offset, delta = load_terms(Terms + lane * seq * 2, query, query < seq)
        if Decays is not None:
            q *= between.to(q.dtype)
            between *= tl.where((step + 1) % (CHUNK // STEP) == 0, decay, 1.0)
        logits = product(crossed, tl.trans(q)) * (scale * LOG2_E) - offset[None, :]
        if Sums is not None:
            logits += (tl.load(Sums + lane * seq + chunk * CHUNK) - sums).to(tl.float32)[:, None]
        if (step + 1) * STEP - start > window:
            logits = tl.where((query - window)[None, :] < key[:, None], logits, HIDDEN)
        dlogits, dv = key_step(logits, dy, v, delta, dv)
        dk = product(dlogits, q, dk)
        if Sums is not None:
            dsums += tl.sum(dlogits, 1)
    dk = cross(dk, key < start + CHUNK, Decays, lane, first + 1, seq, DIM, CHUNK)

    if Decays is not None:
        k = _reload(K, key.to(tl.int64) * key_heads, inside, DIM, WIDTH)
    for near in tl.static_range(ROWS // CHUNK):
        query = start + near * CHUNK + tl.arange(0, CHUNK)
        q = load_chunk(Q, HEADS, first + near, query < seq, DIM, WIDTH, CHUNK)
        dy = load_chunk(DY, HEADS, first + near, query < seq, DIM, WIDTH, CHUNK)
        lse = tl.load(Lse + lane * seq + query, query < seq, NO_ROW)
        delta = load_terms(Terms + lane * seq * 2, query, query < seq)[1]
        scores = product(k, tl.trans(q))
        logits = near_logits(scores, query[None, :], key[:, None], Local, Sums, lane, seq, window, scale, CHUNK)
        dlogits, dv = key_step(logits - lse[None, :], dy, v, delta, dv)
        if Sums is not None:
            dsums += tl.sum(tl.where(query[None, :] == key[:, None], 0.0, dlogits), 1)
        if Local is None:
            dk = product(dlogits, q, dk)
        elif near > 0:
            dk = product(tl.where((key < start + CHUNK)[:, None], dlogits, 0.0), q, dk)

    row = base + key.to(tl.int64) * HEADS
    store_rows(DV, row, inside, dv, DIM)
    store_rows(DK, row, inside, dk * scale, DIM)
    if Sums is not None:
        DSums += lane * seq + key
        dsums = tl.load(DSums, inside, 0.0) - dsums
        tl.debug_barrier()  # several threads read each entry
        tl.store(DSums, dsums, inside)
    if Decays is not None:
        _store_totals(Totals, dk * scale * k, lane, first, seq, DIM, CHUNK)
