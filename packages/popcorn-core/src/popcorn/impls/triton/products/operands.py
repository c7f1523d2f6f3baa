# mypy: allow-untyped-defs, allow-incomplete-defs
"""Reads and writes tiles of matrices, through pointers or through descriptors for the tensor memory accelerator (TMA).

On the device, a `span` is a group's first row, its number of rows, and the tile's first row within it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

MOST_ROWS = 2**30
_MOST_ROWS = tl.constexpr(MOST_ROWS)


class Weights(NamedTuple):
    """One matrix for each group, or a pair of them. A pair may be the halves of one tensor, which is given twice."""

    first: Tensor
    second: Tensor | None
    inputs: int
    outputs: int
    input_first: bool  # stored as [inputs, outputs]
    packed: bool = False

    def transposed(self) -> "Weights":
        return Weights(self.first, self.second, self.outputs, self.inputs, not self.input_first, self.packed)

    def to(self, dtype: torch.dtype) -> "Weights":
        first = self.first.to(dtype)
        second = first if self.packed else None if self.second is None else self.second.to(dtype)
        return self._replace(first=first, second=second)

    def operands(self, depth: int, cols: int, tma: bool) -> tuple[Any, Any]:
        if not tma:
            return self.first, self.second
        stored = (
            (self.inputs, self.outputs, depth, cols) if self.input_first else (self.outputs, self.inputs, cols, depth)
        )
        return matrices(self.first, *stored), None if self.second is None else matrices(self.second, *stored)


def matrices(x: Tensor, height: int, width: int, rows: int, cols: int) -> TensorDescriptor:
    """A stack of [height, width] matrices, in tiles of [rows, cols]."""
    return TensorDescriptor(
        x, [x.numel() // (height * width), height, width], [height * width, width, 1], [1, rows, cols]
    )


def ragged(x: Tensor | None, rows: int, cols: int, tma: bool) -> Any:
    """x, or a descriptor of its rows that stops at the end of whichever group is asked for.

    TMA checks coordinates against a fixed shape. So a group's end goes on an axis of its own, its rows are counted
    to finish at MOST_ROWS, and the first axis takes that many rows off again, as addresses wrap at 2**64. The idea
    is from Triton's `ragged_tma`.
    """
    if x is None or not tma:
        return x
    width = x.shape[-1]
    shape, strides = [MOST_ROWS + 1, MOST_ROWS + 1, MOST_ROWS, width], [2**64 // MOST_ROWS - width, width, width, 1]
    return TensorDescriptor(x, shape, strides, [1, 1, rows, cols])


@triton.jit
def either(second, X, Y):
    """Y if `second`, otherwise X. Descriptors take no `where`."""
    if second:
        X = Y
    return X


@triton.jit
def rows_of(span, width, ROWS: tl.constexpr, Slots=None, top_k=1):
    """Where a tile's rows start, and which are in the group. With Slots, row i is that of token Slots[i] // top_k."""
    start, size, first = span
    row = first + tl.arange(0, ROWS)[:, None]
    present, row = row < size, start + row
    if Slots is not None:
        row = tl.load(Slots + row, present, 0) // top_k
    return row.to(tl.int64) * width, present


@triton.jit
def load_rows(X, span, rows, first_col, width, COLS: tl.constexpr):
    """Zero outside the group. A descriptor goes by `span`, and a pointer by `rows`."""
    starts, present = rows
    if isinstance(X, tl.tensor):
        col = first_col + tl.arange(0, COLS)[None, :]
        tile = tl.load(X + starts + col, present & (col < width), 0.0)
    else:
        start, size, first = span
        tile = X.load([_MOST_ROWS, start + size, _MOST_ROWS - size + first, first_col]).reshape(starts.shape[0], COLS)
    return tile


@triton.jit
def store_rows(X, span, first_col, width, tile):
    if isinstance(X, tl.tensor):
        starts, present = rows_of(span, width, tile.shape[0])
        col = first_col + tl.arange(0, tile.shape[1])[None, :]
        tl.store(X + starts + col, tile, present & (col < width))
    else:
        start, size, first = span
        block = tile.to(X.dtype).reshape(1, 1, tile.shape[0], tile.shape[1])
        X.store([_MOST_ROWS, start + size, _MOST_ROWS - size + first, first_col], block)


@triton.jit
def _addresses(X, matrix, first_row, first_col, height, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    row, col = first_row + tl.arange(0, ROWS)[:, None], first_col + tl.arange(0, COLS)[None, :]
    return X + (tl.cast(matrix, tl.int64) * height + row) * width + col, (row < height) & (col < width)


@triton.jit
def _load_matrix(X, matrix, first_row, first_col, height, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    if isinstance(X, tl.tensor):
        addresses, inside = _addresses(X, matrix, first_row, first_col, height, width, ROWS, COLS)
        tile = tl.load(addresses, inside, 0.0)
    else:
        tile = X.load([matrix, first_row, first_col]).reshape(ROWS, COLS)
    return tile


@triton.jit
def store_matrix(X, matrix, first_row, first_col, height, width, tile):
    if isinstance(X, tl.tensor):
        addresses, inside = _addresses(X, matrix, first_row, first_col, height, width, tile.shape[0], tile.shape[1])
        tl.store(addresses, tile, inside)
    else:
        X.store([matrix, first_row, first_col], tile.to(X.dtype).reshape(1, tile.shape[0], tile.shape[1]))


@triton.jit
def add_product(total, x, y):
    """In the dtype of x. Three TF32 products keep float32's accuracy."""
    return tl.dot(x, y.to(x.dtype), total, input_precision="tf32x3" if x.dtype == tl.float32 else None)


@triton.jit
def load_weight(W, matrix, corner, shape, DEPTH: tl.constexpr, COLS: tl.constexpr, INPUT_FIRST: tl.constexpr):
    """A tile of one matrix. Its corner, the matrix's shape and the result are all in the order input, output."""
    if INPUT_FIRST:
        weight = _load_matrix(W, matrix, corner[0], corner[1], shape[0], shape[1], DEPTH, COLS)
    else:
        weight = _load_matrix(W, matrix, corner[1], corner[0], shape[1], shape[0], COLS, DEPTH).T
    return weight


@triton.jit
def columns(tile, PART: tl.constexpr, PARTS: tl.constexpr):
    """One of 2**n blocks of columns. An epilogue that goes block by block needs less memory of both kinds."""
    if PARTS > 1:
        halves = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        tile = columns(halves[2 * PART // PARTS], PART % (PARTS // 2), PARTS // 2)
    return tile
