# mypy: allow-untyped-defs, allow-incomplete-defs
"""Brings a transposed tile into the registers that hold a product's sums."""

import triton
import triton.language as tl


@triton.jit
def transposed_sums(rows, onto=None, sign: tl.constexpr = 1):
    """onto + sign · rowsᵀ in float32.

    A loop prefetches a transposed tile only if it is an operand, so 16-bit tiles are multiplied by the identity.
    """
    if rows.dtype == tl.float32:
        result = sign * tl.trans(rows) if onto is None else onto + sign * tl.trans(rows)
    else:
        row = tl.arange(0, rows.shape[0])
        result = tl.dot(tl.trans(rows), tl.where(row[:, None] == row[None, :], sign, 0.0).to(rows.dtype), onto)
    return result
