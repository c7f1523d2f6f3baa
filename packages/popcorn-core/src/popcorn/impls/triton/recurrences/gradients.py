# mypy: allow-untyped-defs, allow-incomplete-defs
"""The gradients of a chunk's tokens, given its first state and the gradient of its last."""

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import block_for
from popcorn.impls.triton.common.tiles import Sums, put_share
from popcorn.impls.triton.recurrences.carry import Carried
from popcorn.impls.triton.recurrences.decay import (
    HEAD_ROWS,
    channel_gates,
    early_pair_decays,
    is_mild,
    load_earlier,
    pair_decays,
    sums_from,
)
from popcorn.impls.triton.recurrences.key_gradients import with_head_gates, with_mild_gates, with_steep_gates
from popcorn.impls.triton.recurrences.rows import (
    count_at,
    load_first,
    load_last,
    load_written,
    store_last,
    store_written,
)
from popcorn.impls.triton.recurrences.sizes import Sizes, Variant
from popcorn.impls.triton.recurrences.tiles import find_chunk, load_tile, product, store_tile

_MOST_IN_TURN = 4  # value heads for one program; more would leave too few programs, and round their sum too often


@triton.jit
def _diagonal(x):
    index = tl.arange(0, x.shape[0])
    return tl.sum(tl.where(index[:, None] == index[None, :], x, 0.0), 1)


@triton.jit
def _add_tile(X, first, rows, row, col, HEADS: tl.constexpr, WIDTH: tl.constexpr, tile, begun):
    if begun:
        tile += load_tile(X, first, rows, row, col, HEADS, WIDTH)
    store_tile(X, first, rows, row, col, HEADS, WIDTH, tile)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences", "shares"])
def _gradients_kernel(
    Q, K, V, G, Beta, P, B, Bonus, Offsets, Decays, States, DStates, Y, DU, DOut, Pairs,
    DQ, DK, DG, DBeta, DP, DB, DBonus, BonusShares, seq, sequences, shares, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, PARTS: tl.constexpr, STEPS: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):  # fmt: skip
    """DU comes with the gradient of U = β Y, and is left with β times that, the gradient of v.

    Each block of values of each value head adds a share to the other gradients. A program takes the shares of one key
    head in turn, so that it can sum them in place. A large group of value heads is divided into PARTS, summed later.
    """
    dtype: tl.constexpr = Q.dtype.element_ty
    SUMS: tl.constexpr = HEADS * PARTS
    GROUP: tl.constexpr = V_HEADS // SUMS
    BLOCKS: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    DELTA: tl.constexpr = Beta is not None
    PER_HEAD: tl.constexpr = G is not None and not PER_CHANNEL
    PAIRED: tl.constexpr = B is not None
    EARLY: tl.constexpr = PAIRED or Bonus is not None
    SECOND_KEY: tl.constexpr = P is not None and not PAIRED
    program, slot, part = tl.program_id(0).to(tl.int64), tl.program_id(0) // SUMS, tl.program_id(0) % SUMS
    start, count = find_chunk(Offsets, slot, seq, sequences, CHUNK // STEPS)
    if count <= 0:
        return
    token, head, rows = tl.arange(0, CHUNK), part // PARTS, count * STEPS
    first_key, first_sum = start * HEADS + head, start * SUMS + part
    row, col = token[:, None], token[None, :]
    not_last = tl.where((row if PER_CHANNEL else token) < rows - 1, 1.0, 0.0)
    scales = tl.where(row % 2 == 0, 1.0, scale) if PAIRED else scale
    ByRead = None
    if Pairs is not None:  # these two tiles go through memory, which frees their registers
        ByQuery = Pairs + program * (2 * CHUNK * CHUNK) + col + row.to(tl.int64) * CHUNK
        ByRead = ByQuery + CHUNK * CHUNK

    for share in tl.range(GROUP * BLOCKS, disable_licm=True):
        v_head, place = part * GROUP + share // BLOCKS, program * GROUP + share // BLOCKS
        first, first_row = start * V_HEADS + v_head, start * (STEPS * V_HEADS) + v_head
        value = share % BLOCKS * VALUES + tl.arange(0, VALUES)[None, :]
        later_share, later_block = GROUP * BLOCKS > 1 and share > 0, BLOCKS > 1 and share % BLOCKS > 0
        beta, from_start, to_read, to_end, weights = 1.0, 1.0, 1.0, 1.0, 1.0
        if DELTA:
            rates = load_tile(Beta, first_row, rows, token, 0, V_HEADS, 1).to(tl.float32)
            beta = rates[:, None]
        if PER_HEAD:
            Own = Decays + place * HEAD_ROWS * CHUNK
            from_start, to_end, across = tl.load(Own + row), tl.load(Own + CHUNK + row), tl.load(Own + 4 * CHUNK)
            to_read = load_earlier(Own, row, 1.0) if SECOND_KEY else from_start
            coarse, fine = tl.load(Own + 2 * CHUNK + token), tl.load(Own + 3 * CHUNK + token)
            nets, all_ends, all_kept = tl.zeros_like(fine), tl.zeros_like(fine), tl.zeros((KEYS,), tl.float32)
            early_reads = tl.zeros_like(fine)
        d_out = load_last(DOut, DU if PAIRED else None, first, count, row, value, V_HEADS, VALUE_DIM, STEPS)
        if PAIRED:
            y, du = load_last(V, Y, first, count, row, value, V_HEADS, VALUE_DIM, STEPS), d_out
        else:
            y = load_tile(Y, first_row, rows, row, value, V_HEADS, VALUE_DIM)
            du = load_tile(DU, first_row, rows, row, value, V_HEADS, VALUE_DIM)

        if PER_HEAD:
            weights = pair_decays(coarse, fine, dtype)
        by_query, by_read = product(d_out, tl.trans(y)), None
        own = scales * beta * _diagonal(by_query)[:, None]
        if PAIRED:
            own = tl.where(row % 2 == 0, 0.0, own)
        elif Bonus is not None:
            by_bonus, own = own, 0.0
        if DELTA:
            by_read, weights = product(du, tl.trans(y)), weights * rates[None, :]
            store_tile(DU, first_row, rows, row, value, V_HEADS, VALUE_DIM, du * beta)
            _add_tile(DBeta, first_row, rows, token, 0, V_HEADS, 1, _diagonal(by_read), later_block)
            to_reads = early_pair_decays(Own, coarse, fine, dtype, CHUNK) * rates[None, :] if SECOND_KEY else weights
            by_read = tl.where(row > col, -beta * to_reads * by_read, 0.0).to(dtype)
        by_query = tl.where(row > col, scales * weights * by_query, 0.0).to(dtype)
        if Pairs is not None:
            tl.store(ByQuery, by_query)
            tl.store(ByRead, by_read)
            tl.debug_barrier()
        pairs = by_query if Pairs is None else ByQuery

        for block in tl.range(0, KEY_DIM, KEYS, num_stages=1, disable_licm=True):
            key = block + tl.arange(0, KEYS)
            keys = key[None, :]
            state = load_tile(States, place * KEY_DIM, KEY_DIM, key[:, None], value, 1, VALUE_DIM)
            d_state = load_tile(DStates, place * KEY_DIM, KEY_DIM, key[:, None], value, 1, VALUE_DIM)
            q = load_last(Q, P if PAIRED else None, first_key, count, row, keys, HEADS, KEY_DIM, STEPS)
            k = load_written(K, B, start, head, count, row, keys, HEADS, KEY_DIM, STEPS)
            if PER_CHANNEL:
                gates = channel_gates(load_first(G, first, count, row, keys, V_HEADS, KEY_DIM, STEPS), dtype)
                Own, inside = Decays + place * 3 * KEY_DIM + key, key < KEY_DIM
                across = tl.load(Own, inside, 0.0)
                before, after = tl.load(Own + KEY_DIM, inside, 0.0), tl.load(Own + 2 * KEY_DIM, inside, 0.0)
            values, states = (d_out, y, du), (tl.trans(state), tl.trans(d_state))
            kept = _diagonal(product(state, tl.trans(d_state)))
            if Bonus is not None:
                d_bonus = _diagonal(product(tl.trans(q), (by_bonus * k).to(dtype)))
                at, index = slot * BLOCKS + share, head * KEY_DIM + key
                put_share(DBonus, BonusShares, at, shares, HEADS * KEY_DIM, 0, index, d_bonus, key < KEY_DIM)
            # Each path stores its own results. If the two met first, the mild one would spill as the steep one does.
            mild = is_mild(before, after, dtype) if PER_CHANNEL else None
            for path in tl.static_range(2 if PER_CHANNEL else 1):
                if not PER_CHANNEL or mild == (path == 0):
                    if not PER_CHANNEL:
                        p = load_tile(P, first_key, count, row, keys, HEADS, KEY_DIM) if SECOND_KEY else None
                        decays = from_start, to_read, to_end
                        dq, dk, net, ends, dp = with_head_gates(
                            q, k, p, values, states, by_query, by_read, own, beta, scales, not_last, decays
                        )
                    elif path == 0:
                        dq, dk, net, ends, read = with_mild_gates(
                            q, k, values, states, pairs, ByRead, own, beta, scales, not_last, gates, before, after,
                            EARLY,
                        )  # fmt: skip
                    else:
                        dq, dk, net, ends, read = with_steep_gates(
                            q, k, values, states, pairs, ByRead, own, beta, scales, not_last, gates, EARLY
                        )
                    if SECOND_KEY:
                        early_reads += tl.sum(p * dp, 1)
                        _add_tile(DP, first_sum, count, row, keys, SUMS, KEY_DIM, dp, later_share)
                    if Bonus is not None:  # q and k are loaded again, as keeping them would spill
                        bonus = tl.load(Bonus + head * KEY_DIM + keys, keys < KEY_DIM, 0.0).to(tl.float32)
                        dq += by_bonus * bonus * load_tile(K, first_key, count, row, keys, HEADS, KEY_DIM)
                        dk += by_bonus * bonus * load_tile(Q, first_key, count, row, keys, HEADS, KEY_DIM)
                    if later_share:
                        dq += load_last(DQ, DP if PAIRED else None, first_sum, count, row, keys, SUMS, KEY_DIM, STEPS)
                        dk += load_written(DK, DB, start, part, count, row, keys, SUMS, KEY_DIM, STEPS)
                    store_last(DQ, DP if PAIRED else None, first_sum, count, row, keys, SUMS, KEY_DIM, STEPS, dq)
                    store_written(DK, DB, start, part, count, row, keys, SUMS, KEY_DIM, STEPS, dk)
                    if PER_HEAD:
                        nets, all_ends, all_kept = nets + net, all_ends + ends, all_kept + kept
                    elif DG is not None:
                        d_gates = sums_from(net, dtype, CHUNK) + (ends + across * kept)[None, :]
                        if EARLY:
                            d_gates -= read
                        gated = count_at(count, row, 0, STEPS)
                        _add_tile(DG, first, gated, row // STEPS, keys, V_HEADS, KEY_DIM, d_gates, later_block)

        if PER_HEAD and DG is not None:
            d_gate = tl.cumsum(nets + early_reads, 0, reverse=True) - early_reads
            d_gate += tl.sum(all_ends) + across * tl.sum(all_kept)
            _add_tile(DG, first, count_at(count, token, 0, STEPS), token // STEPS, 0, V_HEADS, 1, d_gate, later_block)
        tl.debug_barrier()


@Launcher
@triton.jit(do_not_specialize=["count"])
def _sum_parts_kernel(
    Parts, Sum, count, PARTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    first, row, col = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    total = tl.zeros((ROWS, COLS), tl.float32)
    for part in tl.range(PARTS, loop_unroll_factor=4):
        total += load_tile(Parts, first * PARTS + part, count - first, row, col, PARTS, WIDTH)
    store_tile(Sum, first, count - first, row, col, 1, WIDTH, total)


def _summed(x: Tensor | None, parts: int, cols: int) -> Tensor | None:
    """Adds the parts of each key head."""
    if x is None or parts == 1:
        return x
    total, rows = x.new_empty((*x.shape[:2], x.shape[2] // parts, x.shape[3])), 1024 // cols
    count = total.shape[:3].numel()
    _sum_parts_kernel(-(-count // rows), 4, (x, total), (count,), (), (parts, x.shape[3], rows, cols), 1)
    return total


def token_gradients(
    sizes: Sizes, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, variant: Variant,
    offsets: Tensor | None, decays: Tensor | None, carried: Carried, d_out: Tensor, scale: float, needs_g: bool,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """The gradients of q, k, g, beta and the variant's tensors. That of v is completed in `carried`."""
    group = sizes.v_heads // (sizes.heads or 1) or 1
    parts = group // max(n for n in range(1, _MOST_IN_TURN + 1) if group % n == 0)
    empty = q.new_empty if v.numel() else q.new_zeros  # without values, there is no share to write
    dq, dk, dp, db = (
        x if x is None else empty((*x.shape[:2], sizes.heads * parts, sizes.key_dim)) for x in (q, k, *variant[:2])
    )
    dg, d_beta = (x if x is None else empty(x.shape, dtype=x.dtype) for x in (g if needs_g else None, beta))
    programs = sizes.slots * sizes.heads * parts if v.numel() else 0
    pairs = q.new_empty((programs, 2, sizes.chunk, sizes.chunk)) if sizes.per_channel and beta is not None else None
    # Narrower 16-bit tiles were no faster on an H100, where Triton 3.6 made some of them read out of bounds.
    keys, values = (32, 64) if sizes.itemsize == 4 else (64, 128)
    values = min(values, max(keys, block_for(sizes.value_dim)))
    shares = sizes.slots * -(-sizes.value_dim // values) if programs else 2
    sums = Sums([variant.bonus], True, shares)
    if sums.buffer is not None and (offsets is not None or not programs):  # unused slots write nothing
        sums.buffer.zero_()
    given = q, k, v, g, beta, *variant, offsets, decays, *carried[:4], d_out, pairs
    _gradients_kernel(
        programs,
        4,
        (*given, dq, dk, dg, d_beta, dp, db, *sums.grads, sums.buffer),
        (sizes.seq, sizes.sequences, shares),
        (scale,),
        (*sizes.model, parts, sizes.steps, sizes.chunk, keys, values),
    )
    dq, dk, dp, db = (_summed(x, parts, sizes.key_block) for x in (dq, dk, dp, db))
    return dq, dk, dg, d_beta, dp, db, None if sums.buffer is None else sums.finish()[0]
