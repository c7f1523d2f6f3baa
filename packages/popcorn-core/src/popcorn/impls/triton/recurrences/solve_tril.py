# mypy: allow-untyped-defs, allow-incomplete-defs
"""`solve_tril` in Triton. Each round joins the inverses of neighbouring diagonal blocks, by two matrix products."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, block_for, empty_rows
from popcorn.plugin import dense, differentiable


@triton.jit
def _product(a, b, dtype: tl.constexpr):
    """a · b. One TF32 product is accurate enough for bfloat16; other dtypes need three."""
    return tl.dot(a, b, input_precision="tf32" if dtype == tl.bfloat16 else "tf32x3")


@Launcher
@triton.jit(do_not_specialize=["seq"])
def _kernel(X, DY, Out, seq, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Inverts one chunk of X. With DY, X is that inverse, and Out gets the gradient −Xᵀ · DY · Xᵀ."""
    dtype: tl.constexpr = X.dtype.element_ty
    chunks, chunk = tl.cdiv(seq, SIZE), (tl.program_id(0) // HEADS).to(tl.int64)
    row, col, start = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :], chunk % chunks * SIZE
    at = ((chunk // chunks * seq + start + row) * HEADS + tl.program_id(0) % HEADS) * SIZE + col
    inside = (row < SIZE) & (start + row < seq) & (col < SIZE)
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    if DY is None:
        lower = tl.where(row > col, -x, 0.0)
        out = tl.where(row == col, 1.0, tl.where(row >> 1 == col >> 1, lower, 0.0))
        for level in tl.static_range(1, BLOCK.bit_length() - 1):
            corners = tl.where((row >> level) ^ 1 == col >> level, lower, 0.0)
            out = tl.where((row >> level) ^ 1 == col >> level, _product(_product(out, corners, dtype), out, dtype), out)
    else:
        dy = tl.where(row > col, tl.load(DY + at, inside, 0.0).to(tl.float32), 0.0)
        out = tl.where(row > col, -_product(_product(tl.trans(x), dy, dtype), tl.trans(x), dtype), 0.0)
    tl.store(Out + at, out, inside)


def _launch(x: Tensor, dy: Tensor | None) -> Tensor:
    (batch, seq, heads, size), out = x.shape, empty_rows(x)
    block = max(block_for(size), 16)
    _kernel(batch * -(-seq // size) * heads, block // 16, (dense(x), dy, out), (seq,), (), (heads, size, block))
    return out


def _fwd(needs: Needs, A: Tensor) -> tuple[Tensor, Tensors]:
    inverse = _launch(A, None)
    return inverse, (inverse,)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    return (_launch(saved[0], dense(grads[0])),)


_apply = differentiable(_fwd, _bwd)


def solve_tril(A: Tensor) -> Tensor:
    return _apply(A)
