# mypy: allow-untyped-defs, allow-incomplete-defs
"""`softmax` in Triton. Rows that fit a program are read once; wider ones twice, the second time mostly from L2."""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, as_rows, block_for, count_rows, empty_rows
from popcorn.impls._logsumexp_tl import absorb
from popcorn.plugin import differentiable


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _tile_kernel(X, DY, Out, rows, width, x_stride, dy_stride, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Writes softmax(X); or with DY, where X holds the probabilities, the gradient."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (col < width)
    if DY is None:
        x = tl.load(X + row * x_stride + col, inside, float("-inf")).to(tl.float32)
        powers = tl.exp(x - tl.max(x, 1)[:, None])
        out = powers * (1 / tl.sum(powers, 1))[:, None]
    else:
        y = tl.load(X + row * x_stride + col, inside, 0.0).to(tl.float32)
        dy = tl.load(DY + row * dy_stride + col, inside, 0.0).to(tl.float32)
        out = y * (dy - tl.sum(y * dy, 1)[:, None])
    tl.store(Out + row * width + col, out, inside)


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _loop_kernel(X, DY, Out, rows, width, x_stride, dy_stride, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The same for one row. The second pass runs backwards, to start with what is still cached."""
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    blocks = tl.cdiv(width, BLOCK)
    peak = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    for block in range(blocks):
        col = block * BLOCK + lanes
        if DY is None:
            x = tl.load(X + row * x_stride + col, col < width, float("-inf")).to(tl.float32)
            peak, total = absorb(peak, total, x)
        else:
            y = tl.load(X + row * x_stride + col, col < width, 0.0).to(tl.float32)
            total += y * tl.load(DY + row * dy_stride + col, col < width, 0.0).to(tl.float32)
    summed = tl.sum(total, 0)
    for block in range(blocks):
        col = (blocks - 1 - block) * BLOCK + lanes
        x = tl.load(X + row * x_stride + col, col < width, eviction_policy="evict_first").to(tl.float32)
        if DY is None:
            out = tl.exp(x - peak) * (1 / summed)
        else:
            dy = tl.load(DY + row * dy_stride + col, col < width, eviction_policy="evict_first")
            out = x * (dy.to(tl.float32) - summed)
        tl.store(Out + row * width + col, out, col < width, eviction_policy="evict_first")


@functools.cache
def _tiling(block: int, itemsize: int, backward: bool) -> tuple[bool, int, int, int]:
    """Whether to loop; warps, rows and block. From a sweep in bfloat16 on an H100."""
    if block > (65536 // itemsize if backward else 32768):  # the row would not fit the registers
        return True, 32, 1, 16384
    return False, min(16, max(4, block // 1024)), max(1, 2048 // block), block


def _launch(x: Tensor, dy: Tensor | None) -> Tensor:
    width, rows = x.shape[-1], count_rows(x)
    x, x_stride = as_rows(x)
    dy, dy_stride = (None, 0) if dy is None else as_rows(dy)
    out = empty_rows(x)
    loops, warps, tile_rows, block = _tiling(block_for(width), x.element_size(), dy is not None)
    kernel = _loop_kernel if loops else _tile_kernel
    kernel(-(-rows // tile_rows), warps, (x, dy, out), (rows, width, x_stride, dy_stride), (), (tile_rows, block))
    return out


def _fwd(needs: Needs, x: Tensor) -> tuple[Tensor, Tensors]:
    y = _launch(x, None)
    return y, (y,)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    return (_launch(saved[0], grads[0]),)


_apply = differentiable(_fwd, _bwd)


def softmax(x: Tensor) -> Tensor:
    return _apply(x)
