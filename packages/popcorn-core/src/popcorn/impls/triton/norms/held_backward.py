# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"
"""The backward kernel for rows that fit the registers, beside their share of the parameters' gradients.

A program takes every n-th tile and reads it once. Without `Stats` it works the statistics out again, which costs less
than keeping them.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.norms.forward import activate, statistics
from popcorn.impls.triton.norms.gradients import input_gradient, projections, store_output, terms
from popcorn.impls.triton.norms.tiles import load, load_head, locate, offsets, store, wide


@triton.jit
def _store_share(Shares, at, sums, WIDTH: tl.constexpr, GROUPS: tl.constexpr):
    """A tile's rows are added up, unless they belong to different groups."""
    for i in tl.static_range(len(sums)):
        store(Shares, at, True, i * at.shape[1], sums[i] if GROUPS > 1 else tl.sum(sums[i], 0)[None, :], WIDTH)


@triton.jit
def _sum_strip(
    X, DY, Gate, Stats, DWeight, DBias, strip, tokens, strides,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """The parameters' gradients for a few columns, from all the tokens."""
    STRIPS: tl.constexpr = (WIDTH + STRIP - 1) // STRIP
    DEPTH: tl.constexpr = max(32, 2048 // STRIP)
    group, start = strip // STRIPS, strip % STRIPS * STRIP
    channel = group * WIDTH + tl.arange(0, STRIP)[None, :]
    dweight, dbias = tl.zeros((DEPTH, STRIP), tl.float32), tl.zeros((DEPTH, STRIP), tl.float32)
    for first in range(0, tokens, DEPTH):
        token = first + tl.arange(0, DEPTH)[:, None].to(tl.int64)
        live, stats = token < tokens, Stats + 2 * (token * GROUPS + group)
        x = load(X, offsets(token, channel, strides[0], WIDTH), live, start, WIDTH)
        dy = load(DY, offsets(token, channel, strides[1], WIDTH), live, start, WIDTH)
        gate = load(Gate, offsets(token, channel, strides[2], WIDTH), live, start, WIDTH)
        mean, scale = tl.load(stats, live, 0.0), tl.load(stats + 1, live, 0.0)
        daffine = wide(dy) if Gate is None else wide(dy) * activate(gate, ACTIVATION)[0]
        dweight, dbias = dweight + daffine * ((wide(x) - mean) * scale), dbias + daffine
    store(DWeight, channel, True, start, tl.sum(dweight, 0)[None, :], WIDTH)
    store(DBias, channel, True, start, tl.sum(dbias, 0)[None, :], WIDTH)


@Launcher
@triton.jit(do_not_specialize=["tokens", "programs", "shares", "x_stride", "dy_stride", "gate_stride", "dtotal_stride"])
def held_kernel(
    X, DY, Gate, DTotal, Weight, Bias, Stats, Y, DX, DGate, DWeight, DBias, Shares,
    tokens, programs, shares, x_stride, dy_stride, gate_stride, dtotal_stride, eps, offset,
    KIND: tl.constexpr, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, HEAD: tl.constexpr, STAGES: tl.constexpr, STRIP: tl.constexpr,
    RECOMPUTE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Programs past `programs` each sum a strip of the parameters' gradients, so few tokens need one launch."""
    program = tl.program_id(0).to(tl.int64)
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    if DWeight is not None:  # noqa: SIM102
        if program >= programs:
            strides = x_stride, dy_stride, gate_stride
            _sum_strip(
                X, DY, Gate, Stats, DWeight, DBias, program - programs, tokens, strides,
                ACTIVATION, WIDTH, GROUPS, STRIP,
            )  # fmt: skip
            return
    own, channel = locate(WIDTH, GROUPS, ROWS, BLOCK)
    first, step = program * ROWS // GROUPS, programs.to(tl.int64) * ROWS // GROUPS
    weights, biases = load_head(Weight, channel, True, WIDTH, HEAD), load_head(Bias, channel, True, WIDTH, HEAD)
    zeros = tl.zeros((ROWS, BLOCK), tl.float32)
    dweights = [zeros for _ in weights]
    dbiases = dweights
    for passed in tl.range(0, tokens - first, step, num_stages=STAGES):
        token = own + passed
        live, x_at, dx_at = token < tokens, offsets(token, channel, x_stride, WIDTH), token * (GROUPS * WIDTH) + channel
        xs = load_head(X, x_at, live, WIDTH, HEAD)
        dys = load_head(DY, offsets(token, channel, dy_stride, WIDTH), live, WIDTH, HEAD)
        gates = load_head(Gate, offsets(token, channel, gate_stride, WIDTH), live, WIDTH, HEAD)
        if RECOMPUTE:
            mean, scale = statistics(xs, X, None, x_at, x_at, live, eps, WIDTH, KIND)
            scale = tl.where(live, scale, 0.0)  # with eps = 0, a row past the end would be NaN
        else:
            tl.static_assert(ROWS == 1)
            mean = tl.load(Stats + 2 * (program + passed * GROUPS)) if KIND == "layer" else 0.0
            scale = tl.load(Stats + 2 * (program + passed * GROUPS) + 1)
        along, across, weight_sums, bias_sums, units, dunits = zeros, zeros, (), (), (), ()
        for i in tl.static_range(HEAD // BLOCK):
            piece = xs[i], dys[i], gates[i], weights[i], biases[i]
            unit, dunit, daffine, dgate = terms(piece, mean, scale, offset, ACTIVATION)
            along, across = along + dunit * unit, across + dunit
            units += (unit,)
            dunits += (dunit,)
            weight_sums += (dweights[i] + daffine * unit,)
            bias_sums += (dbiases[i] + daffine,)
            store(DGate, dx_at, live, i * BLOCK, dgate, WIDTH)
            store_output(Y, dx_at, live, i * BLOCK, piece, mean, scale, offset, WIDTH, KIND, ACTIVATION)
        dweights, dbiases = weight_sums, bias_sums
        dtotals = load_head(DTotal, offsets(token, channel, dtotal_stride, WIDTH), live, WIDTH, HEAD)
        along, across = projections(along, across, WIDTH, KIND)
        for i in tl.static_range(HEAD // BLOCK):
            dx = input_gradient(units[i], dunits[i], dtotals[i], along, across, scale, WIDTH, KIND)
            store(DX, dx_at, live, i * BLOCK, dx, WIDTH)

    if Shares is not None:  # noqa: SIM102
        if shares > 0:
            at = own * (GROUPS * WIDTH) + channel if GROUPS > 1 else program * WIDTH + tl.arange(0, BLOCK)[None, :]
            _store_share(Shares, at, dweights, WIDTH, GROUPS)
            if DBias is not None:
                _store_share(Shares, at + shares.to(tl.int64) * (GROUPS * WIDTH), dbiases, WIDTH, GROUPS)
