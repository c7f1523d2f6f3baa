# mypy: allow-untyped-defs, allow-incomplete-defs
"""The backward kernel for rows that fit the registers, beside their share of the parameters' gradients.

A program takes every n-th tile and reads it once. Without `Stats` it works the statistics out again, which costs less
than keeping them.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls._norm_tl.forward import statistics
from popcorn.impls._norm_tl.gradients import input_gradient, projections, store_output, terms
from popcorn.impls._norm_tl.tiles import load_head, locate, offsets, store


@triton.jit
def _over_rows(sums, GROUPS: tl.constexpr):
    """Adds up the rows of each piece, unless they belong to different groups."""
    return sums if GROUPS > 1 else [tl.sum(piece, 0)[None, :] for piece in sums]


@triton.jit
def _store_sums(Out, at, sums, WIDTH: tl.constexpr):
    for i in tl.static_range(len(sums)):
        store(Out, at, True, i * at.shape[1], sums[i], WIDTH)


@Launcher
@triton.jit(do_not_specialize=["tokens", "shares", "x_stride", "dy_stride", "gate_stride", "dtotal_stride"])
def held_kernel(
    X, DY, Gate, DTotal, Weight, Bias, Stats, Y, DX, DGate, DWeight, DBias, Shares,
    tokens, shares, x_stride, dy_stride, gate_stride, dtotal_stride, eps, offset,
    KIND: tl.constexpr, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, HEAD: tl.constexpr, STAGES: tl.constexpr, FRESH: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    if FRESH == 1:
        tl.extra.cuda.gdc_launch_dependents()
    own, channel = locate(WIDTH, GROUPS, ROWS, BLOCK)
    first, step = program * ROWS // GROUPS, tl.num_programs(0).to(tl.int64) * ROWS // GROUPS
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
        if Stats is None:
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
            along, across, units, dunits = along + dunit * unit, across + dunit, units + (unit,), dunits + (dunit,)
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

    if FRESH == 2:
        tl.extra.cuda.gdc_launch_dependents()
    if Shares is not None:
        dweights, dbiases = _over_rows(dweights, GROUPS), _over_rows(dbiases, GROUPS)
        column = channel if GROUPS > 1 else tl.arange(0, BLOCK)[None, :]
        if shares == 1:
            _store_sums(DWeight, column, dweights, WIDTH)
            _store_sums(DBias, column, dbiases, WIDTH)
        else:
            at = (own if GROUPS > 1 else program) * (GROUPS * WIDTH) + column
            _store_sums(Shares, at, dweights, WIDTH)
            if DBias is not None:
                _store_sums(Shares, at + shares.to(tl.int64) * (GROUPS * WIDTH), dbiases, WIDTH)
