# mypy: allow-untyped-defs, allow-incomplete-defs
"""Adds up the terms of a loss. One program does it, so the sum has a fixed order."""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher

UNCOUNTED = tl.constexpr(float("-inf"))  # marks an ignored token's loss, so the sum need not read the labels
_BLOCK = tl.constexpr(8192)


@triton.jit
def add_up(Terms, count):
    total = tl.zeros((), tl.float32)
    for first in range(0, count, _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        total += tl.sum(tl.load(Terms + index, index < count, 0.0))
    return total


@triton.jit
def add_up_tokens(Losses, Loss, Divisor, tokens, MEAN: tl.constexpr):
    """Stores the sum or mean, and what the backward pass divides by."""
    total = tl.zeros((_BLOCK,), tl.float32)
    counted = tl.zeros((_BLOCK,), tl.int32)
    for first in range(0, tokens, _BLOCK):
        token = first + tl.arange(0, _BLOCK)
        loss = tl.load(Losses + token, token < tokens, UNCOUNTED)
        total += tl.where(loss == UNCOUNTED, 0.0, loss)
        counted += tl.where(loss == UNCOUNTED, 0, 1)
    divisor = tl.sum(counted).to(tl.float32) if MEAN else 1.0
    tl.store(Loss, tl.sum(total) / divisor)
    if Divisor is not None:
        tl.store(Divisor, tl.maximum(divisor, 1.0))  # with nothing to average, the gradient is still zero


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def total_kernel(Losses, Loss, Divisor, tokens, MEAN: tl.constexpr):
    add_up_tokens(Losses, Loss, Divisor, tokens, MEAN)
