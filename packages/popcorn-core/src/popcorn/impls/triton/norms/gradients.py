# mypy: allow-untyped-defs, allow-incomplete-defs
"""The arithmetic of the backward pass, on a piece of (x, dy, gate, weight, bias)."""

import triton
import triton.language as tl

from popcorn.impls.triton.norms.forward import activate, output
from popcorn.impls.triton.norms.tiles import row_sums, store, wide


@triton.jit
def terms(piece, mean, scale, offset, ACTIVATION: tl.constexpr):
    """The normalized piece, and the gradients of it, of what the gate multiplies, and of the gate."""
    x, dy, gate, weight, bias = piece
    unit, weight, daffine = (wide(x) - mean) * scale, wide(weight) + offset, wide(dy)
    dgate = daffine
    if ACTIVATION != "":
        factor, slope = activate(gate, ACTIVATION)
        daffine, dgate = daffine * factor, daffine * slope * (unit * weight + wide(bias))
    return unit, daffine * weight, daffine, dgate


@triton.jit
def projections(along, across, WIDTH: tl.constexpr, KIND: tl.constexpr):
    """From dunit · unit and dunit, what the norm removes from a gradient: a multiple of the row, and a constant."""
    along = row_sums(along) / (1 if KIND == "l2" else WIDTH)
    return along, row_sums(across) / WIDTH if KIND == "layer" else tl.zeros_like(along)


@triton.jit
def input_gradient(unit, dunit, dtotal, along, across, scale, WIDTH: tl.constexpr, KIND: tl.constexpr):
    if KIND == "layer" and WIDTH == 1:
        scale = 0.0  # a row of width 1 has zero gradient, but an FMA would leave a residue
    return (dunit - across - unit * along) * scale + wide(dtotal)


@triton.jit
def store_output(
    Y, at, live, start, piece, mean, scale, offset, WIDTH: tl.constexpr, KIND: tl.constexpr, ACTIVATION: tl.constexpr
):
    """The forward pass's result once more, for a caller that did not keep it."""
    if Y is not None:
        x, _, gate, weight, bias = piece
        store(Y, at, live, start, output(x, gate, weight, bias, mean, scale, offset, KIND, ACTIVATION), WIDTH)
