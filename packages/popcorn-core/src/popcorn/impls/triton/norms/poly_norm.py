# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"
"""`poly_norm` in Triton. Given a row's moments, y and dx are polynomials in x."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, block_for, count_rows, empty_rows, multiprocessors
from popcorn.impls.triton.norms.sums import add_shares, empty_shares
from popcorn.impls.triton.norms.tiles import (
    cut,
    load,
    load_head,
    locate,
    offsets,
    read_as_rows,
    spread,
    store,
    wide,
)
from popcorn.plugin import dense, differentiable


@triton.jit
def _add_moments(sums, x, other):
    """Adds x³, x² and x, each times `other`, or times itself if that is None."""
    x = wide(x)
    powers, added = (x * x * x, x * x, x), ()
    for i in tl.static_range(3):
        added += (sums[i] + powers[i] * (powers[i] if other is None else wide(other)),)
    return added


@triton.jit
def _add_three(a0, a1, a2, b0, b1, b2):
    return a0 + b0, a1 + b1, a2 + b2


@triton.jit
def _output(x, gains, bias):
    return ((gains[0] * wide(x) + gains[1]) * wide(x) + gains[2]) * wide(x) + bias


@triton.jit
def _dx(x, dy, gains, pulls):
    x = wide(x)
    slope = (3 * gains[0] * x + 2 * gains[1]) * x + gains[2]
    return wide(dy) * slope - ((3 * pulls[0] * (x * x) + 2 * pulls[1]) * (x * x) + pulls[2]) * x


@Launcher
@triton.jit(do_not_specialize=["rows", "x_stride"])
def _forward_kernel(
    X, Weight, Bias, Y, Scales, rows, x_stride, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, HEAD: tl.constexpr,
):  # fmt: skip
    row, col = locate(WIDTH, 1, ROWS, BLOCK)
    live, x_at, y_at = row < rows, offsets(row, col, x_stride, WIDTH), row * WIDTH + col
    xs = load_head(X, x_at, live, WIDTH, HEAD)
    weights, bias = (tl.load(Weight), tl.load(Weight + 1), tl.load(Weight + 2)), wide(tl.load(Bias))
    zero = tl.zeros((ROWS, BLOCK), tl.float32)
    squares = zero, zero, zero
    for i in tl.static_range(HEAD // BLOCK):
        squares = _add_moments(squares, xs[i], None)
    for start in range(HEAD, WIDTH, BLOCK):
        squares = _add_moments(squares, load(X, x_at, live, start, WIDTH), None)
    squares, gains = tl.reduce(squares, 1, _add_three), ()
    for i in tl.static_range(3):
        scale = tl.rsqrt(squares[i][:, None] / WIDTH + eps)
        gains += (wide(weights[i]) * scale,)
        if Scales is not None:
            tl.store(Scales + 3 * row + i, scale, live)
    for i in tl.static_range(HEAD // BLOCK):
        store(Y, y_at, live, i * BLOCK, _output(xs[i], gains, bias), WIDTH)
    for start in range(HEAD, WIDTH, BLOCK):
        store(Y, y_at, live, start, _output(load(X, x_at, live, start, WIDTH, "evict_first"), gains, bias), WIDTH)


@Launcher
@triton.jit(do_not_specialize=["rows", "x_stride", "dy_stride"])
def _backward_kernel(
    X, DY, Weight, Scales, DX, Shares, rows, x_stride, dy_stride,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, HEAD: tl.constexpr,
):  # fmt: skip
    own, col = locate(WIDTH, 1, ROWS, BLOCK)
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    weights = tl.load(Weight), tl.load(Weight + 1), tl.load(Weight + 2)
    zero, column = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    dweights, dbias = (column, column, column), zero
    for passed in range(0, rows - program * ROWS, programs * ROWS):
        row = own + passed
        live, dx_at = row < rows, row * WIDTH + col
        x_at, dy_at = offsets(row, col, x_stride, WIDTH), offsets(row, col, dy_stride, WIDTH)
        products, scales = (zero, zero, zero), ()
        for i in tl.static_range(3):
            scales += (tl.load(Scales + 3 * row + i, live, 0.0),)
        for start in tl.range(HEAD, WIDTH, BLOCK, loop_unroll_factor=2):  # first, as its sums take many registers
            x, dy = load(X, x_at, live, start, WIDTH), load(DY, dy_at, live, start, WIDTH)
            products, dbias = _add_moments(products, x, dy), dbias + wide(dy)
        xs, dys = load_head(X, x_at, live, WIDTH, HEAD), load_head(DY, dy_at, live, WIDTH, HEAD)
        for i in tl.static_range(HEAD // BLOCK):
            products, dbias = _add_moments(products, xs[i], dys[i]), dbias + wide(dys[i])
        sums, gains, pulls, weight_sums = tl.reduce(products, 1, _add_three), (), (), ()
        for i in tl.static_range(3):
            along = sums[i][:, None] * scales[i]
            gains += (wide(weights[i]) * scales[i],)
            pulls += (along / WIDTH * scales[i] * gains[i],)
            weight_sums += (dweights[i] + along,)
        dweights = weight_sums
        for i in tl.static_range(HEAD // BLOCK):
            store(DX, dx_at, live, i * BLOCK, _dx(xs[i], dys[i], gains, pulls), WIDTH)
        for start in range(HEAD, WIDTH, BLOCK):
            x = load(X, x_at, live, start, WIDTH, "evict_first")
            dy = load(DY, dy_at, live, start, WIDTH, "evict_first")
            store(DX, dx_at, live, start, _dx(x, dy, gains, pulls), WIDTH)
    if Shares is not None:
        for i in tl.static_range(3):
            tl.store(Shares + 3 * program + i, tl.sum(dweights[i]))
        tl.store(Shares + 3 * programs + program, tl.sum(dbias))


@tunable
def _settings(block: int, itemsize: int, backward: bool) -> list[tuple[int, int, int]]:
    """Elements for each thread, the fewest warps, and the widest head."""
    if backward:
        return [(32, 4, 16384), (16, 4, 16384), (16, 4, 8192), (32, 2, 8192), (8, 4, 8192), (16, 2, 4096)]
    return [(32, 4, 32768), (64, 4, 32768), (16, 4, 16384), (32, 2, 16384), (32, 2, 8192)]


def _fwd(needs: Needs, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensors]:
    width, rows, y = x.shape[-1], count_rows(x), empty_rows(x)
    tile = cut(width, *_settings(x.get_device(), block_for(width), x.element_size(), False))
    source, stride = read_as_rows(x, width)
    scales = x.new_empty((rows, 3), dtype=torch.float32) if any(needs) else None
    tensors = source, dense(weight), dense(bias), y, scales
    _forward_kernel(-(-rows // tile.rows), tile.warps, tensors, (rows, stride), (float(eps),), (width, *tile[1:]))
    return y, (x, weight, bias, scales)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    x, weight, bias, scales = saved
    width, rows, device = x.shape[-1], count_rows(x), x.get_device()
    tile = cut(width, *_settings(device, block_for(width), x.element_size(), True))
    # A program's partial gradient is only four numbers, so many programs are cheap and balance the load.
    programs = spread(rows, 1, tile.rows, 32 * multiprocessors(device))
    dx = empty_rows(x) if needs[0] else None
    dweight, dbias = (empty_rows(weight), empty_rows(bias)) if needs[1] or needs[2] else (None, None)
    shares = empty_shares(x, (dweight, programs), (dbias, programs))
    (x, x_stride), (dy, dy_stride) = read_as_rows(x, width), read_as_rows(grads[0], width)
    tensors = x, dy, dense(weight), scales, dx, shares
    registers = min(128, 2048 // tile.warps)  # with more, a multiprocessor waits for memory with only eight warps
    _backward_kernel(programs, tile.warps, tensors, (rows, x_stride, dy_stride), (), (width, *tile[1:]), 1, registers)
    if shares is not None:
        add_shares(shares, (dweight, programs), (dbias, programs))
    return dx, dweight, dbias


_apply = differentiable(_fwd, _bwd)


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
    return _apply(x, weight, bias, eps)
