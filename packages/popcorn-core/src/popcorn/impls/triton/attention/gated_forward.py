# mypy: allow-untyped-defs, allow-incomplete-defs
"""Causal attention with gates between each key and query: the scores, and the forward kernel.

A program has one resident chunk. It starts with that chunk's own scores, and then visits the other chunks from the
nearest on, so that the decay of those in between is a running product.

With channel gates, Q and K are decayed, K has a head for each query head, and Local and Decays come from `apply_decay`.
With scalar gates, Sums, Tails and Least come from `running_sums`. Without either kind, its tensors are None.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.attention.horizon import within_horizon
from popcorn.impls.triton.attention.softmax import HIDDEN, NO_PEAK, attention_step, normalizer
from popcorn.impls.triton.attention.tiles import first_row, load_chunk, load_rows, place, product, store_rows
from popcorn.impls.triton.common.activation_functions import LOG2_E


@triton.jit
def own_logits(resident, other, query, key, Local, Sums, lane, seq, window, scale):
    """The logits within a chunk. `query` and `key` broadcast to the tile, so it may be transposed."""
    CHUNK: tl.constexpr = resident.shape[0]
    if Local is None:
        scores = product(resident, tl.trans(other))
    else:
        scores = tl.load(Local + (lane * seq + query) * CHUNK + key % CHUNK, query < seq, 0.0)
    logits = scores * (scale * LOG2_E)
    if Sums is not None:
        Sums += lane * seq
        logits += (tl.load(Sums + query, query < seq, 0.0) - tl.load(Sums + key, key < seq, 0.0)).to(tl.float32)
    return tl.where((key <= query) & (query - key < window) & (query < seq), logits, HIDDEN)


@triton.jit
def chunk_decay(Decays, lane, chunk, seq, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """A chunk's decay, loaded in halves: Triton gives one whole load its own layout, and converts the tile to it."""
    channel = 2 * tl.arange(0, WIDTH // 2)
    Decays += (lane * tl.cdiv(seq, CHUNK) + chunk) * DIM + channel
    return tl.interleave(tl.load(Decays, channel < DIM, 0.0), tl.load(Decays + 1, channel + 1 < DIM, 0.0))[None, :]


@triton.jit
def earlier_chunks(Sums, Least, lane, start, seq, window, CHUNK: tl.constexpr):
    """The number of earlier chunks that the queries from `start` on must visit."""
    in_window = start // CHUNK - tl.maximum(start - window + 1, 0) // CHUNK
    return within_horizon(in_window, Sums, Least, lane, seq, start - 1, -CHUNK)


@triton.jit
def earlier_scores(q, k, start, chunk, sums, Sums, Tails, lane, seq, window, scale):
    """The scores of the queries from `start` on with an earlier chunk, and the scale and shift to get logits."""
    CHUNK: tl.constexpr = q.shape[0]
    query, key = start + tl.arange(0, CHUNK), chunk * CHUNK + tl.arange(0, CHUNK)
    scores, scale, shift = product(q, tl.trans(k)), scale * LOG2_E, tl.zeros((CHUNK,), tl.float32)
    if Sums is not None:
        scores = scores * scale + tl.load(Tails + lane * tl.cdiv(seq, CHUNK) * CHUNK + key)[None, :]
        scale, shift = 1.0, (sums - tl.load(Sums + lane * seq + (chunk + 1) * CHUNK - 1)).to(tl.float32)
    if start + CHUNK - chunk * CHUNK > window:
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
    Q, K, V, Local, Decays, Sums, Tails, Least, Sinks, Y, Lse, seq, lanes, window, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    chunks = tl.cdiv(seq, CHUNK)
    lane, turn = place(tl.program_id(0), lanes, chunks)
    own = chunks - 1 - turn
    query = own * CHUNK + tl.arange(0, CHUNK)
    row, inside = first_row(lane, seq, HEADS) + query.to(tl.int64) * HEADS, query < seq
    K, key_heads, V, value_heads = lane_keys(K, V, Decays, lane, seq, HEADS, GROUP, DIM)
    q, steps = load_rows(Q, row, inside, DIM, WIDTH), earlier_chunks(Sums, Least, lane, own * CHUNK, seq, window, CHUNK)
    peak, total = tl.full((CHUNK,), NO_PEAK, tl.float32), tl.zeros((CHUNK,), tl.float32)
    if Sinks is not None:
        sink = tl.load(Sinks + lane % HEADS).to(tl.float32) * LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)

    own_k = load_chunk(K, key_heads, own, inside, DIM, WIDTH, CHUNK)
    own_v = load_chunk(V, value_heads, own, inside, DIM, WIDTH, CHUNK)
    logits = own_logits(q, own_k, query[:, None], query[None, :], Local, Sums, lane, seq, window, scale)
    peak, total, out = attention_step(logits, 1.0, 0.0, own_v, peak, total, tl.zeros((CHUNK, WIDTH), tl.float32))

    sums = None if Sums is None else tl.load(Sums + lane * seq + tl.minimum(query, seq - 1))
    between = tl.full((1, WIDTH), 1.0, tl.float32)
    for step in range(steps):
        chunk = own - 1 - step
        k = load_chunk(K, key_heads, chunk, None, DIM, WIDTH, CHUNK)
        v = load_chunk(V, value_heads, chunk, None, DIM, WIDTH, CHUNK)
        if Decays is not None:
            k *= between.to(k.dtype)
            between *= chunk_decay(Decays, lane, chunk, seq, DIM, WIDTH, CHUNK)
        scores, factor, shift = earlier_scores(q, k, own * CHUNK, chunk, sums, Sums, Tails, lane, seq, window, scale)
        peak, total, out = attention_step(scores, factor, shift, v, peak, total, out)

    share, lse = normalizer(peak, total)
    store_rows(Y, row, inside, out * share[:, None], DIM)
    tl.store(Lse + lane * seq + query, lse, inside)
