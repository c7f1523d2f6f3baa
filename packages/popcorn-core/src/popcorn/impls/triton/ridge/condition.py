# mypy: allow-untyped-defs, allow-incomplete-defs
"""Finds the chunks whose systems are too ill-conditioned for 16-bit operands.

In channels divided by √λ, x is 1 + σ times shorter along an eigenvector of A with the eigenvalue σ than it is across
all keys. o depends on the short parts alone, so rounding x, A or B to a relative ε costs it about ε σ. The eigenvalues
count by their size: the measure is Σ σ² / Σ σ, which is at least about 2 / √key_dim of the largest.
"""

import triton
import triton.language as tl

from popcorn.impls.triton.recurrences.tiles import product

# Up to here, o is off by about 1% in bfloat16, and a gradient by 2%. Random unit keys with λ = 0.6 measure 2 or 3.
MOST_CONDITION = tl.constexpr(16.0)
_RIDGE_SPREAD = tl.constexpr(64.0)  # of λ within a head, beyond which a few channels would make up the whole residual
_HALF_RIDGE = tl.constexpr(32.0)  # float16 holds q / λ if λ is within this factor of 1


@triton.jit
def condition_of_keys(keys, weights):
    """What the chunk's own keys add at each token: k_tᵀ A_t k_t / k_tᵀ k_t from A = 0, whose mean is the measure."""
    overlaps, wide = product(keys, tl.trans(keys)), keys.to(tl.float32)
    return tl.sum(overlaps * overlaps * tl.abs(weights), 1) / tl.maximum(tl.sum(wide * wide, 1), 1e-30)


@triton.jit
def condition_of_state(a, diagonal):
    wide = a.to(tl.float32)
    return tl.sum(tl.sum(wide * wide, 1), 0) / tl.maximum(tl.sum(diagonal.to(tl.float32), 0), 1e-30)


@triton.jit
def ridge_fits(roots, inside, dtype: tl.constexpr):
    """`roots` are 1 / √λ."""
    most, least = tl.max(tl.where(inside, roots * roots, 0.0), 0), tl.min(tl.where(inside, roots * roots, 1e38), 0)
    fits = most <= _RIDGE_SPREAD * least
    if dtype == tl.float16:
        fits &= (most <= _HALF_RIDGE) & (least >= 1 / _HALF_RIDGE)
    return fits
