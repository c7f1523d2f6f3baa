"""`moe` and `clamped_moe` for Hopper, in CUDA C++.

The products gather their tokens, and have the gate or its derivative as their epilogue. Of the activations, only the
projection z before the gate is kept for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from popcorn.impls._layout import Needs, Tensors, cast, dense_if_given
from popcorn.impls.cuda.grouped import (
    GATE,
    GATE_GRADIENT,
    PLAIN,
    Groups,
    Operands,
    Weight,
    multiply,
    new_rows,
    weight_gradient,
)
from popcorn.impls.cuda.routing import Routing, bias_gradient, combine, share_gradient, sort_slots, spread
from popcorn.plugin import dense, differentiable

# From these intermediate sizes on, forward and backward, it pays to copy the tokens to their rows before a product, as
# two blocks can then share their loads. Experts with few rows are bound by their weights, and gain nothing.
_SPREAD_FROM, _SPREAD_ROWS = (2048, 4096), 256


def _rows(x: Tensor, routing: Routing, width: int, backward: bool) -> Tensor:
    is_large = width >= _SPREAD_FROM[backward] and len(routing.sources) >= _SPREAD_ROWS * (len(routing.offsets) - 2)
    return spread(x, routing.places) if is_large else x


def _bias(bias: Tensor | None, x: Tensor) -> Tensor | None:
    return None if bias is None else dense(cast(bias, x.dtype))


def _fwd(
    needs: Needs, x: Tensor, indices: Tensor, shares: Tensor, gate_up: Tensor, gate_up_bias: Tensor | None,
    down: Tensor, down_bias: Tensor | None, clamp: tuple[float, float] | None,
) -> tuple[Tensor, Tensors]:  # fmt: skip
    """`clamp` has the alpha and the limit of clamped experts, whose weights are [experts, input, output]."""
    clamped, training, slots, hidden = clamp is not None, any(needs), indices.numel(), x.shape[1]
    width, own_shares = down.shape[1 if clamped else 2], dense(shares)
    routing = sort_slots(dense(indices), own_shares, len(down), training)
    groups = Groups(routing.offsets, routing.sources)
    z, h = new_rows(x, slots, 2 * width) if training else None, new_rows(x, slots, width)
    operands = Operands(_bias(gate_up_bias, x), z=z, h=h)
    multiply(
        GATE, _rows(dense(x), routing, width, False), Weight.of(gate_up, x.dtype, clamped), groups, operands, clamp
    )
    rows = new_rows(x, slots, hidden)
    multiply(PLAIN, h, Weight.of(down, x.dtype, clamped), groups, Operands(_bias(down_bias, x), rows), clamp)
    saved = x, indices if clamped else None, shares, gate_up, gate_up_bias, down, down_bias, z, *routing
    return combine(rows, routing.places, own_shares), saved


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    x, indices, shares, gate_up, gate_up_bias, down, down_bias, z = saved[:8]
    dy, routing, clamp = dense(grads[0]), Routing(*map(dense, saved[8:])), constants[-1]
    groups, clamped, slots, width = Groups(routing.offsets, routing.sources), clamp is not None, len(z), z.shape[2] // 2
    found: list[Tensor | None] = [None] * 7

    dz, h = new_rows(x, slots, 2 * width), new_rows(x, slots, width)  # h is weighted by the shares
    terms = x.new_empty((slots, -(-width // 64)), dtype=torch.float32)
    operands = Operands(None, dz, dense(z), h, routing.shares, terms)
    backwards = Weight.of(down, x.dtype, clamped).transposed()
    multiply(GATE_GRADIENT, _rows(dy, routing, width, True), backwards, groups, operands, clamp)
    if needs[2]:
        found[2] = share_gradient(shares, terms, routing.places, dense_if_given(indices), dy, _bias(down_bias, x))
    if needs[5]:
        found[5] = cast(weight_gradient(x.new_empty(down.shape), dy, h, groups, not clamped), down.dtype)
    del h, terms, operands, backwards
    if needs[0]:
        rows = new_rows(x, slots, x.shape[1])
        multiply(PLAIN, dz, Weight.of(gate_up, x.dtype, clamped).transposed(), groups, Operands(out=rows))
        found[0] = combine(rows, routing.places)
        del rows
    if needs[3]:
        found[3] = cast(weight_gradient(x.new_empty(gate_up.shape), dense(x), dz, groups, clamped), gate_up.dtype)
    if needs[4]:
        found[4] = bias_gradient(gate_up_bias, dz, routing)
    if needs[6]:
        found[6] = bias_gradient(down_bias, dy, routing)
    return tuple(found)


_apply = differentiable(_fwd, _bwd)


def moe(
    x: Tensor, expert_indices: Tensor, routing_weights: Tensor, gate_up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    return _apply(x, expert_indices, routing_weights, gate_up_weight, None, down_weight, None, None)


def clamped_moe(
    x: Tensor, expert_indices: Tensor, routing_weights: Tensor, gate_up_weight: Tensor, gate_up_bias: Tensor,
    down_weight: Tensor, down_bias: Tensor, alpha: float, limit: float,
) -> Tensor:  # fmt: skip
    weights = gate_up_weight, gate_up_bias, down_weight, down_bias
    return _apply(x, expert_indices, routing_weights, *weights, (float(alpha), float(limit)))
