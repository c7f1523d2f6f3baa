# mypy: allow-untyped-defs, allow-incomplete-defs
"""A chain of programs within one launch, in which each chunk of a lane reads what those before it wrote.

Progress counts each lane's finished chunks, and after them the programs that have started. It starts at zero.
"""

import triton
import triton.language as tl

from popcorn.impls.triton.attention.tiles import place


@triton.jit
def claim_turn(Progress, lanes, chunks, together):
    """A program's lane and turn, given in order of arrival so that it only waits for programs that have started."""
    return place(tl.atomic_add(Progress + lanes, 1, sem="relaxed"), lanes, chunks, together)


@triton.jit
def wait_past(Progress, lane, seen):
    """How many of the lane's chunks are finished, once that is more than `seen`."""
    finished = seen
    while finished == seen:
        finished = tl.atomic_add(Progress + lane, 0, sem="acquire")
    return finished


@triton.jit
def publish(Progress, lane, turn):
    tl.debug_barrier()  # one thread signals, so all threads' stores must be done first
    tl.atomic_xchg(Progress + lane, turn + 1, sem="release")
