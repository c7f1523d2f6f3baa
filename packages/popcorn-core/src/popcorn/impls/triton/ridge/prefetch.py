# mypy: allow-untyped-defs, allow-incomplete-defs
"""Asks the L2 cache for a tile ahead of its load.

Outside a loop, Triton waits for each tile before it asks for the next, and these kernels have only two programs on a
multiprocessor to fill those waits.
"""

import triton
import triton.language as tl


@triton.jit
def prefetch_tile(X, first, rows, HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """For a `load_tile` of whole rows of 16-bit numbers. Other tiles and other makers' GPUs go without."""
    if X.dtype.element_ty.primitive_bitwidth == 16 and tl.target_info.is_cuda():
        line = tl.arange(0, ROWS * WIDTH // 64)
        row, col = tl.minimum(line // (WIDTH // 64), rows - 1), tl.minimum(line % (WIDTH // 64) * 64, DIM - 1)
        if rows > 0:
            at = X + first * DIM + col + row.to(tl.int64) * (HEADS * DIM)
            tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], tl.int32, is_pure=False, pack=1)
