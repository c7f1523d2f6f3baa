# mypy: allow-untyped-defs, allow-incomplete-defs
"""The running maximum and sum of exponentials, for rows that are too wide to hold."""

import triton
import triton.language as tl


@triton.jit
def absorb(peak, total, block):
    """Fold a block, padded with −∞, into a row's maximum and its per-lane sums of e^(x − maximum)."""
    new_peak = tl.maximum(peak, tl.max(block, 0))
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # everything so far may be masked
    return new_peak, total * tl.exp(peak - shift) + tl.exp(block - shift)
