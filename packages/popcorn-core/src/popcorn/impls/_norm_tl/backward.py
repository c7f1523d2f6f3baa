# mypy: allow-untyped-defs, allow-incomplete-defs
"""The backward pass of the RMS, layer and L2 norms.

A program takes every n-th tile and keeps its share of the parameters' gradients in registers. It goes over a tile
twice: first for the rows' inner products and the shares, then for dx. Rows that leave room beside the shares stay in
registers in between, and their statistics are worked out again. Wider ones are read again, from the cache, and use
statistics that the forward pass kept.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Tensors, block_for, count_rows, empty_rows, multiprocessors
from popcorn.impls._norm_tl.forward import Norm, activate, output, statistics
from popcorn.impls._norm_tl.sums import add_shares, empty_shares
from popcorn.impls._norm_tl.tiles import (
    cut,
    load,
    load_head,
    locate,
    maybe_dense,
    offsets,
    read_as_rows,
    row_sums,
    spread,
    store,
    wide,
)

_WIDEST_HELD = 8192


@triton.jit
def _terms(piece, mean, scale, offset, ACTIVATION: tl.constexpr):
    """The normalized piece, and the gradients of it, of what the gate multiplies, and of the gate."""
    x, dy, gate, weight, bias = piece
    unit, weight, daffine = (wide(x) - mean) * scale, wide(weight) + offset, wide(dy)
    dgate = daffine
    if ACTIVATION != "":
        factor, slope = activate(gate, ACTIVATION)
        daffine, dgate = daffine * factor, daffine * slope * (unit * weight + wide(bias))
    return unit, daffine * weight, daffine, dgate


@triton.jit
def _read(
    X, DY, Gate, Weight, Bias, places, live, start, WIDTH: tl.constexpr, EVICT: tl.constexpr = None
):  # fmt: skip
    x_at, dy_at, gate_at, channel = places
    return (
        load(X, x_at, live, start, WIDTH, EVICT),
        load(DY, dy_at, live, start, WIDTH, EVICT),
        load(Gate, gate_at, live, start, WIDTH, EVICT),
        load(Weight, channel, True, start, WIDTH),
        load(Bias, channel, True, start, WIDTH),
    )


@triton.jit
def _dx(unit, dunit, dtotal, along, across, scale, WIDTH: tl.constexpr, KIND: tl.constexpr):
    if KIND == "layer" and WIDTH == 1:
        scale = 0.0  # a row of one has no gradient, and a fused multiply-add would leave it one
    return (dunit - across - unit * along) * scale + wide(dtotal)


@triton.jit
def _store_share(Out, at, sums, WIDTH: tl.constexpr, GROUPS: tl.constexpr):
    for i in tl.static_range(len(sums)):
        store(Out, at, True, i * at.shape[1], sums[i] if GROUPS > 1 else tl.sum(sums[i], 0)[None, :], WIDTH)


@triton.jit
def _prefetch(X, token, tokens, stride, WIDTH: tl.constexpr):
    if X is not None:
        if token < tokens:
            tl.inline_asm_elementwise(
                "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
                "=r,l,r", [(X + token * stride * 8).to(tl.int64), WIDTH * X.dtype.element_ty.primitive_bitwidth // 8], tl.int32, False, 1)


@Launcher
@triton.jit(do_not_specialize=["tokens", "shares", "x_stride", "dy_stride", "gate_stride", "dtotal_stride"])
def _backward_kernel(
    X, DY, Gate, DTotal, Weight, Bias, Stats, Y, DX, DGate, DWeight, DBias, Shares,
    tokens, shares, x_stride, dy_stride, gate_stride, dtotal_stride, eps, offset,
    KIND: tl.constexpr, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, HEAD: tl.constexpr, STAGES: tl.constexpr, EVICT: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    PIECES: tl.constexpr = HEAD // BLOCK
    own, channel = locate(WIDTH, GROUPS, ROWS, BLOCK)
    first, step = tl.program_id(0).to(tl.int64) * ROWS // GROUPS, tl.num_programs(0).to(tl.int64) * ROWS // GROUPS
    share_channel = channel if GROUPS > 1 else tl.arange(0, BLOCK)[None, :]
    dweight_at = (own if GROUPS > 1 else tl.program_id(0).to(tl.int64)) * (GROUPS * WIDTH) + share_channel
    dbias_at = dweight_at + shares.to(tl.int64) * (GROUPS * WIDTH)
    dweights = ()
    for _ in tl.static_range(PIECES):
        dweights += (tl.zeros((ROWS, BLOCK), tl.float32),)
    dbiases = dweights
    if Stats is None:
        weights, biases = load_head(Weight, channel, True, WIDTH, HEAD), load_head(Bias, channel, True, WIDTH, HEAD)
    for passed in tl.range(0, tokens - first, step, num_stages=STAGES):
        token = own + passed
        live = token < tokens
        x_at, dy_at = offsets(token, channel, x_stride, WIDTH), offsets(token, channel, dy_stride, WIDTH)
        gate_at, dtotal_at = offsets(token, channel, gate_stride, WIDTH), offsets(token, channel, dtotal_stride, WIDTH)
        places, dx_at = (x_at, dy_at, gate_at, channel), token * (GROUPS * WIDTH) + channel
        if AHEAD == 1:
            _prefetch(X, first + passed + step, tokens, x_stride, WIDTH)
            _prefetch(DY, first + passed + step, tokens, dy_stride, WIDTH)
            _prefetch(DTotal, first + passed, tokens, dtotal_stride, WIDTH)
        if Stats is None:
            xs, dys = load_head(X, x_at, live, WIDTH, HEAD, EVICT), load_head(DY, dy_at, live, WIDTH, HEAD, EVICT)
            gates = load_head(Gate, gate_at, live, WIDTH, HEAD, EVICT)
            dtotals = load_head(DTotal, dtotal_at, live, WIDTH, HEAD, EVICT)
            mean, scale = statistics(xs, X, None, x_at, x_at, live, eps, WIDTH, KIND)
            scale = tl.where(live, scale, 0.0)  # with eps = 0, a row past the end would be NaN
        else:
            row = tl.program_id(0).to(tl.int64) * ROWS + passed * GROUPS + tl.arange(0, ROWS)[:, None]
            mean = tl.load(Stats + 2 * row, live, 0.0) if KIND == "layer" else 0.0
            scale = tl.load(Stats + 2 * row + 1, live, 0.0)

        along, across = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
        weight_sums, bias_sums = (), ()
        for i in tl.static_range(PIECES):
            if Stats is None:
                piece = xs[i], dys[i], gates[i], weights[i], biases[i]
            else:
                piece = _read(X, DY, Gate, Weight, Bias, places, live, i * BLOCK, WIDTH)
            unit, dunit, daffine, dgate = _terms(piece, mean, scale, offset, ACTIVATION)
            along, across = along + dunit * unit, across + dunit
            weight_sums += (dweights[i] + daffine * unit,)
            bias_sums += (dbiases[i] + daffine,)
            store(DGate, dx_at, live, i * BLOCK, dgate, WIDTH)
            store(Y, dx_at, live, i * BLOCK, output(piece[0], piece[2], piece[3], piece[4], mean, scale, offset, KIND, ACTIVATION), WIDTH)
        dweights, dbiases = weight_sums, bias_sums
        if HEAD < WIDTH:
            for start in range(HEAD, WIDTH, BLOCK):
                piece = _read(X, DY, Gate, Weight, Bias, places, live, start, WIDTH)
                unit, dunit, daffine, dgate = _terms(piece, mean, scale, offset, ACTIVATION)
                along, across = along + dunit * unit, across + dunit
                store(DGate, dx_at, live, start, dgate, WIDTH)
                store(Y, dx_at, live, start, output(piece[0], piece[2], piece[3], piece[4], mean, scale, offset, KIND, ACTIVATION), WIDTH)
                # The tail's shares build up in memory.
                store(Shares, dweight_at, True, start, load(Shares, dweight_at, passed > 0, start, WIDTH) + daffine * unit, WIDTH)
                if DBias is not None:
                    store(Shares, dbias_at, True, start, load(Shares, dbias_at, passed > 0, start, WIDTH) + daffine, WIDTH)
        if AHEAD == 2:
            _prefetch(X, first + passed + step, tokens, x_stride, WIDTH)
            _prefetch(DY, first + passed + step, tokens, dy_stride, WIDTH)
        along = row_sums(along) / (1 if KIND == "l2" else WIDTH)
        across = row_sums(across) / WIDTH if KIND == "layer" else 0.0

        for start in range(HEAD, WIDTH, BLOCK):
            piece = _read(X, DY, Gate, Weight, Bias, places, live, start, WIDTH, "evict_first")
            unit, dunit, daffine, dgate = _terms(piece, mean, scale, offset, ACTIVATION)
            dtotal = load(DTotal, dtotal_at, live, start, WIDTH)
            store(DX, dx_at, live, start, _dx(unit, dunit, dtotal, along, across, scale, WIDTH, KIND), WIDTH)
        for i in tl.static_range(PIECES):
            if Stats is None:
                piece, dtotal = (xs[i], dys[i], gates[i], weights[i], biases[i]), dtotals[i]
            else:
                piece = _read(X, DY, Gate, Weight, Bias, places, live, i * BLOCK, WIDTH, "evict_first")
                dtotal = load(DTotal, dtotal_at, live, i * BLOCK, WIDTH, EVICT)
            unit, dunit, daffine, dgate = _terms(piece, mean, scale, offset, ACTIVATION)
            store(DX, dx_at, live, i * BLOCK, _dx(unit, dunit, dtotal, along, across, scale, WIDTH, KIND), WIDTH)

    if Shares is not None:
        if HEAD >= WIDTH and shares == 1:
            _store_share(DWeight, share_channel, dweights, WIDTH, GROUPS)
            _store_share(DBias, share_channel, dbiases, WIDTH, GROUPS)
        else:
            _store_share(Shares, dweight_at, dweights, WIDTH, GROUPS)
            _store_share(None if DBias is None else Shares, dbias_at, dbiases, WIDTH, GROUPS)


@tunable
def _backward_settings(block: int, itemsize: int, inputs: int, sums: int) -> list[tuple[int, ...]]:
    """Elements for each thread, the fewest warps, programs for each multiprocessor and stages."""
    return [(32, 4, max(1, 8192 // max(block, 4096)), 3 if block <= 8192 else 1, 0, 0)]


_cut = functools.cache(cut)


def empty_stats(norm: Norm, x: Tensor) -> Tensor | None:
    """Room for the statistics, if the backward pass will want them."""
    if x.shape[-1] <= _WIDEST_HELD * norm.groups:
        return None
    return x.new_empty((count_rows(x) * norm.groups, 2), dtype=torch.float32)


def backward(
    norm: Norm,
    needs: tuple[bool, bool, bool],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor | None,
    dy: Tensor,
    *,
    gate: Tensor | None = None,
    dtotal: Tensor | None = None,
    y: Tensor | None = None,
) -> Tensors:
    """The gradients of x, the gate, the weight and the bias. `needs` has one entry for the last two."""
    width, tokens, device = x.shape[-1] // norm.groups, count_rows(x), x.get_device()
    wanted = zip((x, gate, weight, bias), (*needs, needs[2]), strict=True)
    gradients = [empty_rows(one) if need and one is not None else None for one, need in wanted]
    dweight, dbias = gradients[2:]
    inputs, sums = 2 + (gate is not None) + (dtotal is not None), (dweight is not None) + (dbias is not None)
    per_thread, warps, resident, stages, evict, ahead = _backward_settings(device, block_for(width), x.element_size(), inputs, sums)
    tile = _cut(width, per_thread, warps, 32768 // max(1, sums))
    programs = spread(tokens, norm.groups, tile.rows, resident * multiprocessors(device) or 2**31)
    count = programs * tile.rows // norm.groups if norm.groups > 1 else programs
    shares = empty_shares(x, (dweight, count), (dbias, count))
    tensors, strides = zip(*(read_as_rows(one, width) for one in (x, dy, gate, dtotal)), strict=True)
    _backward_kernel(
        programs,
        tile.warps,
        (*tensors, maybe_dense(weight), maybe_dense(bias), stats, y, *gradients, shares),
        (tokens, count, *strides),
        (float(norm.eps), float(norm.offset)),
        (norm.kind, norm.activation, width, norm.groups, *tile[1:], stages, "evict_first" if evict else "", ahead),
        1,
        min(255, 2048 // (resident * tile.warps) // 8 * 8) if 0 < resident * tile.warps <= 64 else None,
    )
    if shares is not None and (count != 1 or tile.head < width):
        add_shares(shares, (dweight, count), (dbias, count))
    return tuple(gradients)
