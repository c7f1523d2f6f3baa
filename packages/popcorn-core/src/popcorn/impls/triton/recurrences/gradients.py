# mypy: allow-untyped-defs, allow-incomplete-defs
"""The gradients of a chunk's tokens, given its first state and the gradient of its last."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import block_for
from popcorn.impls.triton.recurrences.decay import HEAD_ROWS, channel_gates, is_mild, pair_decays, sums_from
from popcorn.impls.triton.recurrences.key_gradients import with_head_gates, with_mild_gates, with_steep_gates
from popcorn.impls.triton.recurrences.sizes import Sizes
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
@triton.jit(do_not_specialize=["seq", "sequences"])
def _gradients_kernel(
    Q, K, G, Beta, Offsets, Decays, States, DStates, Y, DOut, Pairs, DQ, DK, DV, DG, DBeta,
    seq, sequences, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """DV comes with dU, the gradient of U = β Y, and is left with β dU.

    Each block of values of each value head adds a share to the other gradients. A program takes all the shares of one
    key head in turn, so that it can sum them in place.
    """
    dtype: tl.constexpr = Q.dtype.element_ty
    GROUP: tl.constexpr = V_HEADS // HEADS
    BLOCKS: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    DELTA: tl.constexpr = Beta is not None
    PER_HEAD: tl.constexpr = G is not None and not PER_CHANNEL
    program = tl.program_id(0).to(tl.int64)
    start, count = find_chunk(Offsets, tl.program_id(0) // HEADS, seq, sequences, CHUNK)
    if count <= 0:
        return
    token, first_key = tl.arange(0, CHUNK), start * HEADS + tl.program_id(0) % HEADS
    row, col = token[:, None], token[None, :]
    not_last = tl.where((row if PER_CHANNEL else token) < count - 1, 1.0, 0.0)
    if PER_CHANNEL:  # these two tiles go through memory, which frees their registers
        ByQuery = Pairs + program * ((1 + DELTA) * CHUNK * CHUNK) + col + row.to(tl.int64) * CHUNK
        ByRead = ByQuery + CHUNK * CHUNK if DELTA else None

    for share in tl.range(GROUP * BLOCKS, disable_licm=True):
        first, place = first_key * GROUP + share // BLOCKS, program * GROUP + share // BLOCKS
        value = share % BLOCKS * VALUES + tl.arange(0, VALUES)[None, :]
        later_share, later_block = GROUP * BLOCKS > 1 and share > 0, BLOCKS > 1 and share % BLOCKS > 0
        beta, from_start, to_end, weights = 1.0, 1.0, 1.0, 1.0
        if DELTA:
            rates = load_tile(Beta, first, count, token, 0, V_HEADS, 1).to(tl.float32)
            beta = rates[:, None]
        if PER_HEAD:
            Own = Decays + place * HEAD_ROWS * CHUNK
            from_start, to_end, across = tl.load(Own + row), tl.load(Own + CHUNK + row), tl.load(Own + 4 * CHUNK)
            coarse, fine = tl.load(Own + 2 * CHUNK + token), tl.load(Own + 3 * CHUNK + token)
            nets, all_ends, all_kept = tl.zeros_like(fine), tl.zeros_like(fine), tl.zeros((KEYS,), tl.float32)
        d_out = load_tile(DOut, first, count, row, value, V_HEADS, VALUE_DIM)
        y = load_tile(Y, first, count, row, value, V_HEADS, VALUE_DIM)
        du = load_tile(DV, first, count, row, value, V_HEADS, VALUE_DIM)

        if PER_HEAD:
            weights = pair_decays(coarse, fine, dtype)
        by_query, by_read = product(d_out, tl.trans(y)), None
        own = scale * beta * _diagonal(by_query)[:, None]
        if DELTA:
            by_read, weights = product(du, tl.trans(y)), weights * rates[None, :]
            store_tile(DV, first, count, row, value, V_HEADS, VALUE_DIM, du * beta)
            _add_tile(DBeta, first, count, token, 0, V_HEADS, 1, _diagonal(by_read), later_block)
            by_read = tl.where(row > col, -beta * weights * by_read, 0.0).to(dtype)
        by_query = tl.where(row > col, scale * weights * by_query, 0.0).to(dtype)
        if PER_CHANNEL:
            tl.store(ByQuery, by_query)
            if DELTA:
                tl.store(ByRead, by_read)
            tl.debug_barrier()

        for block in tl.range(0, KEY_DIM, KEYS, num_stages=1, disable_licm=True):
            key = block + tl.arange(0, KEYS)
            state = load_tile(States, place * KEY_DIM, KEY_DIM, key[:, None], value, 1, VALUE_DIM)
            d_state = load_tile(DStates, place * KEY_DIM, KEY_DIM, key[:, None], value, 1, VALUE_DIM)
            q = load_tile(Q, first_key, count, row, key[None, :], HEADS, KEY_DIM)
            k = load_tile(K, first_key, count, row, key[None, :], HEADS, KEY_DIM)
            if PER_CHANNEL:
                gates = channel_gates(load_tile(G, first, count, row, key[None, :], V_HEADS, KEY_DIM), dtype)
                Own, inside = Decays + place * 3 * KEY_DIM + key, key < KEY_DIM
                across = tl.load(Own, inside, 0.0)
                before, after = tl.load(Own + KEY_DIM, inside, 0.0), tl.load(Own + 2 * KEY_DIM, inside, 0.0)
            values, states = (d_out, y, du), (tl.trans(state), tl.trans(d_state))
            kept = _diagonal(product(state, tl.trans(d_state)))
            if PER_CHANNEL:
                if is_mild(before, after, dtype):
                    dq, dk, net, ends = with_mild_gates(
                        q, k, values, states, ByQuery, ByRead, own, beta, scale, not_last, gates, before, after
                    )
                else:
                    dq, dk, net, ends = with_steep_gates(
                        q, k, values, states, ByQuery, ByRead, own, beta, scale, not_last, gates
                    )
            else:
                dq, dk, net, ends = with_head_gates(
                    q, k, values, states, by_query, by_read, own, beta, scale, not_last, from_start, to_end
                )
            if later_share:
                dq += load_tile(DQ, first_key, count, row, key[None, :], HEADS, KEY_DIM)
                dk += load_tile(DK, first_key, count, row, key[None, :], HEADS, KEY_DIM)
            store_tile(DQ, first_key, count, row, key[None, :], HEADS, KEY_DIM, dq)
            store_tile(DK, first_key, count, row, key[None, :], HEADS, KEY_DIM, dk)
            if PER_HEAD:
                nets, all_ends, all_kept = nets + net, all_ends + ends, all_kept + kept
            elif DG is not None:
                d_gates = sums_from(net, dtype, CHUNK) + (ends + across * kept)[None, :]
                _add_tile(DG, first, count, row, key[None, :], V_HEADS, KEY_DIM, d_gates, later_block)

        if PER_HEAD and DG is not None:
            d_gate = tl.cumsum(nets, 0, reverse=True) + (tl.sum(all_ends) + across * tl.sum(all_kept))
            _add_tile(DG, first, count, token, 0, V_HEADS, 1, d_gate, later_block)
        tl.debug_barrier()


def token_gradients(
    sizes: Sizes, q: Tensor, k: Tensor, g: Tensor | None, beta: Tensor | None, offsets: Tensor | None,
    decays: Tensor | None, states: Tensor, d_states: Tensor, y: Tensor, d_out: Tensor, du: Tensor, scale: float,
    needs_g: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    """The gradients of q, k, v, g and beta. That of v takes the place of `du`."""
    empty = torch.empty_like if y.numel() else torch.zeros_like  # without values, there is no share to write
    dq, dk = empty(q), empty(k)
    dg, d_beta = empty(g) if g is not None and needs_g else None, None if beta is None else empty(beta)
    programs, delta = sizes.slots * sizes.heads if y.numel() else 0, beta is not None
    pairs = q.new_empty((programs, 1 + delta, sizes.chunk, sizes.chunk)) if sizes.per_channel else None
    # Narrower 16-bit tiles were no faster on an H100, where Triton 3.6 made some of them read out of bounds.
    keys, values = (32, 64) if sizes.itemsize == 4 else (64, 128)
    _gradients_kernel(
        programs,
        4,
        (q, k, g, beta, offsets, decays, states, d_states, y, d_out, pairs, dq, dk, du, dg, d_beta),
        (sizes.seq, sizes.sequences),
        (scale,),
        (*sizes.model, sizes.chunk, keys, min(values, max(keys, block_for(sizes.value_dim)))),
    )
    return dq, dk, du, dg, d_beta
