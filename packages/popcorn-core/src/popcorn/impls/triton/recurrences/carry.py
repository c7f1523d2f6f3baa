# mypy: allow-untyped-defs, allow-incomplete-defs
"""Carries the state, or its gradient, from chunk to chunk: the only part that is sequential.

A program holds some columns of one state in registers. With FLIP it holds them transposed, so that whatever it
computes is the left operand of the next product, which Hopper's matrix units take straight from registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.recurrences.decay import HEAD_ROWS, load_earlier
from popcorn.impls.triton.recurrences.pieces import Plan, find_piece, join, plan_pieces
from popcorn.impls.triton.recurrences.rows import load_last, store_first, store_last
from popcorn.impls.triton.recurrences.scores import Prepared
from popcorn.impls.triton.recurrences.sizes import Sizes
from popcorn.impls.triton.recurrences.tiles import find_sequence, load_tile, product, store_tile

_LENGTHS = ["seq", "sequences", "long_slots", "span", "longest"]


class Cuts(NamedTuple):
    """What the forward pass found out about the pieces, by long slot. All are empty if nothing can be cut."""

    diagonals: Tensor  # of M
    transitions: Tensor | None  # the rest of M, unless it is diagonal
    joints: Tensor  # the first states


class Carried(NamedTuple):
    """What the backward pass leaves for `token_gradients`."""

    states: Tensor  # each chunk's first
    d_states: Tensor  # the gradient of each chunk's last
    y: Tensor  # Y, or for paired rows its even ones
    du: Tensor  # the gradient of β Y, or for paired rows that of `y`
    dv: Tensor  # `du` itself, unless the rows are paired
    d_first: Tensor | None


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
    Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, X, Out, States, Found,
    state, sequence, piece, pieces, v_head, value, seq, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, STEPS: tl.constexpr, PAIRED: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr,
    FLIP: tl.constexpr, STAGES: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Takes `state` through a piece. States gets what enters each chunk. Out, States and Found may each be None.

    Forward, X is v and Found gets Y. Backward, X is the gradient of o, and Found gets that of β Y. With PAIRED, Found
    gets the even rows of Y or of its gradient, and backward Out gets the gradient of v.
    """
    KEY_HEADS: tl.constexpr = V_HEADS if PER_CHANNEL else HEADS
    PER_HEAD: tl.constexpr = Decays is not None and not PER_CHANNEL
    TOKENS: tl.constexpr = CHUNK // STEPS
    # Without a decay the state grows far beyond what p reads from it, so gradients need what rounding would drop.
    FINE: tl.constexpr = PAIRED and Decays is None and States is not None and X.dtype.element_ty != tl.float32
    start, length, first_slot = find_sequence(Offsets, sequence, seq, TOKENS)
    each = tl.cdiv(tl.cdiv(length, TOKENS), pieces)
    begin, end = piece * each, tl.minimum(piece * each + each, tl.cdiv(length, TOKENS))
    token, key = tl.arange(0, CHUNK), tl.arange(0, KEYS)
    tokens, keys, values = _by_row(token, FLIP), _by_row(key, FLIP), _by_row(value, not FLIP)
    row, head = token[:, None], v_head // (V_HEADS // KEY_HEADS)
    identity = (row == token[None, :]).to(X.dtype.element_ty)
    for step in tl.range(end - begin, num_stages=STAGES):
        chunk = end - 1 - step if BACKWARD else begin + step
        count, place = length - chunk * TOKENS, (first_slot + chunk) * V_HEADS + v_head
        if STEPS > 1:
            count = tl.minimum(count, TOKENS)
        at, rows = start + chunk * TOKENS, count * STEPS
        first, first_row = at * V_HEADS + v_head, at * (STEPS * V_HEADS) + v_head
        first_key = at * (STEPS * KEY_HEADS) + head
        if BACKWARD or PAIRED:
            x = load_last(X, None, first, count, row, value[None, :], V_HEADS, VALUE_DIM, STEPS)
        else:
            x = load_tile(X, first_row, rows, row, value[None, :], V_HEADS, VALUE_DIM)
        x = tl.trans(x) if FLIP else x
        writes = load_tile(Writes, first_key, rows, row, key[None, :], KEY_HEADS, KEY_DIM)
        if PAIRED:
            queries = load_tile(Queries, first_key, rows, row, key[None, :], KEY_HEADS, KEY_DIM)
        else:
            queries = load_last(
                Queries, None, at * KEY_HEADS + head, count, row, key[None, :], KEY_HEADS, KEY_DIM, STEPS
            )
        scores = load_tile(Scores, first_row, rows, row, token[None, :], V_HEADS, CHUNK)
        if Solved is not None:
            reads = writes
            if Reads is not None:
                reads = load_tile(Reads, first_key, rows, row, key[None, :], KEY_HEADS, KEY_DIM)
            solved = load_tile(Solved, first_row, rows, row, token[None, :], V_HEADS, CHUNK)
            beta = _by_row(tl.load(Rates + place * CHUNK + token), FLIP)
        from_start, to_read, to_end, across = 1.0, 1.0, 1.0, 1.0
        if PER_CHANNEL:
            across = _by_row(tl.load(Decays + place * 3 * KEY_DIM + key, key < KEY_DIM, 0.0), FLIP)
        elif PER_HEAD:
            Own = Decays + place * (HEAD_ROWS * CHUNK)
            from_start, to_end = _by_row(tl.load(Own + token), FLIP), _by_row(tl.load(Own + CHUNK + token), FLIP)
            to_read = from_start if Reads is None else _by_row(load_earlier(Own, token, 1.0), FLIP)
            across = tl.load(Own + 4 * CHUNK + tl.arange(0, state.shape[0]) % CHUNK)[:, None]

        rounded = state.to(x.dtype)
        if States is not None:
            store_tile(States, place * KEY_DIM, KEY_DIM, keys, values, 1, VALUE_DIM, rounded)
        if PAIRED:
            if BACKWARD:  # the same steps, with reading and writing exchanged
                queries, writes, scores = writes, queries, tl.trans(scores)
            read = _times(queries, rounded, None, FLIP)
            if FINE:
                read = _times(queries, state - rounded, read, FLIP)
            even, found = tl.where(tokens % 2 == 0, read, 0.0), _times(scores, x, None, FLIP)
            state = _times(tl.trans(writes), x, state * across, FLIP)
            if FINE:
                found = _times(scores, even - even.to(x.dtype), found, FLIP)
            found = _times(scores, even, found, FLIP)
            state = _times(tl.trans(writes), tl.where(tokens % 2 == 0, found, 0.0), state, FLIP)
            # Were the odd reads the start of a product's sum, ptxas would run all the products' parts one at a time.
            found = tl.where(tokens % 2 == 0, found, found + read)
            if Found is not None:
                store_first(Found, first, count, tokens, values, V_HEADS, VALUE_DIM, STEPS, found)
            if Out is not None:
                store_last(Out, None, first, count, tokens, values, V_HEADS, VALUE_DIM, STEPS, found)
        elif BACKWARD:
            found = _times(tl.trans(scores), x, _times(writes, rounded, None, FLIP) * to_end, FLIP)
            if Solved is not None:
                found = _times(tl.trans(solved), found * beta, found, FLIP)
            if Found is not None:
                store_tile(Found, first_row, rows, tokens, values, V_HEADS, VALUE_DIM, found)
            state *= across
            if Solved is not None:
                state = _times(tl.trans(reads), found * (-beta * to_read), state, FLIP)
            state = _times(tl.trans(queries), x.to(tl.float32) * (scale * from_start), state, FLIP)
        else:
            if Solved is not None:
                read = _times(reads, rounded, None, FLIP) * -to_read
                # Triton prefetches a transposed tile into shared memory only if it is an operand.
                x = product(x, identity, read) if FLIP else x + read
            if Out is not None:
                out = _times(queries, rounded, None, FLIP) * (scale * from_start)
            if Solved is not None:
                x = _times(solved, x * beta, x, FLIP)
                if Found is not None:
                    store_tile(Found, first_row, rows, tokens, values, V_HEADS, VALUE_DIM, x)
                x *= beta
            if Out is not None:
                out = _times(scores, x, out, FLIP)
                store_last(Out, None, first, count, tokens, values, V_HEADS, VALUE_DIM, STEPS, out)
            state = _times(tl.trans(writes), x * to_end if PER_HEAD else x, state * across, FLIP)
    return state


@triton.jit
def _run_piece(
    Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, X, Entering, Joints, Leaving, Out, States, Found,
    slot, program, seq, sequences, long_slots, span, longest, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, STEPS: tl.constexpr, PAIRED: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, FLIP: tl.constexpr, STAGES: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """A whole sequence starts from Entering, and a piece from Joints. Entering and Leaving may each be None."""
    BLOCKS: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    sequence, piece, pieces = find_piece(Offsets, slot, seq, sequences, long_slots, span, longest)
    if pieces > 0:
        v_head, value = program // BLOCKS, program % BLOCKS * VALUES + tl.arange(0, VALUES)
        keys, values = _by_row(tl.arange(0, KEYS), FLIP), _by_row(value, not FLIP)
        owner, place = sequence.to(tl.int64) * V_HEADS + v_head, slot.to(tl.int64) * V_HEADS + v_head
        state = load_tile(Joints, place * KEY_DIM, tl.where(pieces > 1, KEY_DIM, 0), keys, values, 1, VALUE_DIM)
        if Entering is not None:
            state += load_tile(Entering, owner * KEY_DIM, tl.where(pieces > 1, 0, KEY_DIM), keys, values, 1, VALUE_DIM)
        state = _sweep(
            Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, X, Out, States, Found,
            state, sequence, piece, pieces, v_head, value, seq, scale,
            HEADS, V_HEADS, KEY_DIM, VALUE_DIM, PER_CHANNEL, STEPS, PAIRED, CHUNK, KEYS, FLIP, STAGES, BACKWARD,
        )  # fmt: skip
        if BACKWARD and PAIRED:  # if both directions end alike, Triton merges them and keeps the buffers of both
            tl.debug_barrier()
        if Leaving is not None:
            is_last = piece == (0 if BACKWARD else pieces - 1)
            store_tile(Leaving, owner * KEY_DIM, tl.where(is_last, KEY_DIM, 0), keys, values, 1, VALUE_DIM, state)


@Launcher
@triton.jit(do_not_specialize=_LENGTHS)
def _summary_kernel(
    Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, X, Added, Diagonals, Transitions,
    seq, sequences, long_slots, span, longest, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, STEPS: tl.constexpr, PAIRED: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, FLIP: tl.constexpr, STAGES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """B is what becomes of a zero state, and M what becomes of the identity in COLUMNS further columns without values.

    One column of ones gives a diagonal M. The backward pass has no COLUMNS, as its M is the forward's, transposed.
    """
    BLOCKS: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    ALL: tl.constexpr = BLOCKS + (COLUMNS + VALUES - 1) // VALUES
    slot, v_head = tl.program_id(0) // (V_HEADS * ALL), tl.program_id(0) // ALL % V_HEADS
    sequence, piece, pieces = find_piece(Offsets, slot, seq, sequences, long_slots, span, longest)
    if pieces < 2:
        return
    value = tl.program_id(0) % ALL * VALUES + tl.arange(0, VALUES)
    keys, values = _by_row(tl.arange(0, KEYS), FLIP), _by_row(value, not FLIP)
    columns = values - BLOCKS * VALUES
    diagonal = columns == (keys if COLUMNS > 1 else keys * 0)
    state = _sweep(
        Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, X, None, None, None,
        tl.where(diagonal, 1.0, 0.0), sequence, piece, pieces, v_head, value, seq, scale,
        HEADS, V_HEADS, KEY_DIM, VALUE_DIM, PER_CHANNEL, STEPS, PAIRED, CHUNK, KEYS, FLIP, STAGES, COLUMNS == 0,
    )  # fmt: skip
    place = (slot.to(tl.int64) * V_HEADS + v_head) * KEY_DIM
    store_tile(Added, place, KEY_DIM, keys, values, 1, VALUE_DIM, state)
    if COLUMNS > 0 and tl.program_id(0) % ALL >= BLOCKS:
        key, column = tl.arange(0, KEYS), (tl.program_id(0) % ALL - BLOCKS) * VALUES
        own = (key < KEY_DIM) & ((COLUMNS == 1) | (key // VALUES * VALUES == column))
        tl.store(Diagonals + place + key, tl.sum(tl.where(diagonal, state, 0.0), 0 if FLIP else 1), own)
        if Transitions is not None:
            store_tile(Transitions, place, KEY_DIM, keys, columns, 1, KEY_DIM, tl.where(diagonal, 0.0, state))


@Launcher
@triton.jit(do_not_specialize=_LENGTHS)
def _forward_kernel(
    Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, V, First, Joints, Last, Out,
    seq, sequences, long_slots, span, longest, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, STEPS: tl.constexpr, PAIRED: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, FLIP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    EACH: tl.constexpr = V_HEADS * ((VALUE_DIM + VALUES - 1) // VALUES)
    _run_piece(
        Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, V, First, Joints, Last, Out, None, None,
        tl.program_id(0) // EACH, tl.program_id(0) % EACH, seq, sequences, long_slots, span, longest, scale,
        HEADS, V_HEADS, KEY_DIM, VALUE_DIM, PER_CHANNEL, STEPS, PAIRED, CHUNK, KEYS, VALUES, FLIP, STAGES, False,
    )  # fmt: skip


@Launcher
@triton.jit(do_not_specialize=_LENGTHS)
def _backward_kernel(
    Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, V, First, Joints, States, Y,
    DOut, DLast, DJoints, DFirst, DV, DStates, DU, seq, sequences, long_slots, span, longest, scale,
    HEADS: tl.constexpr, V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr, STEPS: tl.constexpr, PAIRED: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, FLIP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The states are found again beside their gradients, mostly on multiprocessors that would have been idle."""
    EACH: tl.constexpr = V_HEADS * ((VALUE_DIM + VALUES - 1) // VALUES)
    slot, program = tl.program_id(0) // (2 * EACH), tl.program_id(0) % EACH
    if tl.program_id(0) % (2 * EACH) < EACH:
        _run_piece(
            Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, DOut, DLast, DJoints, DFirst, DV, DStates,
            DU, slot, program, seq, sequences, long_slots, span, longest, scale,
            HEADS, V_HEADS, KEY_DIM, VALUE_DIM, PER_CHANNEL, STEPS, PAIRED, CHUNK, KEYS, VALUES, FLIP, STAGES, True,
        )  # fmt: skip
    else:
        _run_piece(
            Queries, Reads, Writes, Scores, Solved, Decays, Rates, Offsets, V, First, Joints, None, None, States,
            Y, slot, program, seq, sequences, long_slots, span, longest, scale,
            HEADS, V_HEADS, KEY_DIM, VALUE_DIM, PER_CHANNEL, STEPS, PAIRED, CHUNK, KEYS, VALUES, FLIP, STAGES, False,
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


class _Launch(NamedTuple):
    plan: Plan
    values: int
    programs: int  # for each slot
    integers: tuple[int, ...]
    constants: tuple[int, ...]


def _launch(sizes: Sizes, prepared: Prepared, offsets: Tensor | None, backward: bool) -> _Launch:
    values, flip, stages = _tiling(sizes, prepared.solved is not None)
    programs = sizes.v_heads * -(-sizes.value_dim // values)
    plan = plan_pieces(sizes, programs, offsets is not None, backward)
    integers = sizes.seq, sizes.sequences, plan.long_slots, plan.span, plan.longest
    constants = *sizes.model, sizes.steps, sizes.paired, sizes.chunk, sizes.key_block, values, flip, stages
    return _Launch(plan, values, programs, integers, constants)


def _joints(
    sizes: Sizes, launch: _Launch, prepared: Prepared, offsets: Tensor | None, x: Tensor, entering: Tensor | None,
    diagonals: Tensor, transitions: Tensor | None, scale: float, backward: bool,
) -> Tensor:  # fmt: skip
    """What enters each piece. The forward pass fills `diagonals` and `transitions`."""
    added = diagonals.new_empty((*diagonals.shape, sizes.value_dim))
    if not launch.plan.cuts:
        return added
    columns = 0 if backward else 1 if transitions is None else sizes.key_dim
    programs = launch.plan.long_slots * (launch.programs + sizes.v_heads * -(-columns // launch.values))
    tensors = *prepared, offsets, x, added, diagonals, transitions
    _summary_kernel(programs, 4, tensors, launch.integers, (scale,), (*launch.constants, columns))
    return join(sizes, launch.plan, offsets, diagonals, transitions, added, entering, backward)


def carry_forward(
    sizes: Sizes, prepared: Prepared, offsets: Tensor | None, v: Tensor, first: Tensor | None, last: Tensor | None,
    out: Tensor, scale: float,
) -> Cuts:  # fmt: skip
    launch = _launch(sizes, prepared, offsets, False)
    shape = launch.plan.long_slots if launch.plan.cuts else 0, sizes.v_heads, sizes.key_dim
    diagonals = v.new_empty(shape, dtype=torch.float32)
    transitions = v.new_empty((*shape, sizes.key_dim)) if sizes.paired or prepared.solved is not None else None
    joints = _joints(sizes, launch, prepared, offsets, v, first, diagonals, transitions, scale, False)
    tensors = *prepared, offsets, v, first, joints, last, out
    _forward_kernel(launch.plan.slots * launch.programs, 4, tensors, launch.integers, (scale,), launch.constants)
    return Cuts(diagonals, transitions, joints)


def carry_backward(
    sizes: Sizes, prepared: Prepared, cuts: Cuts, offsets: Tensor | None, v: Tensor, first: Tensor | None,
    d_out: Tensor, d_last: Tensor | None, scale: float,
) -> Carried:  # fmt: skip
    states = v.new_empty((sizes.slots, sizes.v_heads, sizes.key_dim, sizes.value_dim))
    d_states, du = torch.empty_like(states), torch.empty_like(v)
    y = torch.empty_like(v) if sizes.paired or prepared.solved is not None else None
    dv = torch.empty_like(v) if sizes.paired else None
    d_first = None if first is None else torch.empty_like(first)
    launch = _launch(sizes, prepared, offsets, True)
    d_joints = _joints(sizes, launch, prepared, offsets, d_out, d_last, cuts.diagonals, cuts.transitions, scale, True)
    tensors = *prepared, offsets, v, first, cuts.joints, states, y, d_out, d_last, d_joints, d_first, dv, d_states, du
    _backward_kernel(2 * launch.plan.slots * launch.programs, 4, tensors, launch.integers, (scale,), launch.constants)
    return Carried(states, d_states, v if y is None else y, du, du if dv is None else dv, d_first)
