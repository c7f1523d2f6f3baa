# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"
"""Turns what each chunk adds to a state into the state that enters the chunk, in place.

    entering_(n+1) = decay_n · entering_n + sum_n

The sums are [slots, heads, rows, padded width], and the decays have each row's decay over each chunk. The states
that enter and leave whole sequences are [sequences, heads, rows, width].

In reverse, the same carries a state's gradient from the last chunk to the first.
"""

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.recurrences.tiles import find_sequence

_THREADS, _AHEAD = 64, 8


def padded(width: int) -> int:
    """The width of a row of the sums, each of which starts on a 16-byte boundary."""
    return -(-width // 8) * 8


@Launcher
@triton.jit(do_not_specialize=["seq", "chunk"])
def _prefix_kernel(
    Sums, Decays, Offsets, Entering, Leaving, seq, chunk,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, SKIP: tl.constexpr, STATE_WIDTH: tl.constexpr, REVERSE: tl.constexpr,
    THREADS: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (ROWS * WIDTH // 8 + THREADS - 1) // THREADS
    sequence = (tl.program_id(0) // BLOCKS).to(tl.int64)
    _, length, first_slot = find_sequence(Offsets, sequence, seq, chunk)
    piece = tl.program_id(0) % BLOCKS * THREADS + tl.arange(0, THREADS)[:, None]
    row, entry = piece // (WIDTH // 8), piece * 8 + tl.arange(0, 8)[None, :]
    col = entry - row * WIDTH - SKIP
    in_state, at = (row < ROWS) & (col >= 0) & (col < STATE_WIDTH), (sequence * ROWS + row) * STATE_WIDTH + col
    state = tl.zeros((THREADS, 8), tl.float32)
    if Entering is not None:
        state = tl.load(Entering + at, in_state, 0.0).to(tl.float32)
    chunks = tl.cdiv(length, chunk)
    for done in range(0, chunks, AHEAD):
        steps = ()
        for i in tl.static_range(AHEAD):  # all the loads come first, so that their latencies overlap
            slot = first_slot + (chunks - 1 - done - i if REVERSE else done + i)
            inside = (row < ROWS) & (done + i < chunks)
            Own = Sums + slot * (ROWS * WIDTH) + entry
            decay = 1.0 if Decays is None else tl.load(Decays + slot * ROWS + row, inside, 1.0)
            steps += ((Own, inside, tl.load(Own, inside, 0.0), decay),)
        for i in tl.static_range(AHEAD):
            tl.store(steps[i][0], state, steps[i][1])
            state = state * steps[i][3] + steps[i][2]
    if Leaving is not None:
        tl.store(Leaving + at, state, in_state)


def accumulate(
    sums: Tensor, decays: Tensor | None, offsets: Tensor | None, entering: Tensor | None, leaving: Tensor | None,
    sequences: int, seq: int, chunk: int, reverse: bool, skip: int = 0,
) -> None:  # fmt: skip
    """The states' first column is column `skip` of the sums."""
    rows, width = sums.shape[1] * sums.shape[2], sums.shape[3]
    state = leaving if entering is None else entering
    constants = rows, width, skip, 0 if state is None else state.shape[3], reverse, _THREADS, _AHEAD
    programs = sequences * -(-rows * width // (8 * _THREADS))
    _prefix_kernel(programs, _THREADS // 32, (sums, decays, offsets, entering, leaving), (seq, chunk), (), constants)
