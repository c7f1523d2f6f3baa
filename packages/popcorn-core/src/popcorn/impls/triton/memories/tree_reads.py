# mypy: allow-untyped-defs, allow-incomplete-defs
"""The output of log-linear attention and its gradients, which are all one sum over the pairs of tokens.

    o: ⟨q, k⟩ v        dq: ⟨dO, v⟩ k        dv: ⟨k, q⟩ dO        dk: ⟨v, dO⟩ q

A gate's gradient is the sum of the pairs that pass it. Across chunks those are added up by level, with no term that has
to cancel: at each level, the gate lies either before some tokens that read or after some that wrote.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.memories.tree import LEVELS_REACHED, chunk_rows, digits, find_line
from popcorn.impls.triton.recurrences.decay import HEAD_ROWS, pair_decays
from popcorn.impls.triton.recurrences.tiles import load_tile, product, store_tile


@triton.jit
def _sum_pairs(
    X, OtherX, OtherY, Out, Partner, Scales, DScales, Starts, Decays, Nodes, Across, Passing, Totals,
    line, chunk, head, out_col, slots, WRITES: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, OUT_DIM: tl.constexpr, LEVELS: tl.constexpr, CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Out_t = Σ weight · ⟨X_t, OtherX_j⟩ OtherY_j, over the earlier j or, if t `WRITES`, the later ones.

    Partner is what Out is the gradient of, if that is q or k. Then the chunk's share of its gates' gradients goes to
    Passing, and its total at each level to Totals.
    """
    dtype: tl.constexpr = X.dtype.element_ty
    place = (line[3] + chunk) * HEADS + head
    first, count, token = chunk_rows(line, chunk, head, Starts, HEADS, CHUNK)
    index, rows = tl.arange(0, CHUNK), token[:, None]
    row, col = index[:, None], index[None, :]
    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    for block in tl.range(0, DIM, BLOCK, num_stages=1):
        inner = block + tl.arange(0, BLOCK)[None, :]
        x = load_tile(X, first, count, rows, inner, HEADS, DIM)
        scores = product(x, tl.trans(load_tile(OtherX, first, count, rows, inner, HEADS, DIM)), scores)
    Own = Decays + place * (HEAD_ROWS * CHUNK) + index
    sign: tl.constexpr = -1 if WRITES else 1
    decays = pair_decays(sign * tl.load(Own + 2 * CHUNK), sign * tl.load(Own + 3 * CHUNK), dtype)
    scores = tl.where(row <= col if WRITES else row >= col, scores * decays, 0.0)
    scales = tl.zeros((CHUNK, CHUNK), tl.float32)
    for low in tl.static_range(CHUNK.bit_length()):
        scale = load_tile(Scales, first, count, token, min(low, LEVELS - 1), HEADS, LEVELS).to(tl.float32)
        scales = tl.where((row ^ col) >= 2**low // 2, scale[None, :] if WRITES else scale[:, None], scales)
    other_y = load_tile(OtherY, first, count, rows, out_col, HEADS, OUT_DIM)
    out = product((scores * scales).to(dtype), other_y)

    if Partner is not None:
        partner = load_tile(Partner, first, count, rows, out_col, HEADS, OUT_DIM)
        every = tl.arange(0, LEVELS_REACHED)
        by_level, totals = tl.zeros((CHUNK, LEVELS_REACHED), tl.float32), tl.zeros((CHUNK, LEVELS_REACHED), tl.float32)
        if not WRITES:
            pairs = scores * product(partner, tl.trans(other_y))
            for low in tl.static_range(CHUNK.bit_length()):
                own = tl.sum(tl.where(((row ^ col) >= 2**low // 2) & ((row ^ col) < 2**low), pairs, 0.0), 1)
                by_level += tl.where(every[None, :] == min(low, LEVELS - 1), own[:, None], 0.0)
            pairs = tl.where(row > col, pairs * scales, 0.0)
            within = tl.sum(pairs, 1) - tl.sum(pairs, 0)

    reach = tl.load(Own + CHUNK if WRITES else Own)  # the decay to the next border
    border, borders = chunk + 1 if WRITES else chunk, tl.cdiv(line[2], CHUNK)
    while (border > 0) & (border < borders):
        size, node = (line[4] + border) & -(line[4] + border), (line[3] + border) * HEADS + head
        level, across, weights = digits(size * CHUNK), tl.load(Across + node), reach
        if not WRITES:
            weights *= load_tile(Scales, first, count, token, tl.minimum(level, LEVELS - 1), HEADS, LEVELS)
        read = tl.zeros(out.shape, tl.float32)
        for block in tl.range(0, DIM, BLOCK, num_stages=1):
            inner = block + tl.arange(0, BLOCK)
            if Partner is None:
                sums = load_tile(Nodes, node * DIM, DIM, inner[:, None], out_col, 1, OUT_DIM)
            else:
                sums = tl.trans(load_tile(Nodes, node * OUT_DIM, OUT_DIM, tl.trans(out_col), inner[None, :], 1, DIM))
            read = product(load_tile(X, first, count, rows, inner[None, :], HEADS, DIM), sums, read)
        out += read * weights[:, None]
        if Partner is not None:
            own = tl.sum(read * partner, 1)
            totals += tl.where(every[None, :] == level, (own * weights)[:, None], 0.0)
            by_level += tl.where(every[None, :] == tl.minimum(level, LEVELS - 1), (own * reach)[:, None], 0.0)
        reach, border = reach * across, border + size if WRITES else border - size
    store_tile(Out, first, count, rows, out_col, HEADS, OUT_DIM, out)

    if Partner is not None:
        own = tl.sum(totals, 1)
        if WRITES:
            tl.store(Passing + (2 * place + 1) * CHUNK + index, tl.cumsum(own, 0) - own)
        else:
            tl.store(Passing + 2 * place * CHUNK + index, tl.cumsum(own + within, 0, reverse=True))
            store_tile(DScales, first, count, rows, every[None, :], HEADS, LEVELS, by_level)
        bit = every - CHUNK.bit_length()
        mine = (bit >= 0) & (((line[4] + chunk) >> tl.maximum(bit, 0)) & 1 == (0 if WRITES else 1))
        tl.store(Totals + (head * LEVELS_REACHED + bit).to(tl.int64) * slots + line[3] + chunk, tl.sum(totals, 0), mine)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def output_kernel(
    Q, K, V, Scales, Offsets, Starts, Decays, Nodes, Across, Out, seq, sequences,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LEVELS: tl.constexpr, CHUNK: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    place = tl.program_id(0) // BLOCKS
    line, chunk = find_line(Offsets, Starts, place // HEADS, seq, sequences, CHUNK)
    if chunk >= 0:
        value = tl.program_id(0) % BLOCKS * VALUES + tl.arange(0, VALUES)[None, :]
        _sum_pairs(
            Q, K, V, Out, None, Scales, None, Starts, Decays, Nodes, Across, None, None,
            line, chunk, place % HEADS, value, 0, False, HEADS, KEY_DIM, VALUE_DIM, LEVELS, CHUNK, KEYS,
        )  # fmt: skip


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences", "slots"])
def gradients_kernel(
    Q, K, V, Scales, Offsets, Starts, Decays, Nodes, Across, DOut, DNodes, DAcross, DQ, DK, DV, DScales,
    Passing, Totals, seq, sequences, slots,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LEVELS: tl.constexpr, CHUNK: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """A chunk has a program for dq, one for dk, and one for each block of dv."""
    place, role = tl.program_id(0) // (2 + BLOCKS), tl.program_id(0) % (2 + BLOCKS)
    line, chunk = find_line(Offsets, Starts, place // HEADS, seq, sequences, CHUNK)
    if chunk < 0:
        return
    head, key = place % HEADS, tl.arange(0, KEYS)[None, :]
    if role == 0:
        _sum_pairs(
            DOut, V, K, DQ, Q, Scales, DScales, Starts, Decays, Nodes, Across, Passing, Totals,
            line, chunk, head, key, slots, False, HEADS, VALUE_DIM, KEY_DIM, LEVELS, CHUNK, VALUES,
        )  # fmt: skip
    elif role == 1:
        _sum_pairs(
            V, DOut, Q, DK, K, Scales, None, Starts, Decays, DNodes, DAcross, Passing, Totals,
            line, chunk, head, key, slots, True, HEADS, VALUE_DIM, KEY_DIM, LEVELS, CHUNK, VALUES,
        )  # fmt: skip
    else:
        value = (role - 2) * VALUES + tl.arange(0, VALUES)[None, :]
        _sum_pairs(
            K, Q, DOut, DV, None, Scales, None, Starts, Decays, DNodes, DAcross, None, None,
            line, chunk, head, value, slots, True, HEADS, KEY_DIM, VALUE_DIM, LEVELS, CHUNK, KEYS,
        )  # fmt: skip


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences", "slots"])
def gates_kernel(Offsets, Starts, Passing, Totals, DG, seq, sequences, slots, HEADS: tl.constexpr, CHUNK: tl.constexpr):
    """Adds, for each level, the totals of those chunks in the same block whose pairs pass this whole chunk."""
    line, chunk = find_line(Offsets, Starts, tl.program_id(0) // HEADS, seq, sequences, CHUNK)
    if chunk < 0:
        return
    head, number, bit = tl.program_id(0) % HEADS, line[4] + chunk, tl.arange(0, LEVELS_REACHED)[:, None]
    size = 1 << tl.minimum(bit, 30)
    reads, begin, chunks = (number & size) != 0, (number & -size) - line[4], tl.cdiv(line[2], CHUNK)
    low = tl.where(reads, chunk + 1, tl.maximum(begin, 0))
    high = tl.where(reads, tl.minimum(begin + size, chunks), chunk)
    high = tl.where(tl.where(reads, begin > 0, begin + size < chunks), high, low)  # or the level has no pairs
    Own = Totals + (head * LEVELS_REACHED + bit).to(tl.int64) * slots + line[3]
    sums = tl.zeros((LEVELS_REACHED, 64), tl.float32)
    for done in range(0, tl.max(high - low), 64):
        other = low + done + tl.arange(0, 64)[None, :]
        sums += tl.load(Own + other, other < high, 0.0)
    Shares = Passing + tl.program_id(0).to(tl.int64) * (2 * CHUNK) + tl.arange(0, CHUNK)
    first, count, token = chunk_rows(line, chunk, head, Starts, HEADS, CHUNK)
    store_tile(DG, first, count, token, 0, HEADS, 1, tl.load(Shares) + tl.load(Shares + CHUNK) + tl.sum(sums))
