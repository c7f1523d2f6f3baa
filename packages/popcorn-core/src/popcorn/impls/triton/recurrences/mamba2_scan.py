# mypy: allow-untyped-defs, allow-incomplete-defs
"""Mamba-2's scan: gated linear attention with C for queries, B for keys, Δ · x for values and Δ · A for gates."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, block_for, dense_if_given, empty_rows
from popcorn.impls.triton.common.tiles import Sums, count_shares, put_share
from popcorn.impls.triton.recurrences import passes
from popcorn.impls.triton.recurrences.selective_scan import step_size
from popcorn.impls.triton.recurrences.steps import load_along
from popcorn.impls.triton.recurrences.tiles import find_sequence, load_tile, store_tile
from popcorn.plugin import dense, differentiable

_TILE = 2048


@triton.jit
def _of_head(X, head):
    return 0.0 if X is None else tl.load(X + head).to(tl.float32)


@Launcher
@triton.jit(do_not_specialize=["count"])
def _values_kernel(
    X, Dt, A, Bias, V, G, count,
    SOFTPLUS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    first, row = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS)[:, None]
    rows, head = count - first, ((first % HEADS).to(tl.int32) + row) % HEADS
    dt = load_tile(Dt, first, rows, row, 0, 1, 1).to(tl.float32)
    step = step_size(dt, _of_head(Bias, head), row < rows, SOFTPLUS)[0]
    store_tile(G, first, rows, row, 0, 1, 1, step * _of_head(A, head))
    for block in range(0, WIDTH, COLS):
        col = block + tl.arange(0, COLS)[None, :]
        store_tile(V, first, rows, row, col, 1, WIDTH, step * load_tile(X, first, rows, row, col, 1, WIDTH))


@Launcher
@triton.jit(do_not_specialize=["count"])
def _skip_kernel(X, D, Y, count, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    first, row = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS)[:, None]
    rows, skip = count - first, _of_head(D, ((first % HEADS).to(tl.int32) + row) % HEADS)
    for block in range(0, WIDTH, COLS):
        col = block + tl.arange(0, COLS)[None, :]
        y = load_tile(Y, first, rows, row, col, 1, WIDTH) + skip * load_tile(X, first, rows, row, col, 1, WIDTH)
        store_tile(Y, first, rows, row, col, 1, WIDTH, y)


@Launcher
@triton.jit(do_not_specialize=["tokens", "shares"])
def _inputs_kernel(
    X, Dt, A, D, Bias, DY, DG, DX, DDt, DA, DD, DBias, Shares, tokens, shares,
    SOFTPLUS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """DX comes with the gradient of the values. A program takes a share of one head's tokens."""
    share, head, row = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, ROWS)[:, None]
    rate, skip, bias = _of_head(A, head), _of_head(D, head), _of_head(Bias, head)
    d_rate = tl.zeros((ROWS, 1), tl.float32)
    d_skip, d_bias = d_rate, d_rate
    for tile in range(share, tl.cdiv(tokens, ROWS), shares):
        start = tl.cast(tile, tl.int64) * ROWS
        first, rows = start * HEADS + head, tokens - start
        step, slope = step_size(load_tile(Dt, first, rows, row, 0, HEADS, 1).to(tl.float32), bias, row < rows, SOFTPLUS)
        dg = load_tile(DG, first, rows, row, 0, HEADS, 1)
        d_step = dg * rate
        for block in tl.static_range(0, WIDTH, COLS):
            col = block + tl.arange(0, COLS)[None, :]
            x = load_tile(X, first, rows, row, col, HEADS, WIDTH).to(tl.float32)
            dv = load_tile(DX, first, rows, row, col, HEADS, WIDTH)
            dx, d_step = step * dv, d_step + tl.sum(x * dv, 1)[:, None]
            if D is not None:
                dy = load_tile(DY, first, rows, row, col, HEADS, WIDTH)
                dx, d_skip = dx + skip * dy, d_skip + tl.sum(x * dy, 1)[:, None]
            store_tile(DX, first, rows, row, col, HEADS, WIDTH, dx)
        store_tile(DDt, first, rows, row, 0, HEADS, 1, d_step * slope)
        d_rate, d_bias = d_rate + dg * step, d_bias + d_step * slope
    TOTAL: tl.constexpr = HEADS * (1 + (D is not None) + (Bias is not None))
    put_share(DA, Shares, share, shares, TOTAL, 0, head, tl.sum(d_rate), head < HEADS)
    if D is not None:
        put_share(DD, Shares, share, shares, TOTAL, HEADS, head, tl.sum(d_skip), head < HEADS)
    if Bias is not None:
        put_share(DBias, Shares, share, shares, TOTAL, TOTAL - HEADS, head, tl.sum(d_bias), head < HEADS)


@Launcher
@triton.jit(do_not_specialize=["seq"])
def _decoding_kernel(
    X, Dt, A, B, C, D, Bias, First, Offsets, Last, Y, seq,
    SOFTPLUS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Token by token, on some rows of a state. It is laid out [head_dim, state_dim], unlike that of `steps`."""
    BLOCKS: tl.constexpr = (WIDTH + ROWS - 1) // ROWS
    owner, head = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) // BLOCKS % HEADS
    channel, index = tl.program_id(0) % BLOCKS * ROWS + tl.arange(0, ROWS), tl.arange(0, COLS)
    row, col = channel[:, None], index[None, :]
    if First is None:
        state = tl.zeros((ROWS, COLS), tl.float32)
    else:
        state = load_tile(First, owner * WIDTH, WIDTH, row, col, 1, SIZE).to(tl.float32)
    rate, skip, bias = _of_head(A, head), _of_head(D, head), _of_head(Bias, head)
    start, length, _ = find_sequence(Offsets, owner // HEADS, seq, 1)
    for token in range(length):
        at, group = (start + token) * HEADS + head, (start + token) * GROUPS + head // (HEADS // GROUPS)
        x = load_along(X, at, channel, WIDTH, 0)
        b, c = load_along(B, group, index, SIZE, 1), load_along(C, group, index, SIZE, 1)
        step = step_size(tl.load(Dt + at).to(tl.float32), bias, head < HEADS, SOFTPLUS)[0]
        state = state * tl.exp(step * rate) + step * x * b
        y = tl.sum(state * c, 1)[:, None]
        tl.store(Y + at * WIDTH + row, y if D is None else y + skip * x, row < WIDTH)
    if Last is not None:
        store_tile(Last, owner * WIDTH, WIDTH, row, col, 1, SIZE, state)


def _tiling(x: Tensor) -> tuple[int, int, int, int]:
    """The heads, their width, and the rows and columns of a tile."""
    cols = min(block_for(x.shape[3]), 256)
    return x.shape[2], x.shape[3], _TILE // cols, cols


def _transposed(state: Tensor | None) -> Any:
    return None if state is None else state.mT.clone(memory_format=torch.contiguous_format)


def _fwd(needs: Needs, *arguments: Any) -> tuple[Result, Tensors]:
    tensors: list[Any] = [*map(dense_if_given, arguments[:9])]
    x, dt, A, B, C, D, bias, first, offsets = tensors
    (softplus, output_final_state), (batch, seq, heads, width), (groups, size) = arguments[9:], x.shape, B.shape[2:]
    sequences = batch if offsets is None else offsets.shape[0] - 1
    if passes.is_decoding(needs, seq, sequences, offsets):
        y, rows = empty_rows(x), _TILE // max(block_for(size), 64)
        last = x.new_empty((sequences, heads, width, size), dtype=torch.float32) if output_final_state else None
        constants = softplus, heads, width, groups, size, rows, block_for(size)
        _decoding_kernel(sequences * heads * -(-width // rows), 4, (*tensors, last, y), (seq,), (), constants, 1)
        return y if last is None else (y, last), ()
    v, g, tiling = empty_rows(x), dt.new_empty(dt.shape, dtype=torch.float32), _tiling(x)
    programs = -(-g.numel() // tiling[2])
    _values_kernel(programs, 4, (x, dt, A, bias, v, g), (g.numel(),), (), (softplus, *tiling))
    result, saved = passes.forward(needs, C, B, v, g, None, _transposed(first), offsets, 1.0, output_final_state)
    y = result if isinstance(result, Tensor) else result[0]
    if D is not None:
        _skip_kernel(programs, 4, (x, D, y), (g.numel(),), (), tiling)
    return (y, _transposed(result[1])) if output_final_state else y, (x, dt, A, D, bias, *saved)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (x, dt, A, D, bias), (softplus, output_final_state), dy = saved[:5], constants[9:], dense(grads[0])
    d_last = _transposed(grads[1]) if output_final_state else None
    dC, dB, dx, dg, _, d_first = passes.backward(dy, d_last, saved[5:], 1.0, True)[:6]
    tokens, heads, tiling, d_dt = x.shape[0] * x.shape[1], x.shape[2], _tiling(x), empty_rows(dt)
    shares = count_shares(x.get_device(), tokens, heads, -(-tokens // tiling[2]), 8)
    sums = Sums([A, D, bias], True, shares)
    tensors = x, dt, A, D, bias, dy, dg, dx, d_dt, *sums.grads, sums.buffer
    _inputs_kernel(shares * heads, 4, tensors, (tokens, shares), (), (softplus, *tiling), 1)
    dA, dD, d_bias = sums.finish()
    return dx, d_dt, dA, dB, dC, dD, d_bias, _transposed(d_first)


_apply = differentiable(_fwd, _bwd)


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return _apply(x, dt, A, B, C, D, dt_bias, initial_state, cu_seqlens, dt_softplus, output_final_state)
