# mypy: allow-untyped-defs, allow-incomplete-defs
"""`hadamard_transform` in Triton. H is a Kronecker power, so each bit of the column index is transformed by itself."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, as_rows, count_rows, empty_rows
from popcorn.plugin import differentiable


@triton.jit
def _sign(row, col):
    """An entry of Sylvester's matrix: −1 where the indices share an odd number of bits."""
    shared = row & col
    for level in tl.static_range(5):
        shared ^= shared >> (16 >> level)
    return 1.0 - 2 * (shared & 1)


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _kernel(
    X, Y, rows, stride, scale, WIDTH: tl.constexpr, TILE: tl.constexpr, MATRIX: tl.constexpr, BITS: tl.constexpr
):
    """Writes one tile: several rows, or a part of one. A part is a signed sum over all of its row's parts.

    A product with H of size MATRIX takes the tile's top bits, and butterflies take the lowest BITS. The product is
    exact, as its operands are the inputs and ±1, and leaves the butterflies nothing to exchange between warps.
    """
    PARTS: tl.constexpr = (WIDTH + TILE - 1) // TILE
    tile, lane = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    row = tile // PARTS * (TILE * PARTS // WIDTH) + lane // WIDTH
    index = tl.arange(0, MATRIX)
    signs = _sign(index[:, None], index[None, :])
    total = tl.zeros((MATRIX, TILE // MATRIX) if MATRIX > 1 else (TILE,), tl.float32)
    for part in range(PARTS):
        x = tl.load(X + row * stride + tl.cast(part, tl.int64) * TILE + lane % WIDTH, row < rows)
        sign = _sign(tl.program_id(0) % PARTS, part)
        if MATRIX > 1:
            total = tl.dot((sign * signs).to(x.dtype), x.reshape(total.shape), total)
        else:
            total += sign * x.to(tl.float32)
    y = total.reshape(TILE)
    for bit in tl.static_range(BITS):
        pairs = y.reshape(TILE >> (bit + 1), 2, 1 << bit)
        both = tl.sum(pairs, 1, keep_dims=True)
        y = tl.where(tl.arange(0, 2)[None, :, None] == 0, both, both - 2 * pairs).reshape(TILE)
    tl.store(Y + tile * TILE + lane, y * scale, row < rows)


@tunable
def _tiling(width: int, itemsize: int) -> list[tuple[int, int, int, int]]:
    """Warps, tile, the size of the matrix, and a cap on registers. Butterflies are only quick within one warp."""
    if width <= 1024:
        return [(1, 1024, 1, 255), (1, 2048, 1, 255)]
    if width == 2048 or itemsize > 2:
        return [(1, tile, 1, 255) for tile in (4096, 2048) if tile <= width]
    choices = [(4, 16384, 64, 255), (4, 16384, 64, 168), (4, 8192, 64, 255), (4, 8192, 64, 128), (4, 4096, 64, 255)]
    return [choice for choice in choices if choice[1] <= width]


def _transform(x: Tensor, scale: float) -> Tensor:
    width, y = x.shape[-1], empty_rows(x)
    x, stride = as_rows(x)
    warps, tile, matrix, registers = _tiling(x.get_device(), width, x.element_size())
    constants = (width, tile, matrix, (min(width, tile) // matrix).bit_length() - 1)
    _kernel(-(-x.numel() // tile), warps, (x, y), (count_rows(x), stride), (float(scale),), constants, 1, registers)
    return y


def _fwd(needs: Needs, x: Tensor, scale: float) -> tuple[Tensor, Tensors]:
    return _transform(x, scale), ()


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    return (_transform(grads[0], constants[1]),)  # the matrix is symmetric


_apply = differentiable(_fwd, _bwd)


def hadamard_transform(x: Tensor, scale: float) -> Tensor:
    return _apply(x, scale)
