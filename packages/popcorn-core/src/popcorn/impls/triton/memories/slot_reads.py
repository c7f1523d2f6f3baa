# mypy: allow-untyped-defs, allow-incomplete-defs
"""A token matches q with the slots' keys, takes a softmax, and mixes the slots' values.

The gradient of q is the same three steps with the sides swapped: match that of o with the values, go back through the
softmax, and mix the keys. Both give a `weight` to each slot, and through those a share of the mix to each token's y.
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
    split_product,
    state_tile,
)
from popcorn.impls.triton.recurrences.decay import channel_decays, channel_gates, from_middles, is_mild, split_decays
from popcorn.impls.triton.recurrences.tiles import load_tile, product, store_tile


@triton.jit
def _weigh(matches, Weights, Shares, chunk, scale, HEADS: tl.constexpr, SLOTS: tl.constexpr):
    """The softmax of scale · matches. Given Shares, which is that softmax, it takes a gradient back through it."""
    row, slot = tl.arange(0, matches.shape[0])[:, None], tl.arange(0, matches.shape[1])[None, :]
    if Shares is None:
        logits = tl.where(slot < SLOTS, matches * (scale * 1.4426950408889634), -float("inf"))
        weights = tl.exp2(logits - tl.max(logits, 1)[:, None])
        weights *= (1 / tl.sum(weights, 1))[:, None]
    else:
        shares = load_tile(Shares, chunk[0], chunk[1], row, slot, HEADS, SLOTS).to(tl.float32)
        # Rounded shares don't add up to 1, which would spoil the cancellation where one slot has nearly all.
        mean = tl.sum(shares * matches, 1) / tl.maximum(tl.sum(shares, 1), 0.5)
        weights = scale * shares * (matches - mean[:, None])
    if Weights is not None:
        store_tile(Weights, chunk[0], chunk[1], row, slot, HEADS, SLOTS, weights)
    return weights


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def read_kernel(
    X, Y, Mixed, S, G, Offsets, States, MixedStates, Halves, Out, Weights, Mixes, Rounded, Shares, Q, DKeys, DValues,
    seq, sequences, scale,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Forward, (X, Y, Mixed) is (q, k, v). With Shares it is (dO, v, k), and the states' gradients are stored."""
    BACKWARD: tl.constexpr = Shares is not None
    DIM: tl.constexpr = VALUE_DIM if BACKWARD else KEY_DIM
    MIXED_DIM: tl.constexpr = KEY_DIM if BACKWARD else VALUE_DIM
    dtype: tl.constexpr = X.dtype.element_ty
    chunk = own_chunk(Offsets, seq, sequences, HEADS, CHUNK)
    if chunk[1] <= 0:
        return
    row, col = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    s = load_slots(S, chunk, HEADS, SLOTS, CHUNK, BLOCK)
    g = load_slots(G, chunk, HEADS, SLOTS, CHUNK, BLOCK)
    gates, drift = channel_gates(g, dtype), 1.0
    first_half, second_half = load_halves(Halves, chunk, SLOTS, BLOCK)
    earlier, own, matches = match(X, Y, States, Rounded, chunk, HEADS, SLOTS, DIM, CHUNK, BLOCK)
    if dtype == tl.float16 and not BACKWARD:  # the gates have more bits than bfloat16, but no more than float16
        drift = channel_decays(gate_errors(g, gates), CHUNK)[0]
        s /= drift

    if is_mild(first_half, second_half, dtype):
        exponent, to_middle = from_middles(gates, CHUNK // 2, CHUNK), tl.exp2(first_half)[None, :]
        late, writes = tl.exp2(exponent), s * tl.exp2(-exponent)
        matches = tl.fma(matches, to_middle, own * writes)
        matches = split_product(earlier, writes.to(earlier.dtype), matches, dtype)
        reads = _weigh(matches * late * drift, Weights, Shares, chunk, scale, HEADS, SLOTS) * late * drift
        mixes = tl.where(row >= col, product(reads.to(dtype), tl.trans(writes.to(dtype))), 0.0).to(dtype)
        opened, opening = (reads * to_middle).to(dtype), late * to_middle
    else:
        matches = matches * channel_decays(gates, CHUNK)[0] + own * s
        half = tl.full((), CHUNK // 2, tl.int32)
        while half > 0:
            later, early, pairs, half = split_decays(gates, half, dtype, CHUNK)
            matches += later * split_product(tl.where(pairs, earlier, 0.0), (s * early).to(earlier.dtype), None, dtype)
        weights = _weigh(matches * drift, Weights, Shares, chunk, scale, HEADS, SLOTS) * drift
        mixes = tl.where(row == col, tl.sum(weights * s, 1)[:, None], 0.0).to(dtype)
        half = tl.full((), CHUNK // 2, tl.int32)
        while half > 0:
            later, early, pairs, half = split_decays(gates, half, dtype, CHUNK)
            part = product((weights * later).to(dtype), tl.trans((s * early).to(dtype)))
            mixes = tl.where(pairs & (row > col), part.to(dtype), mixes)
        opening = channel_decays(gates, CHUNK)[0]
        opened = (weights * opening).to(dtype)

    if BACKWARD:
        shares = (load_slots(Shares, chunk, HEADS, SLOTS, CHUNK, BLOCK) * opening).to(dtype)
        put_sums(X, DValues, shares, chunk, HEADS, SLOTS, VALUE_DIM)
        put_sums(Q, DKeys, opened, chunk, HEADS, SLOTS, KEY_DIM)
    if Mixes is not None:
        store_tile(Mixes, chunk[0], chunk[1], row, col, HEADS, CHUNK, mixes)
    for block in range(0, MIXED_DIM, CHUNK):
        y = load_tile(Mixed, chunk[0], chunk[1], row, block + col, HEADS, MIXED_DIM)
        at, inside = state_tile(chunk, block + col, SLOTS, MIXED_DIM, BLOCK)
        state = tl.load(MixedStates + at, inside, 0.0)
        store_tile(
            Out, chunk[0], chunk[1], row, block + col, HEADS, MIXED_DIM, product(mixes, y, product(opened, state))
        )
