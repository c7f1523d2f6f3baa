# mypy: allow-untyped-defs, allow-incomplete-defs
"""Carries the layer, or its gradient, from block to block. A program holds one head's Wᵀ, and Pᵀ or z, in registers.

Tiles have a column for each token here. The layer is then the left operand of its products, which Hopper's matrix units
take straight from registers.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.common.accumulators import transposed_sums
from popcorn.impls.triton.fast_weights.errors import (
    back_through_gradient,
    back_through_norm,
    cancelled_means,
    effective,
    standardise,
)
from popcorn.impls.triton.fast_weights.shares import (
    BLOCK_KEPT,
    BLOCK_OF_MEMORY,
    BLOCK_OF_MOMENTUM,
    BLOCK_WRITTEN,
    OF_MEMORY,
    OF_MOMENTUM,
    block_writes,
    row_at,
)
from popcorn.impls.triton.fast_weights.spans import (
    load_channels,
    load_rows,
    put_norm_gradients,
    rows_at,
    store_rows,
)
from popcorn.impls.triton.recurrences.tiles import find_sequence, load_tile, product, store_tile


@triton.jit
def _load_layer(State, DIM: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr):
    """Wᵀ, and beside it Pᵀ, which starts at zero, or z."""
    memory, other = tl.zeros((WIDTH, WIDTH), tl.float32), tl.zeros((WIDTH, WIDTH if MOMENTUM else 1), tl.float32)
    if State is not None:
        first, channel = tl.program_id(0).to(tl.int64) * (DIM + 1 - MOMENTUM), tl.arange(0, WIDTH)
        memory = load_tile(State, first, DIM, channel[None, :], channel[:, None], 1, DIM).to(tl.float32)
        if not MOMENTUM:
            other = load_channels(State, first + DIM, DIM, WIDTH)[:, None]
    return memory, other


@triton.jit
def _store_layer(State, memory, other, DIM: tl.constexpr, MOMENTUM: tl.constexpr):
    if State is not None:
        first, channel = tl.program_id(0).to(tl.int64) * (DIM + 1 - MOMENTUM), tl.arange(0, memory.shape[0])
        store_tile(State, first, DIM, channel[None, :], channel[:, None], 1, DIM, memory)
        if not MOMENTUM:
            tl.store(State + (first + DIM) * DIM + channel[:, None], other, channel[:, None] < DIM)


@triton.jit
def _keep(Memories, Others, place, memory, other):
    tl.store(rows_at(Memories, place * memory.shape[0], memory.shape[0], memory.shape[1]), memory)
    tl.store(rows_at(Others, place * other.shape[0], other.shape[0], other.shape[1]), other)


@triton.jit
def _block(block, first, count, HEADS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    """A block's rows in its span, the row of its first token in [tokens, HEADS, ...], and its number of tokens."""
    return block * TILE + tl.arange(0, TILE), first + block * (SIZE * HEADS), tl.minimum(count - block * SIZE, SIZE)


@triton.jit
def _block_shares(Rates, place, row, start, SPAN: tl.constexpr):
    """a, b, d and e of the block that has these rows from `start` on."""
    of_memory = tl.load(row_at(Rates, place, BLOCK_OF_MEMORY, SPAN) + start)
    of_momentum = tl.load(row_at(Rates, place, BLOCK_OF_MOMENTUM, SPAN) + start)
    written = tl.load(row_at(Rates, place, BLOCK_WRITTEN, SPAN) + row)[None, :]
    return of_memory, of_momentum, written, tl.load(row_at(Rates, place, BLOCK_KEPT, SPAN) + start)


@triton.jit
def _fed_back(x, k, onto, MOMENTUM: tl.constexpr):
    """x @ k + onto, for a float32 x whose errors return through u.

    With momentum, u does not shrink as the layer grows. A run of like tokens can then magnify a rounding thousands of
    times, so the part of x that 16 bits lose is multiplied too.
    """
    rounded = x.to(k.dtype)
    onto = product(rounded, k, onto)
    if MOMENTUM and k.dtype != tl.float32:
        onto = product((x - rounded).to(k.dtype), k, onto)
    return onto


@Launcher
@triton.jit(do_not_specialize=["seq"])
def forward_kernel(
    K, V, W, B, Rates, Offsets, First, Last, U, Memories, Others, seq, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Finds u, and the layer that each span starts from. First and Last may be None."""
    operand: tl.constexpr = U.dtype.element_ty
    TOKENS: tl.constexpr = SPAN // TILE * SIZE
    head, token = tl.program_id(0) % HEADS, tl.arange(0, TILE)
    start, length, first_slot = find_sequence(Offsets, tl.program_id(0) // HEADS, seq, TOKENS)
    w, b = load_channels(W, head, DIM, WIDTH)[:, None], load_channels(B, head, DIM, WIDTH)[:, None]
    memory, other = _load_layer(First, DIM, MOMENTUM, WIDTH)
    for span in tl.range(tl.cdiv(length, TOKENS), num_stages=STAGES):
        first, count = (start + span * TOKENS) * HEADS + head, length - span * TOKENS
        place = (first_slot + span) * HEADS + head
        _keep(Memories, Others, place, memory, other)
        for block in tl.static_range(SPAN // TILE):
            row, own, left = _block(block, first, count, HEADS, SIZE, TILE)
            k = load_rows(K, own, left, token, HEADS, DIM, WIDTH).to(operand)
            v = load_rows(V, own, left, token, HEADS, DIM, WIDTH).to(operand)
            writes = block_writes(Rates, place, first, count, row, HEADS, SIZE, MOMENTUM, TILE, SPAN)[None, :]
            offset = transposed_sums(k, transposed_sums(v, None, -1)) + b
            x = _fed_back(memory, tl.trans(k), None, MOMENTUM)
            normed, inverse = standardise(x if MOMENTUM else x + other, eps, DIM, 0)
            e = w * (w * normed + offset)
            level, slope = cancelled_means(e, normed, DIM, 0)
            u = back_through_norm(e, normed, inverse, level, slope, DIM, 0, MOMENTUM)
            if MOMENTUM:
                of_memory, of_momentum, written, kept = _block_shares(Rates, place, row, block * TILE, SPAN)
                memory = memory * of_memory + other * of_momentum
                other = _fed_back(u * written, k, other * kept, MOMENTUM)
            else:
                other += tl.sum(u * writes, 1)[:, None]
            memory = _fed_back(u * writes, k, memory, MOMENTUM)
            tl.store(rows_at(U, place * SPAN + block * TILE, TILE, WIDTH), tl.trans(u))
    _store_layer(Last, memory, other, DIM, MOMENTUM)


@Launcher
@triton.jit(do_not_specialize=["seq", "slots"])
def backward_kernel(
    Q, K, W, Rates, Offsets, First, Normed, Misses, Moments, DY, DLast, DMemories, DOthers, DX, DV, DFirst, Parts,
    seq, slots, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Finds the gradients of x and v, and of the layer that each span leaves.

    DX comes with the part of u's gradient that is from the span's own y.
    """
    operand: tl.constexpr = DX.dtype.element_ty
    TOKENS: tl.constexpr = SPAN // TILE * SIZE
    head, token = tl.program_id(0) % HEADS, tl.arange(0, TILE)
    start, length, first_slot = find_sequence(Offsets, tl.program_id(0) // HEADS, seq, TOKENS)
    w, spans = load_channels(W, head, DIM, WIDTH)[:, None], tl.cdiv(length, TOKENS)
    d_memory, d_other = _load_layer(DLast, DIM, MOMENTUM, WIDTH)
    if DLast is not None:
        d_memory, d_other = effective(d_memory, First, DIM, 0, MOMENTUM), effective(d_other, First, DIM, 0, MOMENTUM)
    dw, db = tl.zeros((WIDTH, TILE), tl.float32), tl.zeros((WIDTH, TILE), tl.float32)
    for done in tl.range(spans, num_stages=STAGES):
        span = spans - 1 - done
        first, count = (start + span * TOKENS) * HEADS + head, length - span * TOKENS
        place = (first_slot + span) * HEADS + head
        _keep(DMemories, DOthers, place, d_memory, d_other)
        for block in tl.static_range(SPAN // TILE - 1, -1, -1):
            row, own, left = _block(block, first, count, HEADS, SIZE, TILE)
            k, at = load_rows(K, own, left, token, HEADS, DIM, WIDTH).to(operand), place * SPAN + block * TILE
            writes = block_writes(Rates, place, first, count, row, HEADS, SIZE, MOMENTUM, TILE, SPAN)[None, :]
            normed = transposed_sums(tl.load(rows_at(Normed, at, TILE, WIDTH)))
            misses = transposed_sums(tl.load(rows_at(Misses, at, TILE, WIDTH)))
            Own = Moments + place * (3 * SPAN) + row
            inverse, level, slope = (
                tl.load(Own)[None, :],
                tl.load(Own + SPAN)[None, :],
                tl.load(Own + 2 * SPAN)[None, :],
            )
            du = product(d_memory.to(operand), tl.trans(k))
            if MOMENTUM:
                of_memory, of_momentum, written, kept = _block_shares(Rates, place, row, block * TILE, SPAN)
                du = du * writes + product(d_other.to(operand), tl.trans(k)) * written
            else:
                du = (du + d_other) * writes
            du = transposed_sums(tl.load(rows_at(DX, at, TILE, WIDTH)), du)
            de, dx = back_through_gradient(du, normed, w * misses, inverse, level, slope, w, DIM, MOMENTUM)
            if MOMENTUM:
                d_memory, d_other = d_memory * of_memory, d_other * kept + d_memory * of_momentum
            else:
                d_other += tl.sum(dx, 1)[:, None]
            d_memory = product(dx.to(operand), k, d_memory)
            dw, db = dw + de * (w * normed + misses), db + w * de
            tl.store(rows_at(DX, at, TILE, WIDTH), tl.trans(dx))
            store_rows(DV, own, left, token, HEADS, DIM, tl.trans(-w * de))
        for block in tl.static_range(SPAN // TILE):
            row, own, left = _block(block, first, count, HEADS, SIZE, TILE)
            q = load_rows(Q, own, left, token, HEADS, DIM, WIDTH).to(operand)
            dy = transposed_sums(tl.load(rows_at(DY, place * SPAN + block * TILE, TILE, WIDTH)))
            if MOMENTUM:
                reads = tl.load(row_at(Rates, place, OF_MOMENTUM, SPAN) + row)[None, :]
                d_other = product((dy * reads).to(operand), q, d_other)
                dy *= tl.load(row_at(Rates, place, OF_MEMORY, SPAN) + row)[None, :]
            else:
                d_other += tl.sum(dy, 1)[:, None]
            d_memory = product((dy * scale).to(operand), q, d_memory)
    _store_layer(DFirst, d_memory, d_other, DIM, MOMENTUM)
    put_norm_gradients(Parts, slots + tl.program_id(0) // HEADS, head, tl.sum(dw, 1), tl.sum(db, 1), HEADS, DIM)
