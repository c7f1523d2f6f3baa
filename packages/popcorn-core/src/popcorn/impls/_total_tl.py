# mypy: allow-untyped-defs, allow-incomplete-defs
"""Adds up the terms of a loss. One program does it, so the sum has a fixed order."""

import triton
import triton.language as tl

_BLOCK = tl.constexpr(4096)


@triton.jit
def add_up(Terms, count):
    total = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, count, _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        total += tl.load(Terms + index, index < count, 0.0)
    return tl.sum(total)


@triton.jit
def add_up_tokens(Losses, Labels, Loss, Divisor, tokens, ignore_index, MEAN: tl.constexpr):
    """Stores the sum or mean, and what the backward pass divides by."""
    total = tl.zeros((_BLOCK,), tl.float32)
    counted = tl.zeros((_BLOCK,), tl.int32)
    for first in range(0, tokens, _BLOCK):
        token = first + tl.arange(0, _BLOCK)
        total += tl.load(Losses + token, token < tokens, 0.0)
        if MEAN:
            counted += ((tl.load(Labels + token, token < tokens, 0) != ignore_index) & (token < tokens)).to(tl.int32)
    divisor = tl.sum(counted).to(tl.float32) if MEAN else 1.0
    tl.store(Loss, tl.sum(total) / divisor)
    if Divisor is not None:
        tl.store(Divisor, tl.maximum(divisor, 1.0))  # with nothing to average, the gradient is still zero
