# mypy: allow-untyped-defs, allow-incomplete-defs
"""y = scale · f(a) · b for any device function f of `activation_functions`, with or without b.

Dense tensors are taken as one long row. Others, such as the halves of a packed projection, are read in place by tiles.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, as_rows, count_rows, empty_rows
from popcorn.impls.triton.common.activation_functions import (
    gelu_erf,
    gelu_tanh,
    log_logistic,
    logistic,
    silu,
    squared_relu,
)
from popcorn.impls.triton.common.tiles import aligned, strip, tile_rows, tiles_for, unit_of
from popcorn.plugin import differentiable


@triton.jit
def _evaluate(A, B, DY, Out, DB, a_at, b_at, dy_at, out_at, inside, scale, FUNCTION: tl.constexpr):
    """Writes y to Out; or with DY, the gradients of a and b to Out and DB."""
    value, slope = FUNCTION(tl.load(A + a_at, inside).to(tl.float32))
    factor = scale
    if DY is not None:
        factor *= tl.load(DY + dy_at, inside).to(tl.float32)
    if Out is not None:
        out = factor * (value if DY is None else slope)
        if B is not None:
            out *= tl.load(B + b_at, inside).to(tl.float32)
        tl.store(Out + out_at, out, inside)
    if DB is not None:
        tl.store(DB + out_at, factor * value, inside)


@Launcher
@triton.jit(do_not_specialize=["size"])
def _dense_kernel(A, B, DY, Out, DB, size, scale, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    at = start + tl.arange(0, BLOCK)
    if start + BLOCK <= size:  # without a mask, loads are wide whatever the size
        _evaluate(A, B, DY, Out, DB, at, at, at, at, None, scale, FUNCTION)
    else:
        _evaluate(A, B, DY, Out, DB, at, at, at, at, at < size, scale, FUNCTION)


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "a_stride", "b_stride", "dy_stride"])
def _strided_kernel(
    A, B, DY, Out, DB, rows, width, a_stride, b_stride, dy_stride, scale,
    FUNCTION: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    col, exists, band, _ = strip(width, UNIT, COLS)
    row = tile_rows(band, ROWS)
    a_at, b_at = row * aligned(a_stride, UNIT) + col, row * aligned(b_stride, UNIT) + col
    dy_at, out_at = row * aligned(dy_stride, UNIT) + col, row * aligned(width, UNIT) + col
    _evaluate(A, B, DY, Out, DB, a_at, b_at, dy_at, out_at, (row < rows) & exists, scale, FUNCTION)


@tunable
def _tiling(itemsize: int, inputs: int) -> list[tuple[int, int]]:
    """Warps, and elements for each program."""
    return [(4, 1024), (4, 2048), (8, 2048), (8, 4096), (4, 512), (16, 4096)]


def _launch(
    function: Any, scale: float, a: Tensor, b: Tensor | None, dy: Tensor | None, out: Tensor | None, db: Tensor | None
) -> None:
    width = a.shape[-1]
    a, a_stride = as_rows(a)
    b, b_stride = (None, width) if b is None else as_rows(b)
    dy, dy_stride = (None, width) if dy is None else as_rows(dy)
    warps, block = _tiling(a.get_device(), a.element_size(), 1 + (b is not None) + (dy is not None))
    tensors = a, b, dy, out, db
    if a_stride == b_stride == dy_stride == width:
        _dense_kernel(-(-a.numel() // block), warps, tensors, (a.numel(),), (scale,), (function, block))
        return
    rows, sizes = count_rows(a), (width, a_stride, b_stride, dy_stride)
    tiles = tiles_for(rows, width, block, block)
    constants = function, unit_of(*sizes), tiles.rows, tiles.cols
    _strided_kernel(tiles.bands * tiles.strips, warps, tensors, (rows, *sizes), (scale,), constants)


def _fwd(needs: Needs, a: Tensor, b: Tensor | None, function: Any, scale: float) -> tuple[Tensor, Tensors]:
    y = empty_rows(a)
    _launch(function, scale, a, b, None, y, None)
    return y, (a, b if needs[0] else None)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (a, b), (function, scale) = saved, constants[2:]
    da, db = (empty_rows(a) if need else None for need in needs[:2])
    _launch(function, scale, a, b, grads[0], da, db)
    return da, db


activate = differentiable(_fwd, _bwd)


def gelu(x: Tensor, approximate: str) -> Tensor:
    return activate(x, None, gelu_tanh if approximate == "tanh" else gelu_erf, 1.0)


def sigmoid(x: Tensor) -> Tensor:
    return activate(x, None, logistic, 1.0)


def log_sigmoid(x: Tensor, temperature: float) -> Tensor:
    return activate(x, None, log_logistic, 1 / temperature)


def swish(x: Tensor) -> Tensor:
    return activate(x, None, silu, 1.0)


def sqrelu(x: Tensor) -> Tensor:
    return activate(x, None, squared_relu, 1.0)


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return activate(a, b, silu, 1.0)


def geglu(a: Tensor, b: Tensor) -> Tensor:
    return activate(a, b, gelu_tanh, 1.0)
