# mypy: allow-untyped-defs, allow-incomplete-defs
"""A and B at the start of each chunk, and the gradients of those at its end."""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.common.accumulators import transposed_sums
from popcorn.impls.triton.recurrences.decay import HEAD_ROWS, pair_decays, sum_head_gates
from popcorn.impls.triton.recurrences.tiles import find_chunk, find_sequence, load_tile, product, store_tile

# A chunk's rows in Gates: those of `sum_head_gates`, then β.
FROM_START, TO_END, _COARSE, _FINE, ACROSS, BETA = map(tl.constexpr, range(HEAD_ROWS.value + 1))
GATE_ROWS = tl.constexpr(BETA.value + 1)


@triton.jit
def own_chunk(Offsets, seq, sequences, HEADS: tl.constexpr, CHUNK: tl.constexpr):
    """This program's place among chunks and heads, its head, its first row in [tokens, HEADS, ...], and its tokens."""
    head = tl.program_id(0) % HEADS
    start, count = find_chunk(Offsets, tl.program_id(0) // HEADS, seq, sequences, CHUNK)
    return tl.program_id(0).to(tl.int64), head, start * HEADS + head, count


@triton.jit
def gate_row(Gates, place, row, CHUNK: tl.constexpr):
    return tl.load(Gates + (place * GATE_ROWS + row) * CHUNK + tl.arange(0, CHUNK))


@triton.jit
def decays_within(Gates, place, dtype: tl.constexpr, CHUNK: tl.constexpr):
    """The decay from j to t at (t, j), and 0 for later j."""
    decays = pair_decays(gate_row(Gates, place, _COARSE, CHUNK), gate_row(Gates, place, _FINE, CHUNK), dtype)
    return tl.where(tl.arange(0, CHUNK)[:, None] >= tl.arange(0, CHUNK)[None, :], decays, 0.0)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def gates_kernel(G, Beta, Offsets, Gates, seq, sequences, HEADS: tl.constexpr, CHUNK: tl.constexpr):
    place, _, first, count = own_chunk(Offsets, seq, sequences, HEADS, CHUNK)
    token, Own = tl.arange(0, CHUNK), Gates + place * (GATE_ROWS * CHUNK)
    sum_head_gates(tl.load(G + first + token * HEADS, token < count, 0.0), Own, CHUNK)
    tl.store(Own + BETA * CHUNK + token, tl.load(Beta + first + token * HEADS, token < count, 0.0).to(tl.float32))


@Launcher
@triton.jit(do_not_specialize=["seq"])
def sweep_kernel(
    Left, RightA, RightB, Gates, Offsets, Entering, Leaving, KeptA, KeptB, A, B, DAcross, seq,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One tile of each of two decayed sums of left_t right_tᵀ. Entering and Leaving may be None.

    Forward, these are k kᵀ and k vᵀ. Backward they are x yᵀ, whose sum is minus the transpose of A's gradient, and x
    times the gradient of o; DAcross then gets each row's share of the gradient of the chunk's whole decay.
    """
    BACKWARD: tl.constexpr = DAcross is not None
    DOWN: tl.constexpr = WIDTH // ROWS
    ALONG: tl.constexpr = WIDTH // COLS
    tile, owner = tl.program_id(0) % (DOWN * ALONG), tl.program_id(0) // (DOWN * ALONG)
    start, length, first_slot = find_sequence(Offsets, owner // HEADS, seq, CHUNK)
    row, col = tile // ALONG * ROWS + tl.arange(0, ROWS), tile % ALONG * COLS + tl.arange(0, COLS)
    token, own = tl.arange(0, CHUNK)[:, None], owner.to(tl.int64) * (2 * DIM)
    rows, cols = row[:, None], col[None, :]
    a_rows, a_cols, sign = cols if BACKWARD else rows, rows if BACKWARD else cols, -1.0 if BACKWARD else 1.0
    a, b = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    if Entering is not None:
        a = load_tile(Entering, own, DIM, a_rows, a_cols, 2, DIM).to(tl.float32) * sign
        b = load_tile(Entering, own + 1, DIM, rows, cols, 2, DIM).to(tl.float32)
    chunks = tl.cdiv(length, CHUNK)
    for step in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - step if BACKWARD else step
        first, count = (start + chunk * CHUNK) * HEADS + owner % HEADS, length - chunk * CHUNK
        place = (first_slot + chunk) * HEADS + owner % HEADS
        left = load_tile(Left, first, count, token, row[None, :], HEADS, DIM)
        right_a = load_tile(RightA, first, count, token, cols, HEADS, DIM)
        right_b = load_tile(RightB, first, count, token, cols, HEADS, DIM)
        if BACKWARD:
            weights = gate_row(Gates, place, FROM_START, CHUNK)
        else:
            weights = gate_row(Gates, place, TO_END, CHUNK) * gate_row(Gates, place, BETA, CHUNK)
        across = tl.load(Gates + (place * GATE_ROWS + ACROSS) * CHUNK + tl.arange(0, ROWS) % CHUNK)[:, None]
        store_tile(KeptA, place * DIM, DIM, rows, cols, 1, DIM, a)
        store_tile(KeptB, place * DIM, DIM, rows, cols, 1, DIM, b)
        if BACKWARD:
            d_across = b * load_tile(B, place * DIM, DIM, rows, cols, 1, DIM)
            d_across -= a * load_tile(A, place * DIM, DIM, rows, cols, 1, DIM)
            tl.store(DAcross + (place * ALONG + tile % ALONG) * WIDTH + row, tl.sum(d_across, 1))
        weighted = transposed_sums(left) * weights[None, :]
        rounded = weighted.to(left.dtype)
        a, b = product(rounded, right_a, a * across), product(rounded, right_b, b * across)
        if KeptA.dtype.element_ty != left.dtype:
            # The solve magnifies the errors of A by up to its condition number, so this adds back the rounding.
            a = product((weighted - rounded).to(left.dtype), right_a, a)
    if Leaving is not None:
        store_tile(Leaving, own, DIM, a_rows, a_cols, 2, DIM, a * sign)
        store_tile(Leaving, own + 1, DIM, rows, cols, 2, DIM, b)
