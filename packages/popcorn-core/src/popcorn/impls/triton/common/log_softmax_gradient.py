# mypy: allow-untyped-defs, allow-incomplete-defs
"""The backward pass of every loss that is a function of one log-probability for each row.

The forward pass leaves four numbers for each row, so this is one read and one write. Rows without a gradient are not
read. See `softmax_statistics` for the terms.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import as_rows, count_rows, empty_rows
from popcorn.impls.triton.common.activation_functions import LOG2_E
from popcorn.impls.triton.common.peeling import ALIGNED, PEELED, alignment, body_at, body_block, edges, peel
from popcorn.impls.triton.common.softmax_statistics import soft_capped
from popcorn.plugin import dense

# What the upstream gradient holds.
EACH_ROW = tl.constexpr(0)
ALL_BUT_LAST = tl.constexpr(1)  # nothing for the last position of each sequence
ONE_NUMBER = tl.constexpr(2)  # a scalar, to be divided by the divisor that is stored after the rows' statistics


def empty_stats(x: Tensor, rows: int) -> Tensor:
    return x.new_empty(4 * rows + 1, dtype=torch.float32)


@triton.jit
def store_stats(Stats, row, inside, peak, log_total, slope, label):
    """`slope` is the result's derivative by −ln p(label), and a label of −1 makes that the logsumexp."""
    if Stats is not None:
        tl.store(Stats + row * 4, peak, inside)
        tl.store(Stats + row * 4 + 1, log_total, inside)
        tl.store(Stats + row * 4 + 2, slope, inside)
        tl.store(Stats + row * 4 + 3, label.to(tl.int32).to(tl.float32, bitcast=True), inside)


@triton.jit
def coefficients(live, weight, peak, log_total, width, scale, smoothing, z_loss, CAPPED: tl.constexpr):
    """The terms of `gradient` for rows whose loss has this weight. Those that are not `live` give zeros."""
    weight = tl.where(live, weight if CAPPED else weight * scale, 0.0)
    peak, log_total = tl.where(live, peak, 0.0), tl.where(live, log_total, 0.0)
    growth, spread = weight * (2 * z_loss * (scale * peak + log_total)), smoothing / width
    return peak, log_total * LOG2_E, weight, growth, spread, 1 - (smoothing - spread)


@triton.jit
def gradient(x, at_label, terms, scale, CAPPED: tl.constexpr):
    peak, log2_total, weight, growth, spread, target = terms
    u = soft_capped(x, scale, CAPPED)
    p = tl.exp2((u - peak) * (scale * LOG2_E) - log2_total)
    # The z-loss's term is kept separate: where p(label) is 1 the other terms cancel, and would swamp it.
    dx = weight * (p - tl.where(at_label, target, spread)) + growth * p
    return dx * (1 - u * u) if CAPPED else dx


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "stride", "positions"])
def _backward_kernel(
    X, Stats, Upstream, DX, rows, width, stride, positions, scale, smoothing, z_loss,
    UPSTREAM: tl.constexpr, CAPPED: tl.constexpr, ALIGNMENT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    blocks = tl.maximum(tl.cdiv(width // 8 * 8, BLOCK), 1)
    block = tl.program_id(0) % blocks
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    Own, exists = Stats + row * 4, row < rows
    peak, log_total, slope = tl.load(Own, exists, 0.0), tl.load(Own + 1, exists, 0.0), tl.load(Own + 2, exists, 0.0)
    label = tl.load(Own + 3, exists, 0.0).to(tl.int32, bitcast=True)
    live = slope != 0
    if UPSTREAM == ONE_NUMBER:
        upstream = tl.load(Upstream) / tl.load(Stats + rows.to(tl.int64) * 4)
    else:
        upstream = tl.load(Upstream + (row if UPSTREAM == EACH_ROW else row - row // positions), live, 0.0)
    length = tl.where(exists, width, 0)
    head, body = peel(row * width, length, ALIGNMENT)
    col = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(body_at(X, row * stride + head, ALIGNMENT) + col, live & (col < body), 0.0)
    terms = coefficients(live, upstream * slope, peak, log_total, width, scale, smoothing, z_loss, CAPPED)
    dx = gradient(x, col == label - head, terms, scale, CAPPED)
    tl.store(body_at(DX, row * width + head, PEELED) + col, dx, col < body)
    if ALIGNMENT != ALIGNED and block == 0:
        edge_col, on_edge = edges(head, body, length)
        edge = tl.load(X + row * stride + edge_col, live & on_edge, 0.0)
        tl.store(DX + row * width + edge_col, gradient(edge, edge_col == label, terms, scale, CAPPED), on_edge)


@tunable
def _tiling(block: int, itemsize: int) -> list[tuple[int, int, int]]:
    """Warps, rows and block."""
    tiles = (4, 4096), (4, 2048), (2, 2048), (8, 4096), (8, 8192)
    return [(warps, max(1, tile // block), min(block, tile)) for warps, tile in tiles]


def backward(
    x: Tensor,
    stats: Tensor,
    upstream: Tensor,
    holds: int,
    scale: float,
    capped: bool = False,
    smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    width, rows, positions = x.shape[-1], count_rows(x), x.shape[-2]
    (x, stride), dx = as_rows(x), empty_rows(x)
    warps, tile_rows, block = _tiling(x.get_device(), min(body_block(width), 8192), x.element_size())
    _backward_kernel(
        -(-rows // tile_rows) * max(-(-(width // 8 * 8) // block), 1),
        warps,
        (x, stats, dense(upstream), dx),
        (rows, width, stride, positions),
        (scale, smoothing, z_loss),
        (holds, capped, alignment(width, stride), tile_rows, block),
    )
    return dx
