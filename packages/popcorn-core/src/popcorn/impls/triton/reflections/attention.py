# mypy: allow-untyped-defs, allow-incomplete-defs
"""Softmax attention over a chunk's own scores, and over the carried rows of one sibling at each level.

Backward has a pass with resident queries and one with resident keys. Both go down the levels, and take their sums back
through each sibling on the way.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.attention.softmax import NO_PEAK, attention_step, key_step, normalizer, query_step
from popcorn.impls.triton.attention.tiles import place, product, row_products
from popcorn.impls.triton.common.activation_functions import LOG2_E
from popcorn.impls.triton.reflections.chunks import put_query_gradient
from popcorn.impls.triton.reflections.layout import (
    carried_at,
    gates_at,
    load_chunk,
    load_whole_chunk,
    sibling,
    store_chunk,
    takes_part,
    tile_at,
)
from popcorn.impls.triton.reflections.tree import descend


@triton.jit
def _own_turn(seq, CHUNK: tl.constexpr):
    chunks = tl.cdiv(seq, CHUNK)
    lane, turn = place(tl.program_id(0), tl.num_programs(0) // chunks, chunks, 16)
    return lane, turn, chunks


@triton.jit
def _by_token(X, lane, chunk, chunks, CHUNK: tl.constexpr):
    return X + (lane * chunks + chunk) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def _gates(Gates, lane, level, chunk, chunks, levels, CHUNK: tl.constexpr):
    if Gates is None:
        sums = tl.zeros((CHUNK,), tl.float32)
    else:
        sums = tl.load(gates_at(Gates, lane, level, chunk, chunks, levels, CHUNK))
    return sums


@Launcher
@triton.jit(do_not_specialize=["seq", "levels"])
def forward_kernel(
    Queries, Keys, V, Scores, Gates, Out, Lse, seq, levels, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    lane, turn, chunks = _own_turn(seq, CHUNK)
    chunk, kv_lane, factor, zeros = chunks - 1 - turn, lane // GROUP, scale * LOG2_E, tl.zeros((CHUNK,), tl.float32)
    scores = tl.load(tile_at(Scores, lane * chunks + chunk, CHUNK, CHUNK))
    v, out = load_chunk(V, kv_lane, chunk, seq, HEADS, DIM, CHUNK, WIDTH), tl.zeros((CHUNK, WIDTH), tl.float32)
    peak, total, out = attention_step(scores, factor, zeros, v, zeros + NO_PEAK, zeros, out)
    for level in tl.range(levels, disable_licm=True):
        if takes_part(chunk, level, chunks, True):
            q = tl.load(tile_at(Queries, carried_at(lane, level, chunk, chunks, levels, True), CHUNK, WIDTH))
            shift, first = _gates(Gates, lane, level, chunk, chunks, levels, CHUNK) * factor, sibling(chunk, level)
            start = carried_at(kv_lane, level, first, chunks, levels, False)
            for step in range(1 << level):
                scores = product(q, tl.trans(tl.load(tile_at(Keys, start + step, CHUNK, WIDTH))))
                if Gates is not None:
                    scores += _gates(Gates, lane, level, first + step, chunks, levels, CHUNK)[None, :]
                v = load_whole_chunk(V, kv_lane, first + step, seq, HEADS, DIM, CHUNK, WIDTH)
                peak, total, out = attention_step(scores, factor, shift, v, peak, total, out)
    inverse, lse = normalizer(peak, total)
    store_chunk(Out, lane, chunk, seq, HEADS * GROUP, DIM, out * inverse[:, None])
    tl.store(_by_token(Lse, lane, chunk, chunks, CHUNK), lse)


@Launcher
@triton.jit(do_not_specialize=["seq", "levels"])
def query_kernel(
    Queries, Keys, V, Scores, Gates, Tree, Lse, DOut, Deltas, DSums, DQueries,
    Out, K, Normals, OfKeys, OfEarlier, DScores, DAlong, DStarts, DQ, seq, levels, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    lane, turn, chunks = _own_turn(seq, CHUNK)
    chunk, kv_lane, factor = chunks - 1 - turn, lane // GROUP, scale * LOG2_E
    d_out = load_chunk(DOut, lane, chunk, seq, HEADS * GROUP, DIM, CHUNK, WIDTH)
    delta = row_products(d_out, load_chunk(Out, lane, chunk, seq, HEADS * GROUP, DIM, CHUNK, WIDTH))
    tl.store(_by_token(Deltas, lane, chunk, chunks, CHUNK), delta)
    lse = tl.load(_by_token(Lse, lane, chunk, chunks, CHUNK))
    dq, d_sums = tl.zeros((CHUNK, WIDTH), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for done in tl.range(levels, disable_licm=True):
        level = levels - 1 - done
        if takes_part(chunk, level, chunks, True):
            dq = descend(dq, scale, Tree, DQueries, lane, kv_lane, level, chunk, chunks, levels, True)
            q = tl.load(tile_at(Queries, carried_at(lane, level, chunk, chunks, levels, True), CHUNK, WIDTH))
            shift = _gates(Gates, lane, level, chunk, chunks, levels, CHUNK) * factor - lse
            first = sibling(chunk, level)
            start = carried_at(kv_lane, level, first, chunks, levels, False)
            for step in range(1 << level):
                k = tl.load(tile_at(Keys, start + step, CHUNK, WIDTH))
                scores = product(q, tl.trans(k))
                if Gates is not None:
                    scores += _gates(Gates, lane, level, first + step, chunks, levels, CHUNK)[None, :]
                v = load_whole_chunk(V, kv_lane, first + step, seq, HEADS, DIM, CHUNK, WIDTH)
                d_scores = query_step(scores * factor + shift[:, None], d_out, v, delta)
                dq = product(d_scores, k, dq)
                if Gates is not None:
                    d_sums += tl.sum(d_scores, 1)
    own = tl.load(tile_at(Scores, lane * chunks + chunk, CHUNK, CHUNK)) * factor - lse[:, None]
    d_own = query_step(own, d_out, load_chunk(V, kv_lane, chunk, seq, HEADS, DIM, CHUNK, WIDTH), delta)
    if Gates is not None:
        token = chunk * CHUNK + tl.arange(0, CHUNK)
        pairs = tl.where(token[:, None] > token[None, :], d_own, 0.0)
        tl.store(DSums + lane * seq + token, (d_sums + tl.sum(pairs, 1) - tl.sum(pairs, 0)) * scale, token < seq)
    put_query_gradient(
        K, Normals, OfKeys, OfEarlier, DScores, DAlong, DStarts, DQ, d_own * scale, dq * scale, lane, chunk, seq,
        HEADS, GROUP, DIM, CHUNK, WIDTH,
    )  # fmt: skip


@Launcher
@triton.jit(do_not_specialize=["seq", "levels"])
def key_kernel(
    Queries, Keys, V, Scores, Gates, Tree, Lse, DOut, Deltas, DSums, DKeys, DEnds, DValues, seq, levels, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """One query head's share for a chunk of keys. A program for the whole group would leave most of the GPU idle."""
    lane, chunk, chunks = _own_turn(seq, CHUNK)
    kv_lane, factor = lane // GROUP, scale * LOG2_E
    v = load_chunk(V, kv_lane, chunk, seq, HEADS, DIM, CHUNK, WIDTH)
    own = tl.load(tile_at(Scores, lane * chunks + chunk, CHUNK, CHUNK)) * factor
    weights = tl.exp2(own - tl.load(_by_token(Lse, lane, chunk, chunks, CHUNK))[:, None]).to(v.dtype)
    dv = product(tl.trans(weights), load_chunk(DOut, lane, chunk, seq, HEADS * GROUP, DIM, CHUNK, WIDTH))
    dk, d_sums = tl.zeros((CHUNK, WIDTH), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for done in tl.range(levels, disable_licm=True):
        level = levels - 1 - done
        if takes_part(chunk, level, chunks, False):
            dk = descend(dk, scale, Tree, DKeys, lane, kv_lane, level, chunk, chunks, levels, False)
            k = tl.load(tile_at(Keys, carried_at(kv_lane, level, chunk, chunks, levels, False), CHUNK, WIDTH))
            shift, first = _gates(Gates, lane, level, chunk, chunks, levels, CHUNK), sibling(chunk, level)
            start = carried_at(lane, level, first, chunks, levels, True)
            for step in range(tl.minimum(chunks - first, 1 << level)):
                q = tl.load(tile_at(Queries, start + step, CHUNK, WIDTH))
                d_out = load_chunk(DOut, lane, first + step, seq, HEADS * GROUP, DIM, CHUNK, WIDTH)
                offset = -tl.load(_by_token(Lse, lane, first + step, chunks, CHUNK))
                delta = tl.load(_by_token(Deltas, lane, first + step, chunks, CHUNK))
                scores = product(k, tl.trans(q))
                if Gates is not None:
                    scores += shift[:, None]
                    offset += _gates(Gates, lane, level, first + step, chunks, levels, CHUNK) * factor
                d_scores, dv = key_step(scores * factor + offset[None, :], d_out, v, delta, dv)
                dk = product(d_scores, q, dk)
                if Gates is not None:
                    d_sums += tl.sum(d_scores, 1)
    store_chunk(DEnds, lane, chunk, seq, HEADS * GROUP, DIM, dk * scale)
    store_chunk(DValues, lane, chunk, seq, HEADS * GROUP, DIM, dv)
    if Gates is not None:
        token = chunk * CHUNK + tl.arange(0, CHUNK)
        d_sums = tl.load(DSums + lane * seq + token, token < seq, 0.0) - d_sums * scale
        tl.debug_barrier()  # an entry may be read by other threads than the one that writes it
        tl.store(DSums + lane * seq + token, d_sums, token < seq)
