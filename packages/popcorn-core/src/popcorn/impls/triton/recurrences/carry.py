# mypy: allow-untyped-defs, allow-incomplete-defs
"""Carries the state, or its gradient, from chunk to chunk: the only part that is sequential.

A program holds some columns of one state in registers. With FLIP it holds them transposed, so that whatever it
computes is the left operand of the next product, which Hopper's matrix units take straight from registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.recurrences.decay import HEAD_ROWS
from popcorn.impls.triton.recurrences.scores import Prepared
from popcorn.impls.triton.recurrences.sizes import Sizes
from popcorn.impls.triton.recurrences.tiles import find_sequence, load_tile, product, store_tile


@triton.jit
def _times(matrix, x, onto, FLIP: tl.constexpr):
    """matrix @ x + onto."""
    x = x.to(matrix.dtype)
    return product(x, tl.trans(matrix), onto) if FLIP else product(matrix, x, onto)


@triton.jit
def _by_row(vector, FLIP: tl.constexpr):
    """A vector with an entry for each row, shaped to broadcast over a tile that may be flipped."""
    return vector[None, :] if FLIP else vector[:, None]


@triton.jit
def _sweep(
    Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, X, Entering, Leaving, Out, States, Found,
    program, seq, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, FLIP: tl.constexpr,
    STAGES: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Forward, X is v and Found gets Y. Backward, X is the gradient of o, and Found gets that of β Y.

    States gets what enters each chunk. Entering, Leaving, Out, States and Found may each be None.
    """
    BLOCKS: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    KEY_HEADS: tl.constexpr = V_HEADS if PER_CHANNEL else HEADS
    PER_HEAD: tl.constexpr = Decays is not None and not PER_CHANNEL
    owner = program // BLOCKS
    v_head = owner % V_HEADS
    start, length, first_slot = find_sequence(Offsets, owner // V_HEADS, seq, CHUNK)
    token, key = tl.arange(0, CHUNK), tl.arange(0, KEYS)
    tokens, keys = _by_row(token, FLIP), _by_row(key, FLIP)
    value = program % BLOCKS * VALUES + tl.arange(0, VALUES)
    values = _by_row(value, not FLIP)
    if Entering is None:
        state = tl.zeros((keys + values).shape, tl.float32)
    else:
        state = load_tile(Entering, owner.to(tl.int64) * KEY_DIM, KEY_DIM, keys, values, 1, VALUE_DIM).to(tl.float32)

    chunks = tl.cdiv(length, CHUNK)
    identity = (token[:, None] == token[None, :]).to(X.dtype.element_ty)
    for step in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - step if BACKWARD else step
        count, place = length - chunk * CHUNK, (first_slot + chunk) * V_HEADS + v_head
        first = (start + chunk * CHUNK) * V_HEADS + v_head
        first_key = (start + chunk * CHUNK) * KEY_HEADS + v_head // (V_HEADS // KEY_HEADS)
        x = load_tile(X, first, count, token[:, None], value[None, :], V_HEADS, VALUE_DIM)
        x = tl.trans(x) if FLIP else x
        writes = load_tile(Writes, first_key, count, token[:, None], key[None, :], KEY_HEADS, KEY_DIM)
        if BACKWARD or Out is not None:
            queries = load_tile(Queries, first_key, count, token[:, None], key[None, :], KEY_HEADS, KEY_DIM)
            scores = load_tile(Scores, first, count, token[:, None], token[None, :], V_HEADS, CHUNK)
        if Solved is not None:
            reads = writes
            if PER_CHANNEL:
                reads = load_tile(Reads, first_key, count, token[:, None], key[None, :], KEY_HEADS, KEY_DIM)
            solved = load_tile(Solved, first, count, token[:, None], token[None, :], V_HEADS, CHUNK)
            beta = _by_row(tl.load(Rates + place * CHUNK + token), FLIP)
        from_start, to_end, across = 1.0, 1.0, 1.0
        if PER_CHANNEL:
            across = _by_row(tl.load(Decays + place * 3 * KEY_DIM + key, key < KEY_DIM, 0.0), FLIP)
        elif PER_HEAD:
            Own = Decays + place * (HEAD_ROWS * CHUNK)
            from_start, to_end = (
                _by_row(tl.load(Own + token), FLIP),
                _by_row(tl.load(Own + CHUNK + token), FLIP),
            )
            across = tl.load(Own + 4 * CHUNK + tl.arange(0, state.shape[0]) % CHUNK)[:, None]

        rounded = state.to(x.dtype)
        if States is not None:
            store_tile(States, place * KEY_DIM, KEY_DIM, keys, values, 1, VALUE_DIM, rounded)
        if BACKWARD:
            found = _times(tl.trans(scores), x, _times(writes, rounded, None, FLIP) * to_end, FLIP)
            if Solved is not None:
                found = _times(tl.trans(solved), found * beta, found, FLIP)
            store_tile(Found, first, count, tokens, values, V_HEADS, VALUE_DIM, found)
            state *= across
            if Solved is not None:
                state = _times(tl.trans(reads), found * (-beta * from_start), state, FLIP)
            state = _times(tl.trans(queries), x.to(tl.float32) * (scale * from_start), state, FLIP)
        else:
            if Solved is not None:
                read = _times(reads, rounded, None, FLIP) * -from_start
                # Triton prefetches a transposed tile into shared memory only if it is an operand.
                x = product(x, identity, read) if FLIP else x + read
            if Out is not None:
                out = _times(queries, rounded, None, FLIP) * (scale * from_start)
            if Solved is not None:
                x = _times(solved, x * beta, x, FLIP)
                if Found is not None:
                    store_tile(Found, first, count, tokens, values, V_HEADS, VALUE_DIM, x)
                x *= beta
            if Out is not None:
                store_tile(Out, first, count, tokens, values, V_HEADS, VALUE_DIM, _times(scores, x, out, FLIP))
            state = _times(tl.trans(writes), x * to_end if PER_HEAD else x, state * across, FLIP)
    if Leaving is not None:
        store_tile(Leaving, owner.to(tl.int64) * KEY_DIM, KEY_DIM, keys, values, 1, VALUE_DIM, state)


@Launcher
@triton.jit(do_not_specialize=["seq"])
def _forward_kernel(
    Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, V, First, Last, Out,
    seq, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, FLIP: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    _sweep(
        Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, V, First, Last, Out, None, None,
        tl.program_id(0), seq, scale,
        HEADS, V_HEADS, KEY_DIM, VALUE_DIM, PER_CHANNEL, CHUNK, KEYS, VALUES, FLIP, STAGES, False,
    )  # fmt: skip


@Launcher
@triton.jit(do_not_specialize=["seq", "each_way"])
def _backward_kernel(
    Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, V, First, States, Y,
    DOut, DLast, DFirst, DStates, DU, seq, each_way, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, FLIP: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """The states are found again beside their gradients, mostly on multiprocessors that would have been idle."""
    if tl.program_id(0) < each_way:
        _sweep(
            Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, DOut, DLast, DFirst, None, DStates, DU,
            tl.program_id(0), seq, scale,
            HEADS, V_HEADS, KEY_DIM, VALUE_DIM, PER_CHANNEL, CHUNK, KEYS, VALUES, FLIP, STAGES, True,
        )  # fmt: skip
    else:
        _sweep(
            Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, V, First, None, None, States, Y,
            tl.program_id(0) - each_way, seq, scale,
            HEADS, V_HEADS, KEY_DIM, VALUE_DIM, PER_CHANNEL, CHUNK, KEYS, VALUES, FLIP, STAGES, False,
        )  # fmt: skip


def _tiling(sizes: Sizes, delta: bool) -> tuple[int, bool, int]:
    """Values for each program, whether to flip, and pipeline stages.

    On an H100, 32 values gain about a tenth for a lone sequence with few heads, and lose as much on a batch.
    """
    if sizes.itemsize == 4:
        return 16, True, 2
    if sizes.key_block > 128:
        return 32, False, 2
    return (32, False, 3) if sizes.per_channel and delta else (64, True, 3)


def _settings(sizes: Sizes, prepared: Prepared) -> tuple[int, tuple[int, ...]]:
    """Programs and constants."""
    values, flip, stages = _tiling(sizes, prepared.solved is not None)
    programs = sizes.sequences * sizes.v_heads * -(-sizes.value_dim // values)
    return programs, (*sizes.model, sizes.chunk, sizes.key_block, values, flip, stages)


def carry_forward(
    sizes: Sizes, prepared: Prepared, offsets: Tensor | None, v: Tensor, first: Tensor | None, last: Tensor | None,
    out: Tensor, scale: float,
) -> None:  # fmt: skip
    programs, constants = _settings(sizes, prepared)
    _forward_kernel(programs, 4, (*prepared, offsets, v, first, last, out), (sizes.seq,), (scale,), constants)


def carry_backward(
    sizes: Sizes, prepared: Prepared, offsets: Tensor | None, v: Tensor, first: Tensor | None, d_out: Tensor,
    d_last: Tensor | None, scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
    """Each chunk's first state and the gradient of its last; Y and the gradient of β Y; the gradient of `first`."""
    states = v.new_empty((sizes.slots, sizes.v_heads, sizes.key_dim, sizes.value_dim))
    d_states, du = torch.empty_like(states), torch.empty_like(v)
    y = None if prepared.solved is None else torch.empty_like(v)
    d_first = None if first is None else torch.empty_like(first)
    programs, constants = _settings(sizes, prepared)
    tensors = *prepared, offsets, v, first, states, y, d_out, d_last, d_first, d_states, du
    _backward_kernel(2 * programs, 4, tensors, (sizes.seq, programs), (scale,), constants)
    return states, d_states, v if y is None else y, du, d_first
