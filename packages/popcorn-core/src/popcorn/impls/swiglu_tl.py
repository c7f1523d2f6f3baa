# mypy: allow-untyped-defs, allow-incomplete-defs
"""`swiglu` in Triton. The halves of one packed projection are read in place."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, as_rows, count_rows, empty_rows
from popcorn.plugin import differentiable

_WARPS, _BLOCK = 4, 1024  # within 1% of the best of a sweep on an H100


@Launcher
@triton.jit
def _kernel(A, B, DY, Out, DB, width, a_stride, b_stride, dy_stride, PACKED: tl.constexpr, BLOCK: tl.constexpr):
    """Writes y to Out, or with DY the gradients to Out and DB. Unless PACKED, everything is one long row."""
    block = tl.program_id(0).to(tl.int64)
    row = block * 0
    if PACKED:
        row = (tl.program_id(0) // tl.cdiv(width, BLOCK)).to(tl.int64)
        block -= row * tl.cdiv(width, BLOCK)
    col = block * BLOCK + tl.arange(0, BLOCK)
    inside = col < width
    a = tl.load(A + row * a_stride + col, inside).to(tl.float32)
    b = tl.load(B + row * b_stride + col, inside).to(tl.float32)
    gate = tl.sigmoid(a)
    if DY is None:
        tl.store(Out + row * width + col, a * gate * b, inside)
    else:
        dy = tl.load(DY + row * dy_stride + col, inside).to(tl.float32)
        tl.store(Out + row * width + col, dy * b * gate * (1 + a * (1 - gate)), inside)
        tl.store(DB + row * width + col, dy * a * gate, inside)


def _launch(a: Tensor, b: Tensor, dy: Tensor | None, out: Tensor, db: Tensor | None) -> None:
    width = a.shape[-1]
    (a, a_stride), (b, b_stride) = as_rows(a), as_rows(b)
    dy, dy_stride = (None, width) if dy is None else as_rows(dy)
    if a_stride == b_stride == dy_stride == width:
        size = a.numel()
        _kernel(-(-size // _BLOCK), _WARPS, (a, b, dy, out, db), (size, 0, 0, 0), (), (False, _BLOCK))
    else:
        programs, integers = count_rows(a) * -(-width // _BLOCK), (width, a_stride, b_stride, dy_stride)
        _kernel(programs, _WARPS, (a, b, dy, out, db), integers, (), (True, _BLOCK))


def _fwd(needs: Needs, a: Tensor, b: Tensor) -> tuple[Tensor, Tensors]:
    y = empty_rows(a)
    _launch(a, b, None, y, None)
    return y, (a, b)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    a, b = saved
    da, db = empty_rows(a), empty_rows(b)
    _launch(a, b, grads[0], da, db)
    return da, db


_apply = differentiable(_fwd, _bwd)


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return _apply(a, b)
