# mypy: allow-untyped-defs, allow-incomplete-defs
"""The gradients of a chunk's tokens, given its first state and the gradient of its last."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import block_for
from popcorn.impls.triton.common.tiles import Sums, put_share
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
from popcorn.impls.triton.recurrences.sizes import PLAIN, Sizes, Variant
from popcorn.impls.triton.recurrences.tiles import find_chunk, load_tile, product, store_tile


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
    Q, K, G, Beta, P, B, Bonus, Offsets, Decays, States, DStates, V, Y, DOut, DU, Pairs,
    DQ, DK, DG, DBeta, DP, DB, DBonus, BonusShares, seq, sequences, shares, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, STEPS: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """DU comes with the gradient of U = β Y, and is left with β times that, the gradient of v.

    Each block of values of each value head adds a share to the other gradients. A program takes all the shares of one
    key head in turn, so that it can sum them in place.
    """
    dtype: tl.constexpr = Q.dtype.element_ty
    GROUP: tl.constexpr = V_HEADS // HEADS
    BLOCKS: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    DELTA: tl.constexpr = Beta is not None
    PER_HEAD: tl.constexpr = G is not None and not PER_CHANNEL
    PAIRED: tl.constexpr = B is not None
    EARLY: tl.constexpr = PAIRED or Bonus is not None
    SECOND_KEY: tl.constexpr = P is not None and not PAIRED
    program, slot, head = tl.program_id(0).to(tl.int64), tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    start, count = find_chunk(Offsets, slot, seq, sequences, CHUNK // STEPS)
    if count <= 0:
        return
    token, first_key, rows = tl.arange(0, CHUNK), start * HEADS + head, count * STEPS
    row, col = token[:, None], token[None, :]
    not_last = tl.where((row if PER_CHANNEL else token) < rows - 1, 1.0, 0.0)
    scales = tl.where(row % 2 == 0, 1.0, scale) if PAIRED else scale
    if PER_CHANNEL:  # these two tiles go through memory, which frees their registers
        ByQuery = Pairs + program * ((1 + DELTA) * CHUNK * CHUNK) + col + row.to(tl.int64) * CHUNK
        ByRead = ByQuery + CHUNK * CHUNK if DELTA else None

    for share in tl.range(GROUP * BLOCKS, disable_licm=True):
        v_head, place = head * GROUP + share // BLOCKS, program * GROUP + share // BLOCKS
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
        if PER_CHANNEL:
            tl.store(ByQuery, by_query)
            if DELTA:
                tl.store(ByRead, by_read)
            tl.debug_barrier()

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
                            q, k, values, states, ByQuery, ByRead, own, beta, scales, not_last, gates, before, after,
                            EARLY,
                        )  # fmt: skip
                    else:
                        dq, dk, net, ends, read = with_steep_gates(
                            q, k, values, states, ByQuery, ByRead, own, beta, scales, not_last, gates, EARLY
                        )
                    if SECOND_KEY:
                        early_reads += tl.sum(p * dp, 1)
                        _add_tile(DP, first_key, count, row, keys, HEADS, KEY_DIM, dp, later_share)
                    if Bonus is not None:
                        bonus = tl.load(Bonus + head * KEY_DIM + keys, keys < KEY_DIM, 0.0).to(tl.float32)
                        dq, dk, d_bonus = (
                            dq + by_bonus * k * bonus,
                            dk + by_bonus * q * bonus,
                            tl.sum(by_bonus * q * k, 0),
                        )
                        index, part = head * KEY_DIM + key, slot * BLOCKS + share
                        put_share(DBonus, BonusShares, part, shares, HEADS * KEY_DIM, 0, index, d_bonus, key < KEY_DIM)
                    if later_share:
                        dq += load_last(DQ, DP if PAIRED else None, first_key, count, row, keys, HEADS, KEY_DIM, STEPS)
                        dk += load_written(DK, DB, start, head, count, row, keys, HEADS, KEY_DIM, STEPS)
                    store_last(DQ, DP if PAIRED else None, first_key, count, row, keys, HEADS, KEY_DIM, STEPS, dq)
                    store_written(DK, DB, start, head, count, row, keys, HEADS, KEY_DIM, STEPS, dk)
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


def token_gradients(
    sizes: Sizes, q: Tensor, k: Tensor, g: Tensor | None, beta: Tensor | None, offsets: Tensor | None,
    decays: Tensor | None, states: Tensor, d_states: Tensor, y: Tensor, d_out: Tensor, du: Tensor, scale: float,
    needs_g: bool, variant: Variant = PLAIN, v: Tensor | None = None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """The gradients of q, k, v, g and beta, then those of a variant's tensors. That of v takes the place of `du`.

    Paired rows need `v`, and leave `du` as it is.
    """
    empty = torch.empty_like if y.numel() else torch.zeros_like  # without values, there is no share to write
    dq, dk, dg, d_beta, dp, db = (
        x if x is None else empty(x) for x in (q, k, g if needs_g else None, beta, *variant[:2])
    )
    programs, delta = sizes.slots * sizes.heads if y.numel() else 0, beta is not None
    pairs = q.new_empty((programs, 1 + delta, sizes.chunk, sizes.chunk)) if sizes.per_channel else None
    # Narrower 16-bit tiles were no faster on an H100, where Triton 3.6 made some of them read out of bounds.
    keys, values = (32, 64) if sizes.itemsize == 4 else (64, 128)
    values = min(values, max(keys, block_for(sizes.value_dim)))
    shares = sizes.slots * -(-sizes.value_dim // values) if programs else 2
    sums = Sums([variant.bonus], True, shares)
    if sums.buffer is not None and (offsets is not None or not programs):  # unused slots write nothing
        sums.buffer.zero_()
    given = q, k, g, beta, *variant, offsets, decays, states, d_states, v, y, d_out, du, pairs
    _gradients_kernel(
        programs,
        4,
        (*given, dq, dk, dg, d_beta, dp, db, *sums.grads, sums.buffer),
        (sizes.seq, sizes.sequences, shares),
        (scale,),
        (*sizes.model, sizes.steps, sizes.chunk, keys, values),
    )
    d_bonus = None if sums.buffer is None else sums.finish()[0]
    return dq, dk, du, dg, d_beta, *(() if variant is PLAIN else (dp, db, d_bonus))
