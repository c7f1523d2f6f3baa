# mypy: allow-untyped-defs, allow-incomplete-defs
"""What the kernels of a decoding step share: starting early, reading weights, and writing in place."""

import contextlib
import functools
from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.plugin import dense

early = functools.partial(Launcher, early=True)


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr):
    """Only what a call may `prefetch` is read before this. The next kernel may start meanwhile, and waits in turn."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def load_weights(W, row, col, rows, WIDTH: tl.constexpr):
    inside = (row < rows)[:, None] & (col < WIDTH)[None, :]
    return tl.load(W + row[:, None] * WIDTH + col[None, :], inside, 0.0, eviction_policy="evict_first")


def with_dense_heads(x: Tensor) -> Tensor:
    """x, or a copy if its last axis is not contiguous. The other axes may have any strides."""
    return x if x.stride(-1) == 1 and not x.data_ptr() & 15 else dense(x)


@contextlib.contextmanager
def in_place(x: Tensor) -> Iterator[Tensor]:
    """x if it is dense, and otherwise a copy that is written back."""
    copy = dense(x)
    yield copy
    if copy is not x:
        x.detach().copy_(copy.detach())
