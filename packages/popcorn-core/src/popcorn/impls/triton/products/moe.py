"""`moe` in Triton. An index outside [0, experts] makes its token NaN, as raising would take a wait for the device."""

from typing import Any

from torch import Tensor

from popcorn.impls._layout import Needs, Tensors
from popcorn.impls.triton.products import experts
from popcorn.impls.triton.products.operands import Weights
from popcorn.plugin import dense, differentiable


def _weights(gate_up: Tensor, down: Tensor) -> tuple[Weights, Weights]:
    gate_up, (_, hidden, intermediate) = dense(gate_up), down.shape
    inward = Weights(gate_up, gate_up, hidden, intermediate, input_first=False, packed=True)
    return inward, Weights(dense(down), None, intermediate, hidden, input_first=False)


def _fwd(
    needs: Needs, x: Tensor, indices: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor
) -> tuple[Tensor, Tensors]:
    y, kept = experts.forward(dense(x), dense(indices), dense(shares), *_weights(gate_up, down), any(needs))
    return y, (x, shares, gate_up, down, *kept)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    x, shares, gate_up, down = saved[:4]
    wanted, weights = experts.Wanted(needs[0], needs[3], needs[3], needs[4]), _weights(gate_up, down)
    found = experts.backward(wanted, dense(grads[0]), dense(x), dense(shares), *weights, saved[4:])
    dx, dgate_up, _, ddown, dshares = found
    return dx, None, dshares if needs[2] else None, dgate_up, ddown


_apply = differentiable(_fwd, _bwd)


def moe(
    x: Tensor, expert_indices: Tensor, routing_weights: Tensor, gate_up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    return _apply(x, expert_indices, routing_weights, gate_up_weight, down_weight)
