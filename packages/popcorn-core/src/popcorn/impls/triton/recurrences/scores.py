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
    early_pair_decays,
    from_middles,
    half_sums,
    is_mild,
    pair_decays,
    split_decays,
    sum_head_gates,
)
from popcorn.impls.triton.recurrences.rows import load_first, load_last, load_written
from popcorn.impls.triton.recurrences.sizes import PLAIN, Sizes, Variant
from popcorn.impls.triton.recurrences.tiles import bounded_operand, find_chunk, load_tile, product, store_tile


class Prepared(NamedTuple):
    """The decays of a gate for each channel are inside `queries`, `reads` and `writes`; others are left to apply."""

    queries: Tensor  # Q̃, or q
    reads: Tensor | None  # K̃ or p, if the delta rule needs it and `writes` cannot serve
    writes: Tensor  # K̂, or k
    scores: Tensor  # P, or E + C for paired rows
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


@triton.jit
def _solve_pairs(scores, dtype: tl.constexpr, CHUNK: tl.constexpr):
    """E + C, where E keeps the even rows. Each round joins two diagonal blocks of C by (I + C E) M (I + E C).

    The operands are rounded as C will be, so far entries make up for the errors of near ones. For alike tokens, an
    exact C that is rounded afterwards gives gradients several times further off.
    """
    row, col = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    solved, lower = tl.where(row >> 1 == col >> 1, scores, 0.0), scores.to(dtype)
    for level in tl.static_range(1, CHUNK.bit_length() - 1):
        left = tl.where(row == col, 1.0, tl.where(col % 2 == 0, solved, 0.0))
        right = tl.where(row == col, 1.0, tl.where(row % 2 == 0, solved, 0.0))
        corners = product(left.to(dtype), lower).to(dtype) * ((row >> level) ^ 1 == col >> level).to(dtype)
        solved = product(corners, right.to(dtype), solved)
    # C cancels most of an even row's read. With E added here, what it cancels has been rounded in the same way.
    return tl.where((row == col) & (row % 2 == 0), 1.0, solved)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def _scores_kernel(
    Q, K, G, Beta, P, B, Bonus, Offsets, Queries, Reads, Writes, Scores, Solved, Decays, Rates,
    seq, sequences, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, STEPS: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = Q.dtype.element_ty
    PAIRED: tl.constexpr = B is not None
    EARLY: tl.constexpr = PAIRED or Bonus is not None
    program = tl.program_id(0).to(tl.int64)
    slot, v_head = tl.program_id(0) // V_HEADS, tl.program_id(0) % V_HEADS
    start, count = find_chunk(Offsets, slot, seq, sequences, CHUNK // STEPS)
    if count <= 0:
        return
    head, rows = v_head // (V_HEADS // HEADS), count * STEPS
    first, first_row, first_key = start * V_HEADS + v_head, start * (STEPS * V_HEADS) + v_head, start * HEADS + head
    token = tl.arange(0, CHUNK)
    row, col = token[:, None], token[None, :]
    scales = tl.where(row % 2 == 0, 1.0, scale)  # paired rows leave no scale for `carry` to apply
    if Beta is not None:
        beta = load_tile(Beta, first_row, rows, token, 0, V_HEADS, 1).to(tl.float32)
    if G is not None and not PER_CHANNEL:
        g = load_first(G, first, count, token, 0, V_HEADS, 1, STEPS)
        coarse, fine = sum_head_gates(g, Decays + program * HEAD_ROWS * CHUNK, CHUNK)

    scores, overlaps = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    own = tl.zeros((CHUNK,), tl.float32)
    for block in tl.range(0, KEY_DIM, KEYS, disable_licm=True):
        key = block + tl.arange(0, KEYS)
        q = load_last(Q, P if PAIRED else None, first_key, count, row, key[None, :], HEADS, KEY_DIM, STEPS)
        k = load_written(K, B, start, head, count, row, key[None, :], HEADS, KEY_DIM, STEPS)
        if Bonus is not None:
            bonus = tl.load(Bonus + head * KEY_DIM + key, key < KEY_DIM, 0.0).to(tl.float32)
            own += tl.sum(q * bonus[None, :] * k, 1)
        if PER_CHANNEL:
            gates = channel_gates(load_first(G, first, count, row, key[None, :], V_HEADS, KEY_DIM, STEPS), dtype)
            first_half, second_half = half_sums(gates, CHUNK)
            Own = Decays + program * 3 * KEY_DIM + key
            tl.store(Own, tl.exp2(first_half + second_half), key < KEY_DIM)
            tl.store(Own + KEY_DIM, first_half, key < KEY_DIM)
            tl.store(Own + 2 * KEY_DIM, second_half, key < KEY_DIM)
            if is_mild(first_half, second_half, dtype):
                exponent = from_middles(gates, CHUNK // 2, CHUNK)
                late = tl.exp2(from_middles(gates, CHUNK // 2, CHUNK, True) if EARLY else exponent)
                writes = k * tl.exp2(-exponent)
                if PAIRED:
                    scores = _fine_product(q * late, tl.trans(writes), scores, dtype)
                else:
                    scores = product((q * late).to(dtype), tl.trans(writes.to(dtype)), scores)
                if Beta is not None:
                    overlaps = _fine_product(k * late, tl.trans(writes), overlaps, dtype)
                from_start, writes = late * tl.exp2(first_half)[None, :], writes * tl.exp2(second_half)[None, :]
            else:
                scores += tl.where(row == col, product(q, tl.trans(k)), 0.0)
                half = tl.full((), CHUNK // 2, tl.int32)
                while half > 0:
                    late, early, pairs, half = split_decays(gates, half, dtype, CHUNK, EARLY)
                    written = tl.trans((k * early).to(dtype))
                    scores += tl.where(pairs, product((q * late).to(dtype), written), 0.0)
                    if Beta is not None:
                        overlaps += tl.where(pairs, product((k * late).to(dtype), written), 0.0)
                from_start, to_end = channel_decays(gates, CHUNK, EARLY)
                writes = k * to_end
            if PAIRED:
                from_start *= scales
            store_tile(Writes, first_row, rows, row, key[None, :], V_HEADS, KEY_DIM, writes)
            store_tile(Queries, first_row, rows, row, key[None, :], V_HEADS, KEY_DIM, q * from_start)
            if Beta is not None:
                store_tile(Reads, first_row, rows, row, key[None, :], V_HEADS, KEY_DIM, k * from_start)
        else:
            scores = product(q, tl.trans(k), scores)
            if Beta is not None:
                p = k if P is None else load_tile(P, first_key, count, row, key[None, :], HEADS, KEY_DIM)
                overlaps = product(p, tl.trans(k), overlaps)
            if PAIRED:  # `carry` reads the pairs from one tensor, which the first of a key's value heads writes
                written = tl.where(v_head % (V_HEADS // HEADS) == 0, rows, 0)
                store_tile(Writes, start * 2 * HEADS + head, written, row, key[None, :], HEADS, KEY_DIM, k)
                store_tile(Queries, start * 2 * HEADS + head, written, row, key[None, :], HEADS, KEY_DIM, q * scales)

    if G is not None and not PER_CHANNEL:
        between = pair_decays(coarse, fine, dtype)
        scores *= between
        if P is not None:
            tl.debug_barrier()
            between = early_pair_decays(Decays + program * HEAD_ROWS * CHUNK, coarse, fine, dtype, CHUNK)
        overlaps *= between
    if Bonus is not None:
        scores = tl.where(row == col, own[:, None], scores)
    if PAIRED:  # of a token's two rows, only the second sees its own write
        scores = _solve_pairs(tl.where(row + row % 2 > col, scales * scores, 0.0), dtype, CHUNK)
    else:
        scores = tl.where(row >= col, scale * scores, 0.0)
    store_tile(Scores, first_row, rows, row, col, V_HEADS, CHUNK, scores)
    if Beta is not None:
        tl.store(Rates + program * CHUNK + token, beta)
        solved = _solve(tl.where(row > col, overlaps, 0.0), beta, dtype, CHUNK)
        store_tile(Solved, first_row, rows, row, col, V_HEADS, CHUNK, solved)


def _tiling(sizes: Sizes, dtype: torch.dtype) -> tuple[int, int]:
    """Pipeline stages and registers. On an H100, no other setting that was tried gained 2%."""
    if sizes.paired and dtype == torch.bfloat16:  # its gates are seldom steep, and only that path spills much
        return 1, 168
    return (1, 255) if sizes.per_channel or sizes.itemsize == 4 or sizes.paired else (2, 168)


def prepare(
    sizes: Sizes, q: Tensor, k: Tensor, g: Tensor | None, beta: Tensor | None, offsets: Tensor | None, scale: float,
    variant: Variant = PLAIN,
) -> Prepared:  # fmt: skip
    rows, programs, delta = (q.shape[0], sizes.seq * sizes.steps), sizes.slots * sizes.v_heads, beta is not None
    scores = q.new_empty((*rows, sizes.v_heads, sizes.chunk))
    solved = torch.empty_like(scores) if delta else None
    rates = q.new_empty((programs, sizes.chunk), dtype=torch.float32) if delta else None
    queries = reads = writes = decays = None
    if g is not None:
        decays = q.new_empty(
            (programs, 3 * sizes.key_dim if sizes.per_channel else HEAD_ROWS.value * sizes.chunk), dtype=torch.float32
        )
    if sizes.per_channel or sizes.paired:
        queries = q.new_empty((*rows, sizes.v_heads if sizes.per_channel else sizes.heads, sizes.key_dim))
        reads, writes = torch.empty_like(queries) if delta else None, torch.empty_like(queries)
    _scores_kernel(
        programs,
        4,
        (q, k, g, beta, *variant, offsets, queries, reads, writes, scores, solved, decays, rates),
        (sizes.seq, sizes.sequences),
        (scale,),
        (*sizes.model, sizes.steps, sizes.chunk, 128 // sizes.itemsize),
        *_tiling(sizes, q.dtype),
    )
    if queries is None or writes is None:
        queries, reads, writes = q, variant.p, k
    return Prepared(queries, reads, writes, scores, solved, decays, rates)
