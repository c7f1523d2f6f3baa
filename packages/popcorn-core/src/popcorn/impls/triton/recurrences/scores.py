# mypy: allow-untyped-defs, allow-incomplete-defs
"""One kernel for the terms of each chunk that don't depend on the chunk's first state."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.recurrences.decay import (
    HEAD_ROWS,
    channel_decays,
    channel_gates,
    from_middles,
    half_sums,
    is_mild,
    pair_decays,
    split_decays,
    sum_head_gates,
)
from popcorn.impls.triton.recurrences.sizes import Sizes
from popcorn.impls.triton.recurrences.tiles import bounded_operand, find_chunk, load_tile, product, store_tile


class Prepared(NamedTuple):
    """The decays of a gate for each channel are inside `queries`, `reads` and `writes`; others are left to apply."""

    queries: Tensor  # Q̃, or q
    reads: Tensor | None  # K̃, if the delta rule needs it and `writes` cannot serve
    writes: Tensor  # K̂, or k
    scores: Tensor  # P
    solved: Tensor | None  # N
    decays: Tensor | None  # by slot: each channel's over the chunk, or each token's from the start, then to the end
    rates: Tensor | None  # by slot: β in float32


@triton.jit
def _solve(overlaps, beta, dtype: tl.constexpr, CHUNK: tl.constexpr):
    """−L (I + β L)⁻¹. Each round joins the inverses of two diagonal blocks; a series in powers of L would cancel."""
    row, col = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    lower = -beta[:, None] * overlaps
    inverse = tl.where(row == col, 1.0, tl.where(row >> 1 == col >> 1, lower, 0.0))
    lower = bounded_operand(lower, dtype)
    for level in tl.static_range(1, CHUNK.bit_length() - 1):
        blocks = inverse.to(lower.dtype)
        corners = product(blocks, lower).to(lower.dtype) * ((row >> level) ^ 1 == col >> level).to(lower.dtype)
        inverse = product(corners, blocks, inverse)
    solved = product(bounded_operand(-overlaps, dtype), inverse.to(lower.dtype))
    if dtype == tl.float16:
        # For similar keys that product sums a column's rounding errors, too many for float16. Divide by β instead.
        divisible = (beta >= 0.0625)[:, None] & (row > col)
        solved = tl.where(divisible, inverse * (1 / tl.maximum(beta, 0.0625))[:, None], solved)
    return solved


@triton.jit
def _fine_product(a, b, onto, dtype: tl.constexpr):
    """a · b + onto. In float16 it adds back the operands' rounding errors, which the solve would magnify."""
    rounded_a, rounded_b = a.to(dtype), b.to(dtype)
    if dtype == tl.float16:
        onto = product(rounded_a, (b - rounded_b).to(dtype), product((a - rounded_a).to(dtype), rounded_b, onto))
    return product(rounded_a, rounded_b, onto)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def _scores_kernel(
    Q, K, G, Beta, Offsets, Queries, Reads, Writes, Scores, Solved, Decays, Rates,
    seq, sequences, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = Q.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    slot, v_head = tl.program_id(0) // V_HEADS, tl.program_id(0) % V_HEADS
    start, count = find_chunk(Offsets, slot, seq, sequences, CHUNK)
    if count <= 0:
        return
    first, first_key = start * V_HEADS + v_head, start * HEADS + v_head // (V_HEADS // HEADS)
    token = tl.arange(0, CHUNK)
    row, col = token[:, None], token[None, :]
    if Beta is not None:
        beta = load_tile(Beta, first, count, token, 0, V_HEADS, 1).to(tl.float32)
    if G is not None and not PER_CHANNEL:
        g = load_tile(G, first, count, token, 0, V_HEADS, 1)
        coarse, fine = sum_head_gates(g, Decays + program * HEAD_ROWS * CHUNK, CHUNK)

    scores, overlaps = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for block in tl.range(0, KEY_DIM, KEYS, disable_licm=True):
        key = block + tl.arange(0, KEYS)
        q = load_tile(Q, first_key, count, row, key[None, :], HEADS, KEY_DIM)
        k = load_tile(K, first_key, count, row, key[None, :], HEADS, KEY_DIM)
        if PER_CHANNEL:
            gates = channel_gates(load_tile(G, first, count, row, key[None, :], V_HEADS, KEY_DIM), dtype)
            first_half, second_half = half_sums(gates, CHUNK)
            Own = Decays + program * 3 * KEY_DIM + key
            tl.store(Own, tl.exp2(first_half + second_half), key < KEY_DIM)
            tl.store(Own + KEY_DIM, first_half, key < KEY_DIM)
            tl.store(Own + 2 * KEY_DIM, second_half, key < KEY_DIM)
            if is_mild(first_half, second_half, dtype):
                exponent = from_middles(gates, CHUNK // 2, CHUNK)
                late, writes = tl.exp2(exponent), k * tl.exp2(-exponent)
                written = tl.trans(writes.to(dtype))
                scores = product((q * late).to(dtype), written, scores)
                if Beta is not None:
                    overlaps = _fine_product(k * late, tl.trans(writes), overlaps, dtype)
                from_start, writes = late * tl.exp2(first_half)[None, :], writes * tl.exp2(second_half)[None, :]
            else:
                scores += tl.where(row == col, product(q, tl.trans(k)), 0.0)
                half = tl.full((), CHUNK // 2, tl.int32)
                while half > 0:
                    late, early, pairs, half = split_decays(gates, half, dtype, CHUNK)
                    written = tl.trans((k * early).to(dtype))
                    scores += tl.where(pairs, product((q * late).to(dtype), written), 0.0)
                    if Beta is not None:
                        overlaps += tl.where(pairs, product((k * late).to(dtype), written), 0.0)
                from_start, to_end = channel_decays(gates, CHUNK)
                writes = k * to_end
            store_tile(Writes, first, count, row, key[None, :], V_HEADS, KEY_DIM, writes)
            store_tile(Queries, first, count, row, key[None, :], V_HEADS, KEY_DIM, q * from_start)
            if Beta is not None:
                store_tile(Reads, first, count, row, key[None, :], V_HEADS, KEY_DIM, k * from_start)
        else:
            scores = product(q, tl.trans(k), scores)
            if Beta is not None:
                overlaps = product(k, tl.trans(k), overlaps)

    if G is not None and not PER_CHANNEL:
        between = pair_decays(coarse, fine, dtype)
        scores, overlaps = scores * between, overlaps * between
    store_tile(Scores, first, count, row, col, V_HEADS, CHUNK, tl.where(row >= col, scale * scores, 0.0))
    if Beta is not None:
        tl.store(Rates + program * CHUNK + token, beta)
        solved = _solve(tl.where(row > col, overlaps, 0.0), beta, dtype, CHUNK)
        store_tile(Solved, first, count, row, col, V_HEADS, CHUNK, solved)


def prepare(
    sizes: Sizes, q: Tensor, k: Tensor, g: Tensor | None, beta: Tensor | None, offsets: Tensor | None, scale: float
) -> Prepared:
    tokens, programs, delta = (q.shape[0], sizes.seq, sizes.v_heads), sizes.slots * sizes.v_heads, beta is not None
    scores = q.new_empty((*tokens, sizes.chunk))
    solved = torch.empty_like(scores) if delta else None
    rates = q.new_empty((programs, sizes.chunk), dtype=torch.float32) if delta else None
    queries = reads = writes = decays = None
    if g is not None:
        decays = q.new_empty(
            (programs, 3 * sizes.key_dim if sizes.per_channel else HEAD_ROWS.value * sizes.chunk), dtype=torch.float32
        )
    if sizes.per_channel:
        queries = q.new_empty((*tokens, sizes.key_dim))
        reads, writes = torch.empty_like(queries) if delta else None, torch.empty_like(queries)
    # On an H100, no other setting that was tried gained 2%.
    stages, registers = (1, 255) if sizes.per_channel or sizes.itemsize == 4 else (2, 168)
    _scores_kernel(
        programs,
        4,
        (q, k, g, beta, offsets, queries, reads, writes, scores, solved, decays, rates),
        (sizes.seq, sizes.sequences),
        (scale,),
        (*sizes.model, sizes.chunk, 128 // sizes.itemsize),
        stages,
        registers,
    )
    return Prepared(
        q if queries is None else queries, reads, k if writes is None else writes, scores, solved, decays, rates
    )
