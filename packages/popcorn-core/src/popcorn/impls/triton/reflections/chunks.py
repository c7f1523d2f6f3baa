# mypy: allow-untyped-defs, allow-incomplete-defs
"""What the reflections do within a chunk, and the gradients of that.

Token t takes a_t · w_t off a vector x, where a_t = β_t ⟨w_t, x − Σ_(r < t) a_r w_r⟩. With L = tril(W Wᵀ, −1)
and N = (I + β L)⁻¹, the amounts are F = N β tril(W Kᵀ, −1) for the chunk's own keys, and U x with U = N β W for
any earlier x. With A = tril(Q Wᵀ),

    scores = Q Kᵀ − A F        Q̃ = Q − A U        K̃ = K − Fᵀ W        Δ = −Uᵀ W
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.attention.softmax import HIDDEN, LN_2
from popcorn.impls.triton.attention.tiles import first_row
from popcorn.impls.triton.recurrences.scores import _solve
from popcorn.impls.triton.recurrences.tiles import product
from popcorn.impls.triton.reflections.layout import gates_at, load_chunk, node_at, store_chunk, tile_at
from popcorn.impls.triton.reflections.tree import climb


@triton.jit
def _rates_at(Beta, lane, chunk, seq, HEADS: tl.constexpr, CHUNK: tl.constexpr):
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    return Beta + first_row(lane, seq, HEADS) + token.to(tl.int64) * HEADS, token < seq


@Launcher
@triton.jit(do_not_specialize=["seq", "levels"])
def amounts_kernel(
    K, W, Beta, Normals, Inverses, OfKeys, OfEarlier, Tree, seq, levels,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """W in the dtype of the keys, N, F, U and Δ. HEADS counts the heads of the keys."""
    dtype: tl.constexpr = K.dtype.element_ty
    index, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(seq, CHUNK)
    lane, chunk = index // chunks, tl.program_id(0) % chunks
    row, col = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    k = load_chunk(K, lane, chunk, seq, HEADS, DIM, CHUNK, WIDTH)
    w = load_chunk(W, lane, chunk, seq, HEADS, DIM, CHUNK, WIDTH).to(dtype)
    tl.store(tile_at(Normals, index, CHUNK, WIDTH), w)
    Rates, inside = _rates_at(Beta, lane, chunk, seq, HEADS, CHUNK)
    beta = tl.load(Rates, inside, 0.0).to(tl.float32)
    solved = _solve(tl.where(row > col, product(w, tl.trans(w)), 0.0), beta, dtype, CHUNK)
    inverse = tl.where(row == col, 1.0, beta[:, None] * solved)
    tl.store(tile_at(Inverses, index, CHUNK, CHUNK), inverse)
    weighted = (inverse * beta[None, :]).to(dtype)
    of_keys = product(weighted, tl.where(row > col, product(w, tl.trans(k)), 0.0).to(dtype))
    tl.store(tile_at(OfKeys, index, CHUNK, CHUNK), of_keys)
    of_earlier = product(weighted, w).to(dtype)
    tl.store(tile_at(OfEarlier, index, CHUNK, WIDTH), of_earlier)
    tl.store(tile_at(Tree, node_at(lane, 0, chunk, levels), WIDTH, WIDTH), -product(tl.trans(of_earlier), w))


@triton.jit
def _put_gates(Sums, Gates, lane, chunk, seq, levels, CHUNK: tl.constexpr):
    """Fills Gates for a chunk, and returns the sums between its own tokens. Sums are in float64 and base 2."""
    Sums += lane * seq
    sums = tl.load(Sums + tl.minimum(chunk * CHUNK + tl.arange(0, CHUNK), seq - 1))
    for level in tl.range(levels, num_stages=1):
        middle = (((chunk >> level) | 1) << level).to(tl.int64) * CHUNK
        since = (sums - tl.load(Sums + tl.minimum(middle, seq) - 1)).to(tl.float32) * LN_2
        since = tl.where((chunk >> level) % 2 == 1, since, -since)
        tl.store(gates_at(Gates, lane, level, chunk, tl.cdiv(seq, CHUNK), levels, CHUNK), since)
    coarse = sums.to(tl.float32)
    fine = (sums - coarse).to(tl.float32)
    return ((coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])) * LN_2


@Launcher
@triton.jit(do_not_specialize=["seq", "levels"])
def carry_kernel(
    Q, K, Normals, Sums, OfKeys, OfEarlier, Tree, Scores, Gates, Queries, Keys, seq, levels,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A chunk has a program for each head of the group, which also finds the scores, and one for the keys."""
    dtype: tl.constexpr = K.dtype.element_ty
    own, member, chunks = tl.program_id(0) // (GROUP + 1), tl.program_id(0) % (GROUP + 1), tl.cdiv(seq, CHUNK)
    index, kv_lane, chunk = own.to(tl.int64), (own // chunks).to(tl.int64), own % chunks
    k = load_chunk(K, kv_lane, chunk, seq, HEADS, DIM, CHUNK, WIDTH)
    w = tl.load(tile_at(Normals, index, CHUNK, WIDTH))
    of_keys = tl.load(tile_at(OfKeys, index, CHUNK, CHUNK))
    if member == GROUP:
        climb(
            k.to(tl.float32) - product(tl.trans(of_keys), w), Tree, Keys, kv_lane, kv_lane, chunk, chunks, levels, False
        )
    else:
        lane, seen = kv_lane * GROUP + member, tl.arange(0, CHUNK)[:, None] >= tl.arange(0, CHUNK)[None, :]
        q = load_chunk(Q, lane, chunk, seq, HEADS * GROUP, DIM, CHUNK, WIDTH)
        of_earlier = tl.load(tile_at(OfEarlier, index, CHUNK, WIDTH))
        against = tl.where(seen, -product(q, tl.trans(w)), 0.0).to(dtype)
        scores = product(against, of_keys, product(q, tl.trans(k)))
        if Sums is not None:
            scores += _put_gates(Sums, Gates, lane, chunk, seq, levels, CHUNK)
        tl.store(tile_at(Scores, lane * chunks + chunk, CHUNK, CHUNK), tl.where(seen, scores, HIDDEN))
        climb(product(against, of_earlier, q.to(tl.float32)), Tree, Queries, lane, kv_lane, chunk, chunks, levels, True)


@triton.jit
def put_query_gradient(
    K, Normals, OfKeys, OfEarlier, DScores, DAlong, DStarts, DQ, d_scores, d_start, lane, chunk, seq,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """From the gradients of a chunk's scores and of its Q̃, which are kept along with that of A."""
    dtype: tl.constexpr = K.dtype.element_ty
    index, kv_index = lane * tl.cdiv(seq, CHUNK) + chunk, lane // GROUP * tl.cdiv(seq, CHUNK) + chunk
    d_scores, rounded = d_scores.to(dtype), d_start.to(dtype)
    tl.store(tile_at(DScores, index, CHUNK, CHUNK), d_scores)
    tl.store(tile_at(DStarts, index, CHUNK, WIDTH), rounded)
    d_along = product(d_scores, tl.trans(tl.load(tile_at(OfKeys, kv_index, CHUNK, CHUNK))))
    d_along = product(rounded, tl.trans(tl.load(tile_at(OfEarlier, kv_index, CHUNK, WIDTH))), d_along)
    d_along = tl.where(tl.arange(0, CHUNK)[:, None] >= tl.arange(0, CHUNK)[None, :], -d_along, 0.0).to(dtype)
    tl.store(tile_at(DAlong, index, CHUNK, CHUNK), d_along)
    dq = product(d_scores, load_chunk(K, lane // GROUP, chunk, seq, HEADS, DIM, CHUNK, WIDTH), d_start)
    dq = product(d_along, tl.load(tile_at(Normals, kv_index, CHUNK, WIDTH)), dq)
    store_chunk(DQ, lane, chunk, seq, HEADS * GROUP, DIM, dq)


@triton.jit
def _group_sum(X, lane, chunk, seq, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, total):
    for member in range(GROUP):
        share = load_chunk(X, lane * GROUP + member, chunk, seq, HEADS * GROUP, DIM, total.shape[0], total.shape[1])
        total += share.to(tl.float32)
    return total


@triton.jit
def _from_queries(Q, Pairs, lane, chunk, seq, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, total):
    """total + Σ pairsᵀ Q over the group."""
    CHUNK: tl.constexpr = total.shape[0]
    for member in tl.range(GROUP, num_stages=2):
        q = load_chunk(Q, lane * GROUP + member, chunk, seq, HEADS * GROUP, DIM, CHUNK, total.shape[1])
        pairs = tl.load(tile_at(Pairs, (lane * GROUP + member) * tl.cdiv(seq, CHUNK) + chunk, CHUNK, CHUNK))
        total = product(tl.trans(pairs), q, total)
    return total


@Launcher
@triton.jit(do_not_specialize=["seq", "levels"])
def gradients_kernel(
    Q, K, Beta, Normals, Inverses, OfKeys, OfEarlier, DScores, DAlong, DStarts, DEnds, DValues, DTree,
    DK, DV, DW, DBeta, seq, levels,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """DEnds and DValues have each query head's share of the gradients of K̃ and V."""
    dtype: tl.constexpr = K.dtype.element_ty
    index, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(seq, CHUNK)
    lane, chunk = index // chunks, tl.program_id(0) % chunks
    row, col, zeros = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], tl.zeros((CHUNK, WIDTH), tl.float32)
    if GROUP > 1:
        store_chunk(DV, lane, chunk, seq, HEADS, DIM, _group_sum(DValues, lane, chunk, seq, HEADS, GROUP, DIM, zeros))
    d_ends = _group_sum(DEnds, lane, chunk, seq, HEADS, GROUP, DIM, zeros).to(dtype)
    w = tl.load(tile_at(Normals, index, CHUNK, WIDTH))
    Change = tile_at(DTree, node_at(lane, 0, chunk, levels), WIDTH, WIDTH)
    d_change = tl.load(Change, levels > 1, 0.0)

    # Minus the gradients of F and U, and then of the right-hand sides that N turns into them.
    d_keys, d_earlier = product(w, tl.trans(d_ends)), product(w, tl.trans(d_change))
    for member in tl.range(GROUP, num_stages=1):
        q = load_chunk(Q, lane * GROUP + member, chunk, seq, HEADS * GROUP, DIM, CHUNK, WIDTH)
        along, own = (
            tl.where(row <= col, product(w, tl.trans(q)), 0.0).to(dtype),
            (lane * GROUP + member) * chunks + chunk,
        )
        d_keys = product(along, tl.load(tile_at(DScores, own, CHUNK, CHUNK)), d_keys)
        d_earlier = product(along, tl.load(tile_at(DStarts, own, CHUNK, WIDTH)), d_earlier)
    inverse = tl.trans(tl.load(tile_at(Inverses, index, CHUNK, CHUNK)))
    d_keys = tl.where(row > col, product(inverse, tl.where(row > col, d_keys, 0.0).to(dtype)), 0.0)
    d_earlier = product(inverse, d_earlier.to(dtype))

    k = load_chunk(K, lane, chunk, seq, HEADS, DIM, CHUNK, WIDTH)
    of_keys, of_earlier = (
        tl.load(tile_at(OfKeys, index, CHUNK, CHUNK)),
        tl.load(tile_at(OfEarlier, index, CHUNK, WIDTH)),
    )
    d_lower = product(d_earlier.to(dtype), tl.trans(of_earlier), product(d_keys.to(dtype), tl.trans(of_keys)))
    d_lower = tl.where(row > col, d_lower, 0.0)
    Rates, inside = _rates_at(Beta, lane, chunk, seq, HEADS, CHUNK)
    beta = tl.load(Rates, inside, 0.0).to(tl.float32)[:, None]
    d_beta = tl.sum(d_lower * product(w, tl.trans(w)) - d_keys * product(w, tl.trans(k)), 1)
    d_beta -= tl.sum(d_earlier * w.to(tl.float32), 1)
    tl.store(_rates_at(DBeta, lane, chunk, seq, HEADS, CHUNK)[0], d_beta, inside)

    d_keys, d_lower = (d_keys * -beta).to(dtype), (d_lower * beta).to(dtype)
    # These two tiles are read again, so that they have shared memory only while they need it.
    d_change = tl.load(Change, levels > 1, 0.0)
    dw = -product(of_earlier, d_change, product(of_keys, d_ends, d_earlier * beta))
    k = load_chunk(K, lane, chunk, seq, HEADS, DIM, CHUNK, WIDTH)
    dw = product(d_keys, k, product(tl.trans(d_lower), w, product(d_lower, w, dw)))
    store_chunk(DW, lane, chunk, seq, HEADS, DIM, _from_queries(Q, DAlong, lane, chunk, seq, HEADS, GROUP, DIM, dw))
    dk = product(tl.trans(d_keys), w, d_ends.to(tl.float32))
    store_chunk(DK, lane, chunk, seq, HEADS, DIM, _from_queries(Q, DScores, lane, chunk, seq, HEADS, GROUP, DIM, dk))
