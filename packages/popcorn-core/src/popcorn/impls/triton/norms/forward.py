# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"
"""The forward pass of the RMS, layer and L2 norms, with an optional residual before and gate after."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import block_for, count_rows, dense_if_given, empty_rows
from popcorn.impls.triton.common.activation_functions import logistic, silu
from popcorn.impls.triton.norms.tiles import (
    cut,
    load,
    load_head,
    locate,
    offsets,
    read_as_rows,
    row_sums,
    store,
    wide,
    within,
)


class Norm(NamedTuple):
    kind: str  # "rms", "layer" or "l2"
    eps: float
    offset: float = 0.0  # added to the weight, which is zero if absent
    activation: str = ""  # the gate's
    groups: int = 1


@triton.jit
def _added(x, residual, ADD: tl.constexpr):
    return (wide(x) + wide(residual)).to(x.dtype) if ADD else x


@triton.jit
def _tail_piece(X, Residual, x_at, residual_at, live, start, WIDTH: tl.constexpr):
    x, residual = load(X, x_at, live, start, WIDTH), load(Residual, residual_at, live, start, WIDTH)
    return _added(x, residual, Residual is not None)


@triton.jit
def centred(x, mean, start, WIDTH: tl.constexpr, KIND: tl.constexpr):
    return tl.where(within(x, start, WIDTH), wide(x) - mean, 0.0) if KIND == "layer" else wide(x)


@triton.jit
def statistics(xs, X, Residual, x_at, residual_at, live, eps, WIDTH: tl.constexpr, KIND: tl.constexpr):
    """What to subtract from each row, and what to multiply it by then. `xs` is the head, and X has the tail."""
    BLOCK: tl.constexpr = x_at.shape[1]
    mean = tl.zeros((x_at.shape[0], 1), tl.float32)
    if KIND == "layer":
        total = wide(xs[0])
        for i in tl.static_range(1, len(xs)):
            total += wide(xs[i])
        for start in range(len(xs) * BLOCK, WIDTH, BLOCK):
            total += wide(_tail_piece(X, Residual, x_at, residual_at, live, start, WIDTH))
        mean = row_sums(total) / WIDTH
    squares = tl.zeros(x_at.shape, tl.float32)
    for i in tl.static_range(len(xs)):
        x = centred(xs[i], mean, i * BLOCK, WIDTH, KIND)
        squares += x * x
    for start in range(len(xs) * BLOCK, WIDTH, BLOCK):
        x = centred(_tail_piece(X, Residual, x_at, residual_at, live, start, WIDTH), mean, start, WIDTH, KIND)
        squares += x * x
    return mean, tl.rsqrt(row_sums(squares) / (1 if KIND == "l2" else WIDTH) + eps)


@triton.jit
def activate(gate, ACTIVATION: tl.constexpr):
    """The gate's factor and its slope."""
    return silu(wide(gate)) if ACTIVATION == "swish" else logistic(wide(gate))


@triton.jit
def output(x, gate, weight, bias, mean, scale, offset, KIND: tl.constexpr, ACTIVATION: tl.constexpr):
    unit = (wide(x) - mean) * scale
    if KIND == "rms":
        unit = wide(unit.to(x.dtype))  # the reference rounds here too
    y = unit * (wide(weight) + offset) + wide(bias)
    return y if ACTIVATION == "" else y * activate(gate, ACTIVATION)[0]


@Launcher
@triton.jit(do_not_specialize=["tokens", "kept", "x_stride", "residual_stride", "gate_stride"])
def _forward_kernel(
    X, Residual, Gate, Weight, Bias, Y, Total, Stats, tokens, kept, x_stride, residual_stride, gate_stride, eps, offset,
    KIND: tl.constexpr, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, HEAD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """EARLY loads the gate, weight and bias with x. That hides their latency, and costs registers."""
    token, channel = locate(WIDTH, GROUPS, ROWS, BLOCK)
    live = token < tokens
    x_at, y_at = offsets(token, channel, x_stride, WIDTH), token * (GROUPS * WIDTH) + channel
    residual_at, gate_at = offsets(token, channel, residual_stride, WIDTH), offsets(token, channel, gate_stride, WIDTH)
    inputs = load_head(X, x_at, live, WIDTH, HEAD)
    residuals = load_head(Residual, residual_at, live, WIDTH, HEAD)
    if EARLY:
        gates = load_head(Gate, gate_at, live, WIDTH, HEAD)
        weights, biases = load_head(Weight, channel, True, WIDTH, HEAD), load_head(Bias, channel, True, WIDTH, HEAD)
    xs = ()
    for i in tl.static_range(HEAD // BLOCK):
        xs += (_added(inputs[i], residuals[i], Residual is not None),)
        store(Total, y_at, live, i * BLOCK, xs[i], WIDTH)
    mean, scale = statistics(xs, X, Residual, x_at, residual_at, live, eps, WIDTH, KIND)
    if Stats is not None:  # noqa: SIM102
        if kept > 0:
            row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
            tl.store(Stats + 2 * row, mean, live)
            tl.store(Stats + 2 * row + 1, scale, live)
    for i in tl.static_range(HEAD // BLOCK):
        if EARLY:
            gate, weight, bias = gates[i], weights[i], biases[i]
        else:
            gate = load(Gate, gate_at, live, i * BLOCK, WIDTH)
            weight, bias = load(Weight, channel, True, i * BLOCK, WIDTH), load(Bias, channel, True, i * BLOCK, WIDTH)
        store(Y, y_at, live, i * BLOCK, output(xs[i], gate, weight, bias, mean, scale, offset, KIND, ACTIVATION), WIDTH)
    for start in range(HEAD, WIDTH, BLOCK):
        x = _tail_piece(X, Residual, x_at, residual_at, live, start, WIDTH)
        gate = load(Gate, gate_at, live, start, WIDTH)
        weight, bias = load(Weight, channel, True, start, WIDTH), load(Bias, channel, True, start, WIDTH)
        store(Total, y_at, live, start, x, WIDTH)
        store(Y, y_at, live, start, output(x, gate, weight, bias, mean, scale, offset, KIND, ACTIVATION), WIDTH)


@tunable
def _forward_settings(block: int, itemsize: int, inputs: int) -> list[tuple[int, ...]]:
    """Elements for each thread, the fewest warps, and whether to load early."""
    early = block <= 8192
    return [(32, 4, early), (16, 4, early), (16, 8, not early), (8, 4, early)]


def forward(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    stats: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The normalized rows, and x + residual if there is one. Fills `stats` for the backward pass."""
    width, tokens = x.shape[-1] // norm.groups, count_rows(x)
    y = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
    total = None if residual is None else empty_rows(x)
    inputs = 1 + (residual is not None) + (gate is not None)
    per_thread, warps, early = _forward_settings(x.get_device(), block_for(width), x.element_size(), inputs)
    tile = cut(width, per_thread, warps, 32768)
    tensors, strides = zip(*(read_as_rows(one, width) for one in (x, residual, gate)), strict=True)
    _forward_kernel(
        -(-tokens * norm.groups // tile.rows),
        tile.warps,
        (*tensors, dense_if_given(weight), dense_if_given(bias), y, total, stats),
        (tokens, 0 if stats is None else len(stats), *strides),
        (float(norm.eps), float(norm.offset)),
        (norm.kind, norm.activation, width, norm.groups, *tile[1:], bool(early)),
    )
    return y, total
