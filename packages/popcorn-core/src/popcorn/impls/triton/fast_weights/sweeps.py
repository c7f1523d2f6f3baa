# mypy: allow-untyped-defs, allow-incomplete-defs
"""Carries the layer, or its gradient, from block to block. A program holds one head's Wᵀ, and Pᵀ or z, in registers."""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.common.accumulators import transposed_sums
from popcorn.impls.triton.fast_weights.blocks import (
    KEPT,
    OF_MEMORY,
    OF_MOMENTUM,
    WRITTEN,
    columns_at,
    last_of,
    load_channels,
    load_columns,
    load_rows,
    row_at,
    square_at,
    store_columns,
    table_at,
)
from popcorn.impls.triton.fast_weights.errors import back_through_gradient, effective, inner_gradient
from popcorn.impls.triton.recurrences.tiles import find_sequence, product


@triton.jit
def _load_layer(State, owner, DIM: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr):
    """Wᵀ, and beside it Pᵀ, which starts at zero, or z."""
    memory, other = tl.zeros((WIDTH, WIDTH), tl.float32), tl.zeros((WIDTH, WIDTH if MOMENTUM else 1), tl.float32)
    if State is not None:
        first = owner.to(tl.int64) * (DIM + 1 - MOMENTUM)
        memory = load_columns(State, first, DIM, 1, DIM, WIDTH, WIDTH).to(tl.float32)
        if not MOMENTUM:
            other = load_channels(State, first + DIM, DIM, WIDTH)
    return memory, other


@triton.jit
def _store_layer(State, owner, memory, other, DIM: tl.constexpr, MOMENTUM: tl.constexpr):
    if State is not None:
        first = owner.to(tl.int64) * (DIM + 1 - MOMENTUM)
        store_columns(State, first, DIM, 1, DIM, memory)
        if not MOMENTUM:
            store_columns(State, first + DIM, 1, 1, DIM, other)


@triton.jit
def _by_token(Table, row, TILE: tl.constexpr):
    return tl.load(row_at(Table, row, TILE))[None, :]


@triton.jit
def _load_sums(X, place, WIDTH: tl.constexpr, TILE: tl.constexpr):
    rows = X + place * (TILE * WIDTH) + (tl.arange(0, TILE)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    return transposed_sums(tl.load(rows))


@triton.jit
def _step(memory, other, u, k, Table, MOMENTUM: tl.constexpr, TILE: tl.constexpr):
    """The layer after a block."""
    written = u * _by_token(Table, -1, TILE)
    if MOMENTUM:
        memory = memory * last_of(Table, OF_MEMORY, TILE) + other * last_of(Table, OF_MOMENTUM, TILE)
        other = product((u * _by_token(Table, WRITTEN, TILE)).to(k.dtype), k, other * last_of(Table, KEPT, TILE))
    else:
        other += tl.sum(written, 1)[:, None]
    return product(written.to(k.dtype), k, memory), other


@Launcher
@triton.jit(do_not_specialize=["seq"])
def forward_kernel(
    Q, K, V, W, B, Shares, Scores, Offsets, First, Last, X, Y, seq, scale, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """First, Last and X may each be None."""
    operand: tl.constexpr = Scores.dtype.element_ty
    owner, head = tl.program_id(0), tl.program_id(0) % HEADS
    start, length, first_slot = find_sequence(Offsets, owner // HEADS, seq, SIZE)
    w, b = load_channels(W, head, DIM, WIDTH), load_channels(B, head, DIM, WIDTH)
    memory, other = _load_layer(First, owner, DIM, MOMENTUM, WIDTH)
    for block in tl.range(tl.cdiv(length, SIZE), num_stages=STAGES):
        first, count = (start + block * SIZE) * HEADS + head, tl.minimum(length - block * SIZE, SIZE)
        place = (first_slot + block) * HEADS + head
        Table = table_at(Shares, place, MOMENTUM, TILE)
        q = load_rows(Q, first, count, HEADS, DIM, WIDTH, TILE).to(operand)
        k = load_rows(K, first, count, HEADS, DIM, WIDTH, TILE).to(operand)
        v = load_rows(V, first, count, HEADS, DIM, WIDTH, TILE).to(operand)
        scores = tl.load(square_at(Scores, place * (TILE * TILE), TILE))

        rounded, target = memory.to(operand), transposed_sums(k, transposed_sums(v), -1)
        x, y = product(rounded, tl.trans(k)), product(rounded, tl.trans(q))
        if MOMENTUM:
            y *= _by_token(Table, OF_MEMORY, TILE)
            y += product(other.to(operand), tl.trans(q)) * _by_token(Table, OF_MOMENTUM, TILE)
        else:
            x, y = x + other, y * scale + other
        u = inner_gradient(x, target, w, b, eps, DIM, MOMENTUM)[0]
        y = product(u.to(operand), tl.trans(scores), y)
        memory, other = _step(memory, other, u, k, Table, MOMENTUM, TILE)
        tl.store(columns_at(Y, place, WIDTH, TILE), y)
        if X is not None:
            tl.store(columns_at(X, place, WIDTH, TILE), x)
    _store_layer(Last, owner, memory, other, DIM, MOMENTUM)


@triton.jit
def state_at(States, place, part, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr):
    """The addresses of a block's Wᵀ, or of its Pᵀ as part 1."""
    return square_at(States, (place * (1 + MOMENTUM) + part) * (WIDTH * WIDTH), WIDTH)


@triton.jit
def _keep(States, place, memory, other, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr):
    tl.store(state_at(States, place, 0, MOMENTUM, WIDTH), memory)
    if MOMENTUM:
        tl.store(state_at(States, place, 1, MOMENTUM, WIDTH), other)


@Launcher
@triton.jit(do_not_specialize=["seq", "each_way"])
def backward_kernel(
    Q, K, W, Shares, Scores, Offsets, First, U, Normed, E, Moments, DY, DLast, States, DStates, DBiases, DU, DFirst,
    seq, each_way, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Half of the programs find the gradient of the layer that each block leaves, and the others the one it finds."""
    operand: tl.constexpr = Scores.dtype.element_ty
    owner, head = tl.program_id(0) % each_way, tl.program_id(0) % HEADS
    start, length, first_slot = find_sequence(Offsets, owner // HEADS, seq, SIZE)
    blocks = tl.cdiv(length, SIZE)
    if tl.program_id(0) < each_way:
        w = load_channels(W, head, DIM, WIDTH)
        d_memory, d_other = _load_layer(DLast, owner, DIM, MOMENTUM, WIDTH)
        if DLast is not None:
            d_memory, d_other = effective(d_memory, First, DIM, MOMENTUM), effective(d_other, First, DIM, MOMENTUM)
        for done in tl.range(blocks, num_stages=STAGES):
            block = blocks - 1 - done
            first, count = (start + block * SIZE) * HEADS + head, tl.minimum(length - block * SIZE, SIZE)
            place = (first_slot + block) * HEADS + head
            Table, Own = table_at(Shares, place, MOMENTUM, TILE), Moments + place * (3 * TILE) + tl.arange(0, TILE)
            q = load_rows(Q, first, count, HEADS, DIM, WIDTH, TILE).to(operand)
            k = load_rows(K, first, count, HEADS, DIM, WIDTH, TILE).to(operand)
            scores = tl.load(square_at(Scores, place * (TILE * TILE), TILE))
            dy = _load_sums(DY, place, WIDTH, TILE)
            normed, e = _load_sums(Normed, place, WIDTH, TILE), _load_sums(E, place, WIDTH, TILE)
            inverse, level, slope = (
                tl.load(Own)[None, :],
                tl.load(Own + TILE)[None, :],
                tl.load(Own + 2 * TILE)[None, :],
            )

            _keep(DStates, place, d_memory, d_other, MOMENTUM, WIDTH)
            du = product(d_memory.to(operand), tl.trans(k))
            if MOMENTUM:
                du *= _by_token(Table, -1, TILE)
                du += product(d_other.to(operand), tl.trans(k)) * _by_token(Table, WRITTEN, TILE)
            else:
                tl.store(columns_at(DBiases, place, WIDTH, 1), d_other)
                du = (du + d_other) * _by_token(Table, -1, TILE)
            du = product(dy.to(operand), scores, du)
            tl.store(columns_at(DU, place, WIDTH, TILE), du)
            dx = back_through_gradient(du, normed, e, inverse, level, slope, w, DIM, MOMENTUM)[1]
            if MOMENTUM:
                d_other = d_other * last_of(Table, KEPT, TILE) + d_memory * last_of(Table, OF_MOMENTUM, TILE)
                d_other = product((dy * _by_token(Table, OF_MOMENTUM, TILE)).to(operand), q, d_other)
                d_memory *= last_of(Table, OF_MEMORY, TILE)
                d_read = dy * _by_token(Table, OF_MEMORY, TILE)
            else:
                d_other += tl.sum(dy + dx, 1)[:, None]
                d_read = dy * scale
            d_memory = product(dx.to(operand), k, product(d_read.to(operand), q, d_memory))
        _store_layer(DFirst, owner, d_memory, d_other, DIM, MOMENTUM)
    else:
        memory, other = _load_layer(First, owner, DIM, MOMENTUM, WIDTH)
        for block in tl.range(blocks, num_stages=STAGES):
            first, count = (start + block * SIZE) * HEADS + head, tl.minimum(length - block * SIZE, SIZE)
            place = (first_slot + block) * HEADS + head
            k = load_rows(K, first, count, HEADS, DIM, WIDTH, TILE).to(operand)
            u = tl.load(columns_at(U, place, WIDTH, TILE)).to(tl.float32)
            _keep(States, place, memory, other, MOMENTUM, WIDTH)
            memory, other = _step(memory, other, u, k, table_at(Shares, place, MOMENTUM, TILE), MOMENTUM, TILE)
