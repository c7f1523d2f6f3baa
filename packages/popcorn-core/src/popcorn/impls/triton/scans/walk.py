# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, var-annotated"
"""A scan of each channel of [tokens, WIDTH], in which a thread takes its channels through the tokens one by one.

If that would leave the GPU idle, sequences are cut into parts, and a first launch finds what each part does to a state.
A state is a tuple of vectors, with whatever that takes, such as the product of the decays. A kernel supplies

    LOAD(tensors, token, at, inside) -> loaded                 a token's inputs
    STEP(tensors, state, loaded, at, inside, kept) -> state    its step, which stores its results under the mask `kept`
    JOIN(tensors, state, total) -> state                       a whole part, given what it made of the `empty` state

On an H100, a scan across threads took nearly twice as long as the two launches.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import multiprocessors
from popcorn.impls.triton.recurrences.tiles import find_sequence


@triton.jit
def load(X, inside):
    return tl.load(X, inside, 0.0).to(tl.float32)


@triton.jit
def _join_affine(tensors, state, total):
    return state[0] * total[0], state[1] * total[0] + total[1]


@triton.jit
def shares(a, b):
    """e^a and e^b in units of the larger, and the logarithm of that."""
    smaller = tl.exp(-tl.abs(a - b))
    return tl.where(a >= b, 1.0, smaller), tl.where(a >= b, smaller, 1.0), tl.maximum(a, b)


@triton.jit
def locate(Offsets, seq, parts, WIDTH: tl.constexpr, COLS: tl.constexpr):
    """This program's `place`: its sequence, its part of that, its channels, and the sequence's start and length."""
    STRIPS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    piece, col = tl.program_id(0) // STRIPS, tl.program_id(0) % STRIPS * COLS + tl.arange(0, COLS)
    start, length, _ = find_sequence(Offsets, piece // parts, seq, 1)
    return (piece // parts).to(tl.int64), piece % parts, col, start, length


@triton.jit
def entering(First, place, WIDTH: tl.constexpr):
    """A sequence's row of First, or zeros."""
    col = place[2]
    return tl.zeros(col.shape, tl.float32) if First is None else load(First + place[0] * WIDTH + col, col < WIDTH)


@triton.jit
def is_last(place, parts, totalling, WIDTH: tl.constexpr):
    """The channels in which `walk` has returned a sequence's last state."""
    return (place[2] < WIDTH) & (place[1] == parts - 1) & (totalling == 0)


@triton.jit
def leave(Last, state, place, parts, totalling, WIDTH: tl.constexpr):
    if Last is not None:
        tl.store(Last + place[0] * WIDTH + place[2], state, is_last(place, parts, totalling, WIDTH))


@triton.jit
def _steps(
    LOAD: tl.constexpr, STEP: tl.constexpr, REVERSE: tl.constexpr, KEEP: tl.constexpr, tensors, place, state, parts,
    WIDTH: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    _, part, col, start, length = place
    ONWARD: tl.constexpr = -1 if REVERSE else 1
    share = tl.cdiv(tl.cdiv(length, RUN), parts) * RUN
    for done in tl.range(part * share, tl.minimum(part * share + share, length), RUN, num_stages=STAGES):
        token, steps = length - 1 - done if REVERSE else done, ()
        first = (start + token) * WIDTH + col
        for i in tl.static_range(RUN):  # all the loads come first, so that their latencies overlap
            at, inside = first + i * ONWARD * WIDTH, (i < length - done) & (col < WIDTH)
            steps += ((LOAD(tensors, token + i * ONWARD, at, inside), at, inside),)
        for i in tl.static_range(RUN):
            loaded, at, inside = steps[i]
            state = STEP(tensors, state, loaded, at, inside, inside if KEEP else tl.zeros_like(inside))
    return state


@triton.jit
def walk(
    LOAD: tl.constexpr, STEP: tl.constexpr, JOIN: tl.constexpr, REVERSE: tl.constexpr, tensors, place, empty, state,
    Totals, parts, totalling, WIDTH: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Takes the sequence's first `state` to the end of this part."""
    SIZE: tl.constexpr = len(empty)
    sequence, part, col, _, _ = place
    Own = Totals + sequence * parts * (SIZE * WIDTH) + col
    if totalling != 0:
        if part < parts - 1:
            found = _steps(LOAD, STEP, REVERSE, False, tensors, place, empty, parts, WIDTH, RUN, STAGES)
            for i in tl.static_range(SIZE):
                tl.store(Own + (part * SIZE + i) * WIDTH, found[i], col < WIDTH)
    else:
        for done in range(0, part, 8):
            totals = ()
            for n in tl.static_range(8):
                total = ()
                for i in tl.static_range(SIZE):
                    total += (
                        tl.load(Own + ((done + n) * SIZE + i) * WIDTH, (col < WIDTH) & (done + n < part), empty[i]),
                    )
                totals += (total,)
            for n in tl.static_range(8):
                state = JOIN(tensors, state, totals[n])
        state = _steps(LOAD, STEP, REVERSE, True, tensors, place, state, parts, WIDTH, RUN, STAGES)
    return state


@triton.jit
def walk_affine(
    LOAD: tl.constexpr, STEP: tl.constexpr, REVERSE: tl.constexpr, tensors, place, First, Last,
    Totals, parts, totalling, WIDTH: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """For states (a, y), of which each token makes (a · decay, y · decay + x). First and Last hold y, or are None."""
    one = tl.full(place[2].shape, 1.0, tl.float32)
    empty, first = (one, tl.zeros_like(one)), (one, entering(First, place, WIDTH))
    last = walk(
        LOAD, STEP, _join_affine, REVERSE, tensors, place, empty, first, Totals, parts, totalling, WIDTH, RUN, STAGES
    )
    leave(Last, last[1], place, parts, totalling, WIDTH)


class Plan(NamedTuple):
    programs: int
    parts: int
    launches: tuple[int, ...]  # `totalling` for each
    totals: Tensor
    constants: tuple[int, ...]


def plan_walk(like: Tensor, sequences: int, full: int, length: int, width: int, state_size: int) -> Plan:
    """For sequences of up to `length` tokens, which have about as many tokens in all as `full` such sequences."""
    run, cols, stages = (1, 256, 1) if length <= 4 else (8, 64, 6)
    strips = -(-width // cols)
    # Eight programs of one warp on each multiprocessor reach an H100's bandwidth.
    parts = min(8 * multiprocessors(like.get_device()) // max(1, full * strips), math.isqrt(length))
    parts = parts if parts > 2 and length > 128 else 1  # or the second launch costs more than it saves
    totals = like.new_empty(sequences * parts * state_size * width if parts > 1 else 1, dtype=torch.float32)
    return Plan(sequences * parts * strips, parts, (1, 0) if parts > 1 else (0,), totals, (width, run, cols, stages))


def plan_tokens(x: Tensor, offsets: Tensor | None, state_size: int = 2) -> Plan:
    """For x [batch, seq, ...]."""
    batch, seq = x.shape[:2]
    return plan_walk(x, batch if offsets is None else len(offsets) - 1, batch, seq, x.shape[2:].numel(), state_size)


def launch_walk(kernel: Launcher, tensors: tuple[Any, ...], offsets: Tensor | None, plan: Plan | None = None) -> None:
    """For a kernel that takes `tensors`, the first of them [batch, seq, ...], and then Offsets and Totals."""
    plan, seq = plan or plan_tokens(tensors[0], offsets), tensors[0].shape[1]
    for totalling in plan.launches:
        kernel(plan.programs, 1, (*tensors, offsets, plan.totals), (seq, plan.parts, totalling), (), plan.constants)
