# mypy: allow-untyped-defs, allow-incomplete-defs
"""The statistics of a softmax, from one read of each row.

The logits are z = scale · u with scale > 0, where u is the input x or, under a softcap, tanh(x / scale). A row has a
`peak`, its largest u; a `total`, Σ e^(scale · (u − peak)); and if asked for, a `plain` sum of u.

A few wide rows would leave most of the chip idle. Then a first launch measures `pieces` of each row, and a second is
told how many are to be `merged`. Both are the same compiled kernel, so no number of rows compiles anything new.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import multiprocessors
from popcorn.impls.triton.common.activation_functions import LOG2_E
from popcorn.impls.triton.common.peeling import ALIGNED, PEELED, body_at, body_block, edges, peel

MOST_PIECES = tl.constexpr(16)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # the initial peak; −∞ would give NaN on masked rows
_WIDEST_WHOLE = 65536
_SHORTEST_PIECE = 8192


@triton.jit
def soft_capped(x, scale, CAPPED: tl.constexpr):
    u = x.to(tl.float32)
    if CAPPED and x.dtype == tl.bfloat16:  # the hardware's tanh is accurate to only 11 bits
        u = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [u * (1 / scale)], tl.float32, True, 1)
    elif CAPPED and x.dtype == tl.float32:
        u = libdevice.tanh(u * (1 / scale))
    elif CAPPED:
        u = 1 - 2 / (1 + tl.exp2(u * (2 * LOG2_E / scale)))
    return u


@triton.jit
def power(gap, scale):
    """e^(scale · gap). Subtracting the peak first keeps rows of huge entries, such as masks, exact."""
    return tl.exp2(gap * (scale * LOG2_E))


@triton.jit
def _read(Where, inside, scale, CAPPED: tl.constexpr):
    u = soft_capped(tl.load(Where, inside, float("-inf")), scale, CAPPED)
    return tl.where(inside, u, float("-inf")) if CAPPED else u


@triton.jit
def scan(
    X, start, length, scale,
    CAPPED: tl.constexpr, PLAIN: tl.constexpr, ALIGNMENT: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each 16 bytes of the block have statistics of their own, so threads need not meet until the row ends.

    Several rows at once must fit the block.
    """
    ROWS: tl.constexpr = start.shape[0]
    VECTOR: tl.constexpr = 128 // X.dtype.element_ty.primitive_bitwidth
    LANES: tl.constexpr = BLOCK // VECTOR
    head, body = peel(start, length, ALIGNMENT)
    Body = body_at(X, start + head, PEELED)
    if ALIGNMENT != ALIGNED:
        edge_col, on_edge = edges(head, body, length)
        edge = _read(X + start + edge_col, on_edge, scale, CAPPED)
    peaks = tl.full((ROWS, LANES), LOWEST, tl.float32)
    totals = tl.zeros((ROWS, LANES), tl.float32)
    plains = tl.zeros((ROWS, LANES), tl.float32)
    for first in tl.range(0, tl.max(body) if ROWS == 1 else BLOCK, BLOCK, num_stages=STAGES):
        col = first + tl.arange(0, BLOCK)[None, :]
        u = _read(Body + col, col < body, scale, CAPPED)
        if PLAIN:
            plains += tl.sum(tl.reshape(tl.where(col < body, u, 0.0), (ROWS, LANES, VECTOR)), 2)
        u = tl.reshape(u, (ROWS, LANES, VECTOR))
        higher = tl.maximum(peaks, tl.max(u, 2))
        totals = totals * power(peaks - higher, scale) + tl.sum(power(u - higher[:, :, None], scale), 2)
        peaks = higher
    peak = tl.max(peaks, 1)[:, None]
    if ALIGNMENT != ALIGNED:
        peak = tl.maximum(peak, tl.max(edge, 1)[:, None])
    total = tl.sum(totals * power(peaks - peak, scale), 1)[:, None]
    plain = tl.sum(plains, 1)[:, None] if PLAIN else tl.zeros_like(total)
    if ALIGNMENT != ALIGNED:
        total += tl.sum(power(edge - peak, scale), 1)[:, None]
        if PLAIN:
            plain += tl.sum(tl.where(on_edge, edge, 0.0), 1)[:, None]
    return peak, total, plain


@triton.jit
def own_rows(pieces, ROWS: tl.constexpr):
    return (tl.program_id(0) // pieces).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def own_piece(wanted, width, pieces):
    """The first column and the length of this program's part of each row."""
    span = tl.cdiv(width, pieces * 64) * 64
    first = tl.program_id(0) % pieces * span
    return first, tl.where(wanted, tl.minimum(span, width - first), 0)


@triton.jit
def merge(Partial, row, wanted, merged, scale):
    piece = tl.arange(0, MOST_PIECES)[None, :]
    Own, inside = Partial + (row * merged + piece) * 3, wanted & (piece < merged)
    peaks, totals, plains = tl.load(Own, inside, LOWEST), tl.load(Own + 1, inside, 0.0), tl.load(Own + 2, inside, 0.0)
    peak = tl.max(peaks, 1)[:, None]
    return peak, tl.sum(totals * power(peaks - peak, scale), 1)[:, None], tl.sum(plains, 1)[:, None]


@triton.jit
def row_statistics(
    X, Partial, row, wanted, width, stride, pieces, merged, scale,
    CAPPED: tl.constexpr, PLAIN: tl.constexpr, ALIGNMENT: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The statistics of the `wanted` rows, which are those of whole rows only where `pieces` is 1."""
    first, length = own_piece(wanted, width, pieces)
    if Partial is None:
        peak, total, plain = scan(X, row * stride, length, scale, CAPPED, PLAIN, ALIGNMENT, BLOCK, STAGES)
    elif merged > 0:
        peak, total, plain = merge(Partial, row, wanted, merged, scale)
    else:
        peak, total, plain = scan(X, row * stride + first, length, scale, CAPPED, PLAIN, ALIGNMENT, BLOCK, STAGES)
        if pieces > 1:
            Own = Partial + tl.program_id(0) * 3 + tl.zeros_like(length)
            tl.store(Own, peak)
            tl.store(Own + 1, total)
            tl.store(Own + 2, plain)
    return peak, total, plain


@tunable
def _scan_settings(block: int, itemsize: int) -> list[tuple[int, int, int, int]]:
    """Warps, rows, block and pipeline stages."""
    if block <= 2048:
        tiles = (1, 2048), (1, 1024), (2, 2048), (4, 2048)
        return [(warps, max(1, tile // block), block, 1) for warps, tile in tiles] + [(1, 1, min(block, 512), 1)]
    small = [(4, 1, 2048, 1), (2, 1, 1024, 1), (4, 1, 2048, 3), (8, 1, 4096, 1)]
    large = [(16, 1, 8192, 1), (8, 1, 4096, 3), (16, 1, 8192, 3), (32, 1, 16384, 1)]
    return small if block <= 16384 else [*large, *small]


def scan_tiling(x: Tensor, width: int) -> tuple[int, int, int, int]:
    return _scan_settings(x.get_device(), min(body_block(width), 2 * _WIDEST_WHOLE), x.element_size())


def split_rows(x: Tensor, rows: int, width: int) -> tuple[int, Any]:
    """Into how many pieces to cut each row, and room for their statistics if rows of this width are ever cut."""
    if width <= _WIDEST_WHOLE:
        return 1, None
    wish = 4 * multiprocessors(x.get_device()) // max(rows, 1)
    pieces = max(1, min(wish, width // _SHORTEST_PIECE, MOST_PIECES.value))
    return pieces, x.new_empty(3 * rows * pieces if pieces > 1 else 1, dtype=torch.float32)


def launches(pieces: int) -> tuple[tuple[int, int], ...]:
    """`pieces` and `merged` for each launch."""
    return ((1, 0),) if pieces == 1 else ((pieces, 0), (1, pieces))
