# mypy: allow-untyped-defs, allow-incomplete-defs
"""The two backward kernels of gated attention. `gated_forward` explains the terms.

The query kernel runs first. It leaves the key kernel Terms, in which the log-sum-exp lacks the scalar gates since
the chunk's first token, and DSums, the row sums of the logits' gradient. Those sums are nearly zero, but with them
the rounding of Y cancels from the scalar gates' gradient, where it would otherwise add up along the sequence.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.attention.gated_forward import (
    chunk_decay,
    earlier_chunks,
    earlier_scores,
    lane_keys,
    own_logits,
)
from popcorn.impls.triton.attention.horizon import within_horizon
from popcorn.impls.triton.attention.softmax import HIDDEN, NO_ROW, key_step, load_terms, query_step, store_terms
from popcorn.impls.triton.attention.tiles import (
    add_rows,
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
def _store_total(Totals, decayed, dfaded, lane, chunk, seq, DIM: tl.constexpr):
    channel = tl.arange(0, decayed.shape[1])
    at = (lane * tl.cdiv(seq, decayed.shape[0]) + chunk) * DIM + channel
    tl.store(Totals + at, tl.sum(decayed * dfaded, 0), channel < DIM)


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes", "window", "wanted"])
def gated_query_kernel(
    Q, K, V, Local, Decays, Sums, Tails, Least, Lse, DY, Terms, DSums, Y, DLocal, Totals, DQ,
    seq, lanes, window, wanted, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """DQ, DSums and Totals are valid only if `wanted`. Otherwise the earlier chunks are skipped."""
    chunks = tl.cdiv(seq, CHUNK)
    lane, turn = place(tl.program_id(0), lanes, chunks)
    own = chunks - 1 - turn
    query = own * CHUNK + tl.arange(0, CHUNK)
    row, inside = first_row(lane, seq, HEADS) + query.to(tl.int64) * HEADS, query < seq
    K, key_heads, V, value_heads = lane_keys(K, V, Decays, lane, seq, HEADS, GROUP, DIM)
    q, dy = load_rows(Q, row, inside, DIM, WIDTH), load_rows(DY, row, inside, DIM, WIDTH)
    own_k = load_chunk(K, key_heads, own, inside, DIM, WIDTH, CHUNK)
    own_v = load_chunk(V, value_heads, own, inside, DIM, WIDTH, CHUNK)
    lse = tl.load(Lse + lane * seq + query, inside, NO_ROW)
    delta = row_products(dy, load_rows(Y, row, inside, DIM, WIDTH))
    steps = wanted * earlier_chunks(Sums, Least, lane, own * CHUNK, seq, window, CHUNK)
    sums, offset = None if Sums is None else tl.load(Sums + lane * seq + query, inside, 0.0), lse
    if Sums is not None:
        offset -= (sums - tl.load(Sums + lane * seq + own * CHUNK)).to(tl.float32)

    logits = own_logits(q, own_k, query[:, None], query[None, :], Local, Sums, lane, seq, window, scale)
    own_dlogits = query_step(logits - lse[:, None], dy, own_v, delta)
    own_dsums = tl.sum(tl.where(query[:, None] == query[None, :], 0.0, own_dlogits), 1)
    store_terms(Terms, lane * seq + query, inside, offset, delta)
    if Local is None:
        store_rows(DQ, row, inside, product(own_dlogits, own_k) * scale, DIM)
    else:
        store_rows(DLocal, lane * seq + query, inside, own_dlogits * scale, CHUNK)

    # Starting from the chunk's own share would keep its tiles in shared memory, and halve the resident programs.
    dq, dsums = tl.zeros((CHUNK, WIDTH), tl.float32), tl.zeros((CHUNK,), tl.float32)
    between = tl.full((1, WIDTH), 1.0, tl.float32)
    for step in range(steps):
        chunk = own - 1 - step
        k = load_chunk(K, key_heads, chunk, None, DIM, WIDTH, CHUNK)
        v = load_chunk(V, value_heads, chunk, None, DIM, WIDTH, CHUNK)
        if Decays is not None:
            k *= between.to(k.dtype)
            between *= chunk_decay(Decays, lane, chunk, seq, DIM, WIDTH, CHUNK)
        scores, factor, shift = earlier_scores(q, k, own * CHUNK, chunk, sums, Sums, Tails, lane, seq, window, scale)
        dlogits = query_step(scores * factor - (lse - shift)[:, None], dy, v, delta)
        dsums += tl.sum(dlogits, 1)
        dq = product(dlogits, k, dq)

    if Local is None:
        tl.debug_barrier()
        add_rows(DQ, row, inside, dq * scale, True, DIM)
    else:
        store_rows(DQ, row, inside, dq * scale, DIM)
    if Sums is not None:
        tl.store(DSums + lane * seq + query, own_dsums + dsums, inside)
    if Decays is not None:  # q is loaded again so that it holds no registers during the loop
        _store_total(Totals, load_rows(Q, row, inside, DIM, WIDTH), dq * scale, lane, own, seq, DIM)


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes", "window"])
def gated_key_kernel(
    Q, K, V, Local, Decays, Sums, Tails, Least, Lse, DY, Terms, DSums, Totals, DK, DV, seq, lanes, window, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    STEP: tl.constexpr,
):  # fmt: skip
    """DK and DV have a head for each query head. Later queries come STEP at a time, as a chunk may spill registers."""
    lane, own = place(tl.program_id(0), lanes, tl.cdiv(seq, CHUNK))
    key, after = own * CHUNK + tl.arange(0, CHUNK), (own + 1) * CHUNK
    inside, base = key < seq, first_row(lane, seq, HEADS)
    K, key_heads, V, value_heads = lane_keys(K, V, Decays, lane, seq, HEADS, GROUP, DIM)
    Q, DY, Terms = Q + base * DIM, DY + base * DIM, Terms + lane * seq * 2
    k = load_chunk(K, key_heads, own, inside, DIM, WIDTH, CHUNK)
    v = load_chunk(V, value_heads, own, inside, DIM, WIDTH, CHUNK)
    own_q = load_chunk(Q, HEADS, own, inside, DIM, WIDTH, CHUNK)
    own_dy = load_chunk(DY, HEADS, own, inside, DIM, WIDTH, CHUNK)
    lse, own_delta = tl.load(Lse + lane * seq + key, inside, NO_ROW), load_terms(Terms, key, inside)[1]
    steps = tl.cdiv(tl.maximum(tl.minimum(seq - after, window - 1), 0), STEP)
    steps = within_horizon(steps, Sums, Least, lane, seq, after, STEP)

    dk, dv = tl.zeros((CHUNK, WIDTH), tl.float32), tl.zeros((CHUNK, WIDTH), tl.float32)
    own_weights = own_logits(k, own_q, key[None, :], key[:, None], Local, Sums, lane, seq, window, scale) - lse[None, :]
    own_dlogits, dv = key_step(own_weights, own_dy, v, own_delta, dv)
    dsums = tl.sum(tl.where(key[None, :] == key[:, None], 0.0, own_dlogits), 1)
    if Local is None:
        dk = product(own_dlogits, own_q, dk)

    sums = None if Sums is None else tl.load(Sums + lane * seq + key, inside, 0.0)
    between = tl.full((1, WIDTH), 1.0, tl.float32)
    for step in range(after // STEP, after // STEP + steps):
        chunk, query = step // (CHUNK // STEP), step * STEP + tl.arange(0, STEP)
        q = load_chunk(Q, HEADS, step, query < seq, DIM, WIDTH, STEP)
        dy = load_chunk(DY, HEADS, step, query < seq, DIM, WIDTH, STEP)
        offset, delta = load_terms(Terms, query, query < seq)
        if Decays is not None:
            q *= between.to(q.dtype)
            decay = chunk_decay(Decays, lane, chunk, seq, DIM, WIDTH, CHUNK)
            between *= tl.where((step + 1) % (CHUNK // STEP) == 0, decay, 1.0)
        log_weights = product(k, tl.trans(q)) * (scale * LOG2_E) - offset[None, :]
        if Sums is not None:
            log_weights += (tl.load(Sums + lane * seq + chunk * CHUNK) - sums).to(tl.float32)[:, None]
        if (step + 1) * STEP - own * CHUNK > window:
            log_weights = tl.where((query - window)[None, :] < key[:, None], log_weights, HIDDEN)
        dlogits, dv = key_step(log_weights, dy, v, delta, dv)
        dsums += tl.sum(dlogits, 1)
        dk = product(dlogits, q, dk)

    row = base + key.to(tl.int64) * HEADS
    store_rows(DV, row, inside, dv, DIM)
    store_rows(DK, row, inside, dk * scale, DIM)
    if Sums is not None:
        DSums += lane * seq + key
        dsums = tl.load(DSums, inside, 0.0) - dsums
        tl.debug_barrier()  # several threads read each entry
        tl.store(DSums, dsums, inside)
    if Decays is not None:
        _store_total(Totals, load_chunk(K, key_heads, own, inside, DIM, WIDTH, CHUNK), dk * scale, lane, own, seq, DIM)
