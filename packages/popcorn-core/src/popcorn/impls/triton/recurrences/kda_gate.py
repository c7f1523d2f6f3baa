# mypy: allow-untyped-defs, allow-incomplete-defs
"""`kda_gate` in Triton. A program stays in one head, so it has one rate."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, dense_if_given, empty_rows
from popcorn.impls.triton.common.activation_functions import log_logistic, logistic
from popcorn.impls.triton.common.tiles import (
    Sums,
    count_shares,
    put_share,
    tile_rows,
    tiles_for,
)
from popcorn.plugin import dense, differentiable


@triton.jit
def _gate(x, rate, lower_bound, BOUNDED: tl.constexpr):
    """The log decay, and its derivatives by x and by the rate's logarithm."""
    if BOUNDED:
        value, slope = logistic(rate * x)
        y, by_x = lower_bound * value, lower_bound * rate * slope
        by_log_rate = by_x * x
    else:
        value, slope = log_logistic(-x)
        y, by_x = rate * value, -rate * slope
        by_log_rate = y
    return y, by_x, by_log_rate


@Launcher
@triton.jit(do_not_specialize=["rows", "heads"])
def _forward_kernel(
    G, LogRate, Bias, Y, rows, heads, lower_bound,
    BOUNDED: tl.constexpr, KEY_DIM: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) % heads
    row = tile_rows(tl.program_id(0) // heads, ROWS)
    rate = tl.exp(tl.load(LogRate + head).to(tl.float32))
    for first in range(0, KEY_DIM, COLS):
        col = first + tl.arange(0, COLS)
        at, inside = (row * heads + head) * KEY_DIM + col, (row < rows) & (col < KEY_DIM)
        x = tl.load(G + at, inside).to(tl.float32)
        if Bias is not None:
            x += tl.load(Bias + head * KEY_DIM + col, col < KEY_DIM).to(tl.float32)
        y, _, _ = _gate(x, rate, lower_bound, BOUNDED)
        tl.store(Y + at, y, inside)


@Launcher
@triton.jit(do_not_specialize=["rows", "heads", "total"])
def _backward_kernel(
    G, LogRate, Bias, DY, DG, DLogRate, DBias, Shares, rows, heads, total, lower_bound,
    BOUNDED: tl.constexpr, KEY_DIM: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    head, share, shares = tl.program_id(0) % heads, tl.program_id(0) // heads, tl.num_programs(0) // heads
    rate = tl.exp(tl.load(LogRate + head).to(tl.float32))
    dlog_rate = tl.zeros((ROWS, COLS), tl.float32)
    for first in range(0, KEY_DIM, COLS):
        col = first + tl.arange(0, COLS)
        channel, exists = head * KEY_DIM + col, col < KEY_DIM
        bias = 0.0 if Bias is None else tl.load(Bias + channel, exists, 0.0).to(tl.float32)
        dbias = tl.zeros((ROWS, COLS), tl.float32)
        for band in tl.range(share, tl.cdiv(rows, ROWS), shares, num_stages=STAGES):
            row = tile_rows(band, ROWS)
            at, inside = row * heads * KEY_DIM + channel, (row < rows) & exists
            x, dy = tl.load(G + at, inside, 0.0).to(tl.float32) + bias, tl.load(DY + at, inside, 0.0)
            _y, by_x, by_log_rate = _gate(x, rate, lower_bound, BOUNDED)
            if DG is not None:
                tl.store(DG + at, dy * by_x, inside)
            dbias += dy * by_x
            dlog_rate += dy * by_log_rate
        if DBias is not None:
            put_share(DBias, Shares, share, shares, total, heads, channel, tl.sum(dbias, 0), exists)
    if DLogRate is not None:
        put_share(DLogRate, Shares, share, shares, total, 0, head, tl.sum(dlog_rate), None)


@tunable
def _forward_tiling(itemsize: int) -> list[tuple[int, int]]:
    """Warps, and elements for each program."""
    return [(4, 1024), (4, 2048), (8, 2048), (4, 512)]


@tunable
def _backward_tiling(itemsize: int) -> list[tuple[int, int, int, int]]:
    """The forward's settings, then programs for each multiprocessor and pipeline stages."""
    return [(4, 1024, 8, 3), (4, 2048, 32, 1), (4, 2048, 4, 3), (8, 2048, 2, 4), (4, 1024, 64, 1)]


def _fwd(
    needs: Needs, g: Tensor, A_log: Tensor, dt_bias: Tensor | None, lower_bound: float | None
) -> tuple[Tensor, Tensors]:
    (batch, seq, heads, key_dim), y = g.shape, g.new_empty(g.shape, dtype=torch.float32)
    warps, elements = _forward_tiling(g.get_device(), g.element_size())
    tiles = tiles_for(batch * seq, key_dim, elements, 256)
    _forward_kernel(
        tiles.bands * heads,
        warps,
        (dense(g), dense(A_log), dense_if_given(dt_bias), y),
        (batch * seq, heads),
        (float(lower_bound or 0),),
        (lower_bound is not None, key_dim, tiles.rows, tiles.cols),
    )
    return y, (g, A_log, dt_bias)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (g, A_log, dt_bias), lower_bound = saved, constants[3]
    (batch, seq, heads, key_dim), device = g.shape, g.get_device()
    warps, elements, resident, stages = _backward_tiling(device, g.element_size())
    tiles = tiles_for(batch * seq, key_dim, elements, 256)
    shares = count_shares(device, batch * seq, heads, tiles.bands, resident)
    dg, sums = empty_rows(g) if needs[0] else None, Sums([A_log, dt_bias], needs[1] or needs[2], shares)
    _backward_kernel(
        shares * heads,
        warps,
        (
            dense(g),
            dense(A_log),
            dense_if_given(dt_bias),
            dense(grads[0]),
            dg,
            *sums.grads,
            sums.buffer,
        ),
        (batch * seq, heads, sums.total),
        (float(lower_bound or 0),),
        (lower_bound is not None, key_dim, tiles.rows, tiles.cols, stages),
    )
    return dg, *sums.finish()


_apply = differentiable(_fwd, _bwd)


def kda_gate(g: Tensor, A_log: Tensor, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    return _apply(g, A_log, dt_bias, lower_bound)
