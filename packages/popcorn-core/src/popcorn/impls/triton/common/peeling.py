# mypy: allow-untyped-defs, allow-incomplete-defs
"""Reads and writes rows of any width 16 bytes at a time.

With a width such as 50,257, few rows start on a boundary. So a row is taken as a body of whole groups of 8 entries,
and edges of up to 7 entries at each end. Offsets and lengths are [rows, 1]; a length of 0 leaves a row alone.
"""

import triton
import triton.language as tl

from popcorn.impls._layout import block_for

ALIGNED = tl.constexpr(0)  # no row has edges
PEELED = tl.constexpr(1)  # a row has the same edges in every tensor
SKEWED = tl.constexpr(2)  # a row's edges differ between tensors, so an input is read one entry at a time


def alignment(width: int, *strides: int) -> int:
    """For inputs with these strides beside a contiguous output."""
    if any((stride - width) % 8 for stride in strides):
        return SKEWED.value
    return PEELED.value if width % 8 else ALIGNED.value


def body_block(width: int) -> int:
    """The power of two that holds any row's body."""
    return block_for(max(width // 8, 1) * 8)


@triton.jit
def peel(start, length, ALIGNMENT: tl.constexpr):
    """The number of entries before the body, and in it."""
    head = tl.zeros_like(length) if ALIGNMENT == ALIGNED else tl.minimum((-start & 7).to(tl.int32), length)
    return head, (length - head) // 8 * 8


@triton.jit
def body_at(X, offset, ALIGNMENT: tl.constexpr):
    """X + offset. The rounding changes nothing, but shows the compiler that wide accesses are safe."""
    return X + (offset if ALIGNMENT == SKEWED else offset // 8 * 8)


@triton.jit
def edges(head, body, length):
    """The columns outside the body, and which of them exist."""
    lane = tl.arange(0, 16)[None, :]
    col = tl.where(lane < head, lane, lane + body)
    return col, col < length
