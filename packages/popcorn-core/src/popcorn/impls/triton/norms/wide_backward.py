# mypy: allow-untyped-defs, allow-incomplete-defs
"""The backward kernels for rows too wide to hold. One goes along the rows, and the other then goes down the columns."""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.norms.gradients import input_gradient, projections, store_output, terms
from popcorn.impls.triton.norms.tiles import load, locate, offsets, store


@triton.jit
def _read(X, DY, Gate, Weight, Bias, token, channel, start, strides, WIDTH: tl.constexpr):
    return (
        load(X, offsets(token, channel, strides[0], WIDTH), True, start, WIDTH),
        load(DY, offsets(token, channel, strides[1], WIDTH), True, start, WIDTH),
        load(Gate, offsets(token, channel, strides[2], WIDTH), True, start, WIDTH),
        load(Weight, channel, True, start, WIDTH),
        load(Bias, channel, True, start, WIDTH),
    )


@Launcher
@triton.jit(do_not_specialize=["x_stride", "dy_stride", "gate_stride"])
def row_kernel(
    X, DY, Gate, Weight, Bias, Stats, Projections, x_stride, dy_stride, gate_stride, offset,
    KIND: tl.constexpr, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    token, channel = locate(WIDTH, GROUPS, 1, BLOCK)
    mean, scale = tl.load(Stats + 2 * row), tl.load(Stats + 2 * row + 1)
    along, across = tl.zeros((1, BLOCK), tl.float32), tl.zeros((1, BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        piece = _read(X, DY, Gate, Weight, Bias, token, channel, start, (x_stride, dy_stride, gate_stride), WIDTH)
        unit, dunit, _daffine, _dgate = terms(piece, mean, scale, offset, ACTIVATION)
        along, across = along + dunit * unit, across + dunit
    along, across = projections(along, across, WIDTH, KIND)
    tl.store(Projections + 2 * row, tl.sum(along))
    tl.store(Projections + 2 * row + 1, tl.sum(across))


@Launcher
@triton.jit(do_not_specialize=["tokens", "shares", "x_stride", "dy_stride", "gate_stride", "dtotal_stride"])
def column_kernel(
    X, DY, Gate, DTotal, Weight, Bias, Stats, Projections, Y, DX, DGate, Shares,
    tokens, shares, x_stride, dy_stride, gate_stride, dtotal_stride, offset,
    KIND: tl.constexpr, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one block of columns from every n-th token, starting with the last, which are still in L2."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = tl.program_id(0).to(tl.int64)
    share, group, start = program // (BLOCKS * GROUPS), program // BLOCKS % GROUPS, program % BLOCKS * BLOCK
    channel = group * WIDTH + tl.arange(0, BLOCK)[None, :]
    dweight, dbias = tl.zeros((1, BLOCK), tl.float32), tl.zeros((1, BLOCK), tl.float32)
    for from_last in range(share, tokens, shares):
        token = tokens - 1 - from_last
        row, at = token * GROUPS + group, token * (GROUPS * WIDTH) + channel
        piece = _read(X, DY, Gate, Weight, Bias, token, channel, start, (x_stride, dy_stride, gate_stride), WIDTH)
        dtotal = load(DTotal, offsets(token, channel, dtotal_stride, WIDTH), True, start, WIDTH)
        mean, scale = tl.load(Stats + 2 * row), tl.load(Stats + 2 * row + 1)
        unit, dunit, daffine, dgate = terms(piece, mean, scale, offset, ACTIVATION)
        if DX is not None:
            along, across = tl.load(Projections + 2 * row), tl.load(Projections + 2 * row + 1)
            store(DX, at, True, start, input_gradient(unit, dunit, dtotal, along, across, scale, WIDTH, KIND), WIDTH)
        store(DGate, at, True, start, dgate, WIDTH)
        store_output(Y, at, True, start, piece, mean, scale, offset, WIDTH, KIND, ACTIVATION)
        dweight, dbias = dweight + daffine * unit, dbias + daffine
    store(Shares, share * (GROUPS * WIDTH) + channel, True, start, dweight, WIDTH)
    if Bias is not None:
        store(Shares, (shares + share) * (GROUPS * WIDTH) + channel, True, start, dbias, WIDTH)
