# mypy: allow-untyped-defs, allow-incomplete-defs
"""`softmax` in Triton. Rows that fit a program are read once; wider ones twice, the second time mostly from L2.

Each kernel writes softmax(X); or with DY, where X holds the probabilities, the gradient.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, as_rows, count_rows, empty_rows
from popcorn.impls.triton.common.peeling import ALIGNED, PEELED, alignment, body_at, body_block, edges, peel
from popcorn.impls.triton.common.softmax_statistics import (
    MOST_PIECES,
    own_piece,
    own_rows,
    power,
    row_statistics,
    split_rows,
)
from popcorn.plugin import differentiable


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "x_stride", "dy_stride"])
def _tile_kernel(
    X, DY, Out, rows, width, x_stride, dy_stride, ALIGNMENT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row = own_rows(1, ROWS)
    length = tl.where(row < rows, width, 0)
    head, body = peel(row * width, length, ALIGNMENT)
    col = tl.arange(0, BLOCK)[None, :]
    edge_col, on_edge = edges(head, body, length)
    PADDING: tl.constexpr = float("-inf") if DY is None else 0.0
    x = tl.load(body_at(X, row * x_stride + head, ALIGNMENT) + col, col < body, PADDING).to(tl.float32)
    if ALIGNMENT != ALIGNED:
        edge = tl.load(X + row * x_stride + edge_col, on_edge, PADDING).to(tl.float32)
    if DY is None:
        peak = tl.max(x, 1)[:, None]
        if ALIGNMENT != ALIGNED:
            peak = tl.maximum(peak, tl.max(edge, 1)[:, None])
        x = power(x - peak, 1.0)
        total = tl.sum(x, 1)[:, None]
        if ALIGNMENT != ALIGNED:
            edge = power(edge - peak, 1.0)
            total += tl.sum(edge, 1)[:, None]
            edge *= 1 / total
        out = x * (1 / total)
    else:
        dy = tl.load(body_at(DY, row * dy_stride + head, ALIGNMENT) + col, col < body, 0.0).to(tl.float32)
        if ALIGNMENT != ALIGNED:
            dy_edge = tl.load(DY + row * dy_stride + edge_col, on_edge, 0.0).to(tl.float32)
        dot = tl.sum(x * dy, 1)[:, None]
        if ALIGNMENT != ALIGNED:
            dot += tl.sum(edge * dy_edge, 1)[:, None]
            edge *= dy_edge - dot
        out = x * (dy - dot)
    tl.store(body_at(Out, row * width + head, PEELED) + col, out, col < body)
    if ALIGNMENT != ALIGNED:
        tl.store(Out + row * width + edge_col, edge, on_edge)


@triton.jit
def _dot(Y, DY, y_start, dy_start, head, body, length, ALIGNMENT: tl.constexpr, BLOCK: tl.constexpr):
    YBody, DYBody = body_at(Y, y_start + head, ALIGNMENT), body_at(DY, dy_start + head, ALIGNMENT)
    products = tl.zeros((1, BLOCK), tl.float32)
    for first in range(0, tl.max(body), BLOCK):
        col = first + tl.arange(0, BLOCK)[None, :]
        y, dy = tl.load(YBody + col, col < body, 0.0), tl.load(DYBody + col, col < body, 0.0)
        products += y.to(tl.float32) * dy.to(tl.float32)
    dot = tl.sum(products)
    if ALIGNMENT != ALIGNED:
        edge_col, on_edge = edges(head, body, length)
        edge, dy_edge = tl.load(Y + y_start + edge_col, on_edge, 0.0), tl.load(DY + dy_start + edge_col, on_edge, 0.0)
        dot += tl.sum(edge.to(tl.float32) * dy_edge.to(tl.float32))
    return dot


@triton.jit
def _write(X, DY, Out, col, inside, shift, factor):
    x = tl.load(X + col, inside, eviction_policy="evict_first").to(tl.float32)
    if DY is None:
        out = power(x - shift, 1.0) * factor
    else:
        out = x * (tl.load(DY + col, inside, eviction_policy="evict_first").to(tl.float32) - shift)
    tl.store(Out + col, out, inside, eviction_policy="evict_first")


@Launcher
@triton.jit(do_not_specialize=["width", "x_stride", "dy_stride", "pieces", "merged"])
def _loop_kernel(
    X, DY, Partial, Out, width, x_stride, dy_stride, pieces, merged,
    ALIGNMENT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program has one row or a piece of it. The second pass runs backwards, to start with what is still cached."""
    row = own_rows(pieces, 1)
    first, length = own_piece(row >= 0, width, pieces)
    x_start, dy_start, out_start = row * x_stride + first, row * dy_stride + first, row * width + first
    head, body = peel(out_start, length, ALIGNMENT)
    if DY is None:
        shift, total, _ = row_statistics(
            X, Partial, row, row >= 0, width, x_stride, pieces, merged, 1.0, False, False, ALIGNMENT, BLOCK, 1
        )
        factor = 1 / total
    else:
        factor = 1.0
        if Partial is not None and merged > 0:
            piece = tl.arange(0, MOST_PIECES)[None, :]
            shift = tl.sum(tl.load(Partial + row * merged + piece, piece < merged, 0.0))
        else:
            shift = _dot(X, DY, x_start, dy_start, head, body, length, ALIGNMENT, BLOCK)
            if Partial is not None and pieces > 1:
                tl.store(Partial + tl.program_id(0), shift)
    if pieces == 1 or merged > 0:
        XBody, OutBody = body_at(X, x_start + head, ALIGNMENT), body_at(Out, out_start + head, PEELED)
        DYBody = None if DY is None else body_at(DY, dy_start + head, ALIGNMENT)
        blocks = tl.cdiv(tl.max(body), BLOCK)
        for block in range(blocks):
            col = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)[None, :]
            _write(XBody, DYBody, OutBody, col, col < body, shift, factor)
        if ALIGNMENT != ALIGNED:
            edge_col, on_edge = edges(head, body, length)
            _write(
                X + x_start, None if DY is None else DY + dy_start, Out + out_start, edge_col, on_edge, shift, factor
            )


@tunable
def _tiling(block: int, itemsize: int, backward: bool) -> list[tuple[int, int, int]]:
    """Warps, rows and block. A block that is shorter than the row loops; the longer it is, the fewer rows share L2."""
    if block <= 2048:
        tiles = (4, 2048), (4, 4096), (2, 2048), (1, 1024)
        return [(warps, max(1, tile // block), block) for warps, tile in tiles]
    if block > (65536 // itemsize if backward else 32768):  # the row would not fit the registers
        sizes = (16384, 32768, 8192) if block <= 65536 else (32768, 16384, 8192)
        return [(min(size // 512, 32), 1, size) for size in sizes if size < block]
    return [
        (warps, 1, block) for warps in dict.fromkeys((min(block // 1024, 16), min(block // 512, 32), block // 2048))
    ]


def _launch(x: Tensor, dy: Tensor | None) -> Tensor:
    width, rows = x.shape[-1], count_rows(x)
    x, x_stride = as_rows(x)
    dy, dy_stride = (None, width) if dy is None else as_rows(dy)
    out, whole, aligned = empty_rows(x), body_block(width), alignment(width, x_stride, dy_stride)
    warps, tile_rows, block = _tiling(x.get_device(), min(whole, 131072), x.element_size(), dy is not None)
    sizes = width, x_stride, dy_stride
    if block == whole:
        _tile_kernel(-(-rows // tile_rows), warps, (x, dy, out), (rows, *sizes), (), (aligned, tile_rows, block))
        return out
    pieces, partial = split_rows(x, rows, width)
    for merged in (0, pieces) if pieces > 1 else (0,):
        _loop_kernel(rows * pieces, warps, (x, dy, partial, out), (*sizes, pieces, merged), (), (aligned, block))
    return out


def _fwd(needs: Needs, x: Tensor) -> tuple[Tensor, Tensors]:
    y = _launch(x, None)
    return y, (y,)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    return (_launch(saved[0], grads[0]),)


_apply = differentiable(_fwd, _bwd)


def softmax(x: Tensor) -> Tensor:
    return _apply(x)
