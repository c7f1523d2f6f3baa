# mypy: allow-untyped-defs, allow-incomplete-defs
"""Causal attention with gates between each key and query: the scores, and the forward kernel.

A resident tile is one or two chunks. Its scores with those chunks are near; the others are far, and are visited from
the nearest on, so that the decay of the chunks in between is a running product.

With channel gates, Q and K are faded, K has a head for each query head, and Local and Decays come from `fade`.
With scalar gates, Sums and Tails come from `running_sums`. Either pair may be None.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls._attention_tl._softmax import HIDDEN, LOG2_E, NO_PEAK, absorb, normalizer
from popcorn.impls._attention_tl._tiles import first_row, load_chunk, load_rows, place, product, store_rows


@triton.jit
def near_logits(scores, query, key, Local, Sums, lane, seq, window, scale, CHUNK: tl.constexpr):
    """`query` and `key` are positions that broadcast to the tile, so it may lie either way round."""
    if Local is not None:
        own = query // CHUNK == key // CHUNK
        local = tl.load(Local + (lane * seq + query) * CHUNK + key % CHUNK, own & (query < seq), 0.0)
        scores = tl.where(own, local, scores)
    logits = scores * (scale * LOG2_E)
    if Sums is not None:
        Sums += lane * seq
        logits += (tl.load(Sums + query, query < seq, 0.0) - tl.load(Sums + key, key < seq, 0.0)).to(tl.float32)
    return tl.where((key <= query) & (query - key < window) & (query < seq), logits, HIDDEN)


@triton.jit
def chunk_decay(Decays, lane, chunk, seq, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """In halves, as Triton gives a load with an entry for each thread its own layout, and the tile would follow it."""
    channel, chunks = tl.arange(0, WIDTH // 2), tl.cdiv(seq, CHUNK)
    Decays += (lane * chunks + tl.minimum(chunk, chunks - 1)) * DIM + 2 * channel
    even, odd = tl.load(Decays, 2 * channel < DIM, 0.0), tl.load(Decays + 1, 2 * channel + 1 < DIM, 0.0)
    return tl.interleave(even, odd)[None, :]


@triton.jit
def cross(tile, crossing, Decays, lane, chunk, seq, DIM: tl.constexpr, CHUNK: tl.constexpr):
    """Fades the rows of a resident tile that have its other chunk between them and the far ones."""
    if Decays is not None and tile.shape[0] > CHUNK:
        decay = chunk_decay(Decays, lane, chunk, seq, DIM, tile.shape[1], CHUNK)
        tile = (tile * tl.where(crossing[:, None], decay, 1.0)).to(tile.dtype)
    return tile


@triton.jit
def far_scores(q, k, start, chunk, sums, Sums, Tails, lane, seq, window, scale):
    """The scores of the queries from `start` on with a far chunk, and the scale and shift that make them logits."""
    query, key = start + tl.arange(0, q.shape[0]), chunk * k.shape[0] + tl.arange(0, k.shape[0])
    scores, scale, shift = product(q, tl.trans(k)), scale * LOG2_E, tl.zeros((q.shape[0],), tl.float32)
    if Sums is not None:
        scores = scores * scale + tl.load(Tails + lane * seq + key)[None, :]
        scale, shift = 1.0, (sums - tl.load(Sums + lane * seq + (chunk + 1) * k.shape[0] - 1)).to(tl.float32)
    if start + q.shape[0] - chunk * k.shape[0] > window:
        scores = tl.where(key[None, :] > (query - window)[:, None], scores, HIDDEN)
    return scores, scale, shift


@triton.jit
def lane_keys(K, V, Decays, lane, seq, heads, group, DIM: tl.constexpr):
    """K and V at a lane's first token, each with its number of heads."""
    value_heads = heads // group
    first = first_row(lane // group, seq, value_heads) * DIM
    if Decays is None:
        K, key_heads = K + first, value_heads
    else:
        K, key_heads = K + first_row(lane, seq, heads) * DIM, heads
    return K, key_heads, V + first, value_heads


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes", "window"])
def gated_kernel(
    Q, K, V, Local, Decays, Sums, Tails, Sinks, Y, Lse, seq, lanes, window, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(seq, ROWS)
    lane, turn = place(tl.program_id(0), lanes, tiles)
    start = (tiles - 1 - turn) * ROWS
    query = start + tl.arange(0, ROWS)
    row = first_row(lane, seq, HEADS) + query.to(tl.int64) * HEADS
    K, key_heads, V, value_heads = lane_keys(K, V, Decays, lane, seq, HEADS, GROUP, DIM)
    q = load_rows(Q, row, query < seq, DIM, WIDTH)
    peak, total = tl.full((ROWS,), NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
    if Sinks is not None:
        sink = tl.load(Sinks + lane % HEADS).to(tl.float32) * LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    out = tl.zeros((ROWS, WIDTH), tl.float32)

    first = start // CHUNK
    for near in tl.static_range(ROWS // CHUNK):
        key = start + near * CHUNK + tl.arange(0, CHUNK)
        k = load_chunk(K, key_heads, first + near, key < seq, DIM, WIDTH, CHUNK)
        v = load_chunk(V, value_heads, first + near, key < seq, DIM, WIDTH, CHUNK)
        scores = product(q, tl.trans(k))
        logits = near_logits(scores, query[:, None], key[None, :], Local, Sums, lane, seq, window, scale, CHUNK)
        peak, total, out = absorb(logits, 1.0, 0.0, v, peak, total, out)

    q = cross(q, query >= start + CHUNK, Decays, lane, first, seq, DIM, CHUNK)
    sums = None if Sums is None else tl.load(Sums + lane * seq + tl.minimum(query, seq - 1))
    between = tl.full((1, WIDTH), 1.0, tl.float32)
    for step in range(first - tl.maximum(start - window + 1, 0) // CHUNK):
        chunk = first - 1 - step
        decay = None if Decays is None else chunk_decay(Decays, lane, chunk, seq, DIM, WIDTH, CHUNK)
        k = load_chunk(K, key_heads, chunk, None, DIM, WIDTH, CHUNK)
        v = load_chunk(V, value_heads, chunk, None, DIM, WIDTH, CHUNK)
        if Decays is not None:
            k *= between.to(k.dtype)
            between *= decay
        scores, factor, shift = far_scores(q, k, start, chunk, sums, Sums, Tails, lane, seq, window, scale)
        peak, total, out = absorb(scores, factor, shift, v, peak, total, out)

    share, lse = normalizer(peak, total)
    store_rows(Y, row, query < seq, out * share[:, None], DIM)
    tl.store(Lse + lane * seq + query, lse, query < seq)
