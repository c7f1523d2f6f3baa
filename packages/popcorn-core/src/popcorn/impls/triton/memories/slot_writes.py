# mypy: allow-untyped-defs, allow-incomplete-defs
"""What a chunk writes to the slots, and the gradients of all that goes into that: k, v, s and the gates.

As for gated linear attention, a gate's gradient is what the tokens from it on read less what they wrote (`net`), plus
all that the chunk wrote to its last state or kept of its first. A token's product with itself and the last token's
write pass no gate, so they are left out and not left to cancel. Terms that must cancel use the operands as rounded.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.memories.slot_tiles import (
    gate_errors,
    load_halves,
    load_slots,
    match,
    own_chunk,
    put_sums,
    state_tile,
)
from popcorn.impls.triton.recurrences.decay import (
    channel_decays,
    channel_gates,
    from_middles,
    half_sums,
    is_mild,
    split_decays,
    sums_from,
)
from popcorn.impls.triton.recurrences.tiles import load_tile, narrowed, product, store_tile, widened


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def write_kernel(
    K, V, S, G, Offsets, Keys, Values, Decays, Halves, seq, sequences,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    chunk = own_chunk(Offsets, seq, sequences, HEADS, CHUNK)
    if chunk[1] <= 0:
        return
    s, slot = load_slots(S, chunk, HEADS, SLOTS, CHUNK, BLOCK), tl.arange(0, BLOCK)
    g = load_slots(G, chunk, HEADS, SLOTS, CHUNK, BLOCK)
    gates = channel_gates(g, K.dtype.element_ty)
    first_half, second_half = half_sums(gates, CHUNK)
    closed, whole = s * channel_decays(gates, CHUNK)[1], first_half + second_half
    if K.dtype.element_ty == tl.float16:
        errors = gate_errors(g, gates)
        closed, whole = closed * channel_decays(errors, CHUNK)[1], whole + tl.sum(errors.to(tl.float32), 0)
    put_sums(K, Keys, closed, chunk, HEADS, SLOTS, KEY_DIM)
    put_sums(V, Values, closed.to(V.dtype.element_ty), chunk, HEADS, SLOTS, VALUE_DIM)
    tl.store(Decays + chunk[2] * SLOTS + slot, tl.exp2(whole), slot < SLOTS)
    tl.store(Halves + chunk[2] * (2 * SLOTS) + slot, first_half, slot < SLOTS)
    tl.store(Halves + chunk[2] * (2 * SLOTS) + SLOTS + slot, second_half, slot < SLOTS)


@triton.jit
def _through_state(
    X, Y, Mixes, State, DState, DY, closed, to_state, kept, chunk,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Stores the gradient of Y. Adds the products of the last state's gradient with Y, and with the first state."""
    CHUNK: tl.constexpr = closed.shape[0]
    row, col = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    mixes = load_tile(Mixes, chunk[0], chunk[1], row, col, HEADS, CHUNK)
    for block in range(0, DIM, CHUNK):
        x = load_tile(X, chunk[0], chunk[1], row, block + col, HEADS, DIM)
        y = load_tile(Y, chunk[0], chunk[1], row, block + col, HEADS, DIM)
        at, inside = state_tile(chunk, block + col, SLOTS, DIM, closed.shape[1])
        d_state = tl.load(DState + at, inside, 0.0)
        kept = product(tl.load(State + at, inside, 0.0), tl.trans(d_state), kept)
        to_state = product(y, tl.trans(d_state), to_state)
        dy = product(tl.trans(mixes), x, product(closed, d_state))
        store_tile(DY, chunk[0], chunk[1], row, block + col, HEADS, DIM, dy)
    return to_state, kept


@triton.jit
def _through_reads(
    X, Y, State, Weights, S, G, first_half, second_half, ds, net, chunk,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Adds what the chunk's own tokens read on one side."""
    CHUNK: tl.constexpr = ds.shape[0]
    BLOCK: tl.constexpr = ds.shape[1]
    dtype: tl.constexpr = X.dtype.element_ty
    gates = channel_gates(load_slots(G, chunk, HEADS, SLOTS, CHUNK, BLOCK), dtype)
    s, weights = (
        load_slots(S, chunk, HEADS, SLOTS, CHUNK, BLOCK),
        load_slots(Weights, chunk, HEADS, SLOTS, CHUNK, BLOCK),
    )
    earlier, own, matches = match(X, Y, State, None, chunk, HEADS, SLOTS, DIM, CHUNK, BLOCK)
    ds += own * widened(weights)
    if is_mild(first_half, second_half, dtype):
        exponent = from_middles(gates, CHUNK // 2, CHUNK)
        reads = narrowed(widened(weights) * tl.exp2(exponent), dtype)
        early = tl.exp2(-exponent)
        writes = narrowed(widened(s) * early, dtype)
        net += product(earlier, writes, matches * tl.exp2(first_half)[None, :]) * widened(reads)
        part = product(tl.trans(earlier), reads)
        ds, net = ds + part * early, net - part * widened(writes)
    else:
        net += matches * widened(weights) * channel_decays(gates, CHUNK)[0]
        half = tl.full((), CHUNK // 2, tl.int32)
        while half > 0:
            late, early, pairs, half = split_decays(gates, half, dtype, CHUNK)
            reads, writes = narrowed(widened(weights) * late, dtype), narrowed(widened(s) * early, dtype)
            paired = tl.where(pairs, earlier, 0.0)
            part = product(tl.trans(paired), reads)
            ds, net = ds + part * early, net - part * widened(writes)
            net += product(paired, writes) * widened(reads)
    return ds, net


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def write_gradients_kernel(
    Q, K, V, S, G, Offsets, Keys, Values, Halves, DKeys, DValues, Shares, Mixes, DMatches, KeyMixes, DOut,
    DK, DV, DS, DG, seq, sequences,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = Q.dtype.element_ty
    chunk = own_chunk(Offsets, seq, sequences, HEADS, CHUNK)
    if chunk[1] <= 0:
        return
    row, slot = tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK)
    first_half, second_half = load_halves(Halves, chunk, SLOTS, BLOCK)
    to_end = channel_decays(channel_gates(load_slots(G, chunk, HEADS, SLOTS, CHUNK, BLOCK), dtype), CHUNK)[1]
    closed = narrowed(load_slots(S, chunk, HEADS, SLOTS, CHUNK, BLOCK) * to_end, dtype)
    ds, kept = tl.zeros((CHUNK, BLOCK), tl.float32), tl.zeros((BLOCK, BLOCK), tl.float32)
    ds, kept = _through_state(Q, K, KeyMixes, Keys, DKeys, DK, closed, ds, kept, chunk, HEADS, SLOTS, KEY_DIM)
    ds, kept = _through_state(DOut, V, Mixes, Values, DValues, DV, closed, ds, kept, chunk, HEADS, SLOTS, VALUE_DIM)
    net = tl.where(row < chunk[1] - 1, -widened(closed) * ds, 0.0)
    kept = tl.sum(tl.where(slot[:, None] == slot[None, :], kept, 0.0), 0) * tl.exp2(first_half + second_half)
    # The last token's `net` reaches every gate of the chunk.
    net += tl.where(row == chunk[1] - 1, (kept - tl.sum(net, 0))[None, :], 0.0)

    ds, net = _through_reads(
        Q, K, Keys, DMatches, S, G, first_half, second_half, ds * to_end, net, chunk, HEADS, SLOTS, KEY_DIM
    )
    ds, net = _through_reads(
        DOut, V, Values, Shares, S, G, first_half, second_half, ds, net, chunk, HEADS, SLOTS, VALUE_DIM
    )
    store_tile(DS, chunk[0], chunk[1], row, slot[None, :], HEADS, SLOTS, ds)
    store_tile(DG, chunk[0], chunk[1], row, slot[None, :], HEADS, SLOTS, sums_from(net, dtype, CHUNK))
