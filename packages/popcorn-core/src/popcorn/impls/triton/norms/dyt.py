# mypy: allow-untyped-defs, allow-incomplete-defs
"""`dyt` in Triton. Nothing is summed along a row, so a program keeps to one block of columns."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, block_for, count_rows, dense_if_given, empty_rows, multiprocessors
from popcorn.impls.triton.norms.sums import add_shares, empty_shares
from popcorn.impls.triton.norms.tiles import load, offsets, read_as_rows, spread, store, wide
from popcorn.plugin import dense, differentiable


@triton.jit
def _tanh(z):
    """tanh and its derivative. The hardware's tanh has 11 bits, and 1 − tanh² has none where tanh is nearly 1."""
    decay = tl.exp(-2 * tl.abs(z))
    inverse = 1 / (1 + decay)
    size, square = (1 - decay) * inverse, z * z
    series = z + z * square * (square * (2 / 15) - 1 / 3)  # 1 − decay cancels near zero
    return tl.where(square < 1 / 64, series, tl.where(z < 0, -size, size)), 4 * decay * inverse * inverse


@triton.jit
def _locate(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Which of the programs for its columns this one is, and where they start."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    return (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK


@Launcher
@triton.jit(do_not_specialize=["rows", "x_stride"])
def _forward_kernel(
    X, Alpha, Gamma, Beta, Y, rows, x_stride, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    tile, start = _locate(WIDTH, BLOCK)
    row, col = tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    x = load(X, offsets(row, col, x_stride, WIDTH), row < rows, start, WIDTH)
    channel = tl.broadcast_to(col, (ROWS, BLOCK))
    gamma, beta = load(Gamma, channel, True, start, WIDTH), load(Beta, channel, True, start, WIDTH)
    tanh, _ = _tanh(wide(tl.load(Alpha)) * wide(x))
    store(Y, row * WIDTH + col, row < rows, start, tanh * wide(gamma) + wide(beta), WIDTH)


@Launcher
@triton.jit(do_not_specialize=["rows", "shares", "x_stride", "dy_stride"])
def _backward_kernel(
    X, DY, Alpha, Gamma, DX, Shares, rows, shares, x_stride, dy_stride,
    BETA: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    share, start = _locate(WIDTH, BLOCK)
    shares, col = shares.to(tl.int64), tl.arange(0, BLOCK)[None, :]
    alpha, gamma = wide(tl.load(Alpha)), wide(load(Gamma, tl.broadcast_to(col, (ROWS, BLOCK)), True, start, WIDTH))
    dalpha = tl.zeros((ROWS, BLOCK), tl.float32)
    dgamma, dbeta = dalpha, dalpha
    for first in tl.range(share * ROWS, rows, shares * ROWS, num_stages=STAGES):
        row = first + tl.arange(0, ROWS)[:, None]
        x = wide(load(X, offsets(row, col, x_stride, WIDTH), row < rows, start, WIDTH))
        dy = wide(load(DY, offsets(row, col, dy_stride, WIDTH), row < rows, start, WIDTH))
        tanh, slope = _tanh(alpha * x)
        dz = dy * gamma * slope
        store(DX, row * WIDTH + col, row < rows, start, dz * alpha, WIDTH)
        dalpha, dgamma, dbeta = dalpha + dz * x, dgamma + dy * tanh, dbeta + dy
    if Shares is not None:
        store(Shares, share * WIDTH + col, True, start, tl.sum(dgamma, 0)[None, :], WIDTH)
        if BETA:
            store(Shares, (shares + share) * WIDTH + col, True, start, tl.sum(dbeta, 0)[None, :], WIDTH)
        tl.store(Shares + (2 if BETA else 1) * shares * WIDTH + tl.program_id(0), tl.sum(dalpha))


@tunable
def _forward_settings(itemsize: int) -> list[tuple[int, int, int]]:
    """Warps, elements in a tile, and its greatest width."""
    return [(4, 2048, 1024), (4, 4096, 1024), (4, 1024, 1024), (8, 4096, 4096), (4, 2048, 256)]


@tunable
def _backward_settings(itemsize: int) -> list[tuple[int, int, int, int, int]]:
    """The forward's settings, then programs for each multiprocessor and pipeline stages."""
    return [
        (4, 2048, 256, 4, 3),
        (4, 2048, 1024, 4, 3),
        (8, 2048, 256, 3, 4),
        (4, 1024, 256, 6, 4),
        (8, 4096, 512, 2, 3),
    ]


def _block(width: int, widest: int) -> int:
    """A block that divides the width, unless it would be under a cache line."""
    return min(widest, block_for(width), max(64, width & -width))


def _fwd(needs: Needs, x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None) -> tuple[Tensor, Tensors]:
    width, rows, y = x.shape[-1], count_rows(x), empty_rows(x)
    warps, tile, widest = _forward_settings(x.get_device(), x.element_size())
    block = _block(width, widest)
    source, stride = read_as_rows(x, width)
    tensors = source, dense(alpha), dense(gamma), dense_if_given(beta), y
    programs = -(-rows // (tile // block)) * -(-width // block)
    _forward_kernel(programs, warps, tensors, (rows, stride), (), (width, tile // block, block))
    return y, (x, alpha, gamma, beta)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    x, alpha, gamma, _ = saved
    width, rows, device = x.shape[-1], count_rows(x), x.get_device()
    warps, tile, widest, resident, stages = _backward_settings(device, x.element_size())
    block = _block(width, widest)
    blocks = -(-width // block)
    count = spread(rows, 1, tile // block, resident * multiprocessors(device) // (blocks or 1))
    dx = empty_rows(x) if needs[0] else None
    dalpha, dgamma, dbeta = (empty_rows(one) if any(needs[1:]) and one is not None else None for one in saved[1:])
    sums = (dgamma, count), (dbeta, count), (dalpha, count * blocks)
    shares = empty_shares(x, *sums)
    (x, x_stride), (dy, dy_stride) = read_as_rows(x, width), read_as_rows(grads[0], width)
    _backward_kernel(
        count * blocks,
        warps,
        (x, dy, dense(alpha), dense(gamma), dx, shares),
        (rows, count, x_stride, dy_stride),
        (),
        (dbeta is not None, width, tile // block, block, stages),
    )
    if shares is not None:
        add_shares(shares, *sums)
    return dx, dalpha, dgamma, dbeta


_apply = differentiable(_fwd, _bwd)


def dyt(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None = None) -> Tensor:
    return _apply(x, alpha, gamma, beta)
