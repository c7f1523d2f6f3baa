# mypy: allow-untyped-defs, allow-incomplete-defs
"""DeltaFormer's forward kernels.

With m_i = Σ_(j < i) A_ij · u_j, the values are u = v − β · m, and the output lies between m_i and u_i by the weight
that a token's own key has beside the earlier ones. So the solve gives the output too, with no further attention.

The first kernel does all that needs no u: A's normalizers, and (I + A · diag β)⁻¹ within each chunk. The second finds
each chunk's u from those before it, and reads each of them as soon as it is there.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.attention.chain import claim_turn, publish, wait_past
from popcorn.impls.triton.attention.softmax import HIDDEN, NO_PEAK, NO_ROW, normalizer, softmax_step
from popcorn.impls.triton.attention.tiles import (
    first_row,
    load_chunk,
    load_rows,
    place,
    product,
    store_rows,
)
from popcorn.impls.triton.common.activation_functions import LOG2_E


@triton.jit
def load_rates(Beta, row, inside):
    return tl.where(inside, 1.0, 0.0) if Beta is None else tl.load(Beta + row, inside, 0.0).to(tl.float32)


@triton.jit
def own_weights(odds):
    """The output's weights of u_i and of m_i, from the base-2 log-odds of the first."""
    less = tl.exp2(-tl.abs(odds))
    more = 1 / (1 + less)
    return tl.where(odds > 0, more, less * more), tl.where(odds > 0, less * more, more)


@triton.jit
def _invert(lower, dtype: tl.constexpr, LEVELS: tl.constexpr):
    """(I + lower)⁻¹ − I, by joining the inverses of ever larger diagonal blocks. No term exceeds the result's."""
    index = tl.arange(0, lower.shape[0])
    apart = index[:, None] ^ index[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    lower = lower.to(dtype)
    for level in range(1, LEVELS):
        blocks = inverse.to(dtype)
        inverse -= product(product(blocks, tl.where(apart >> level == 1, lower, 0.0).to(dtype)), blocks)
    return tl.where(apart == 0, 0.0, inverse)


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes"])
def prepare_kernel(
    Q, K, Beta, Lse, Odds, Inverses, Progress, seq, lanes, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    chunks = tl.cdiv(seq, CHUNK)
    lane, turn = place(tl.program_id(0), lanes, chunks)
    chunk, index, base = chunks - 1 - turn, tl.arange(0, CHUNK), first_row(lane, seq, HEADS)
    token = chunk * CHUNK + index
    row, inside = base + token.to(tl.int64) * HEADS, token < seq
    if chunk == 0:
        tl.store(Progress + lane, 0)
        tl.store(Progress + lanes, 0)
    q = load_rows(Q, row, inside, DIM, WIDTH)
    peak, total = tl.full((CHUNK,), NO_PEAK, tl.float32), tl.zeros((CHUNK,), tl.float32)
    for earlier in range(chunk):
        k = load_chunk(K + base * DIM, HEADS, earlier, None, DIM, WIDTH, CHUNK)
        _, _, peak, total = softmax_step(product(q, tl.trans(k)), scale * LOG2_E, 0.0, peak, total)

    scores = product(q, tl.trans(load_rows(K, row, inside, DIM, WIDTH)))
    own = tl.sum(tl.where(index[None, :] == index[:, None], scores, 0.0), 1)
    scores = tl.where(index[None, :] < index[:, None], scores, HIDDEN)
    weights, _, peak, total = softmax_step(scores, scale * LOG2_E, 0.0, peak, total)
    share, lse = normalizer(peak, total)
    tl.store(Lse + lane * seq + token, lse, inside)
    tl.store(Odds + lane * seq + token, own * (scale * LOG2_E) - lse, inside)
    # For rates up to 1 no entry of the inverse exceeds 1, so float16 has the range, and it has more bits.
    dtype: tl.constexpr = tl.float32 if Q.dtype.element_ty == tl.float32 else tl.float16
    inverse = _invert(weights * share[:, None] * load_rates(Beta, row, inside)[None, :], dtype, LEVELS)
    store_rows(Inverses, lane * seq + token, inside, inverse, CHUNK)


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes", "together"])
def solve_kernel(
    Q, K, V, Beta, Lse, Odds, Inverses, Progress, U, M, Y, seq, lanes, together, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    lane, chunk = claim_turn(Progress, lanes, tl.cdiv(seq, CHUNK), together)
    index, base = tl.arange(0, CHUNK), first_row(lane, seq, HEADS)
    token = chunk * CHUNK + index
    row, inside = base + token.to(tl.int64) * HEADS, token < seq
    q, v = load_rows(Q, row, inside, DIM, WIDTH), load_rows(V, row, inside, DIM, WIDTH)
    lse, rate = tl.load(Lse + lane * seq + token, inside, NO_ROW), load_rates(Beta, row, inside)
    inverse = load_rows(Inverses, lane * seq + token, inside, CHUNK, CHUNK)

    # The chunk's own u is not known yet, so its v is used. The product with the inverse corrects for that.
    scores = product(q, tl.trans(load_rows(K, row, inside, DIM, WIDTH)))
    logits = tl.where(index[None, :] < index[:, None], scores * (scale * LOG2_E), HIDDEN)
    m = product(tl.exp2(logits - lse[:, None]), v)
    seen = 0
    while seen < chunk:
        finished = wait_past(Progress, lane, seen)
        for earlier in range(seen, finished):
            k = load_chunk(K + base * DIM, HEADS, earlier, None, DIM, WIDTH, CHUNK)
            u = load_chunk(U + base * DIM, HEADS, earlier, None, DIM, WIDTH, CHUNK)
            m = product(tl.exp2(product(q, tl.trans(k)) * (scale * LOG2_E) - lse[:, None]), u, m)
        seen = finished
    m = product(inverse, m.to(q.dtype), m)
    corrected = v - rate[:, None] * m
    store_rows(U, row, inside, corrected, DIM)
    publish(Progress, lane, chunk)

    of_own, of_earlier = own_weights(tl.load(Odds + lane * seq + token, inside, 0.0))
    store_rows(Y, row, inside, of_own[:, None] * corrected + of_earlier[:, None] * m, DIM)
    if M is not None:
        store_rows(M, row, inside, m, DIM)
