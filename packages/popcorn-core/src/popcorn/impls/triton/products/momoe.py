"""`momoe` in Triton. Of logits that tie, the expert with the lower index is chosen."""

from typing import Any

from torch import Tensor

from popcorn.impls._layout import Needs, Tensors
from popcorn.impls.triton.products import experts
from popcorn.impls.triton.products.operands import Weights
from popcorn.impls.triton.products.router import choose, logits_gradient
from popcorn.plugin import dense, differentiable


def _weights(gate: Tensor, up: Tensor, down: Tensor) -> tuple[Weights, Weights]:
    _, hidden, intermediate = gate.shape
    inward = Weights(dense(gate), dense(up), hidden, intermediate, input_first=True)
    return inward, Weights(dense(down), None, intermediate, hidden, input_first=True)


def _fwd(
    needs: Needs, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, logits: Tensor, top_k: int
) -> tuple[Tensor, Tensors]:
    indices, shares = choose(dense(logits), top_k)
    y, kept = experts.forward(dense(x), indices, shares, *_weights(gate, up, down), any(needs))
    return y, (x, gate, up, down, logits, indices, shares, *kept)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    x, gate, up, down, logits, indices, shares = saved[:7]
    kept, wanted = saved[7:], experts.Wanted(*needs[:4])
    *found, dshares = experts.backward(wanted, dense(grads[0]), dense(x), shares, *_weights(gate, up, down), kept)
    return *found, logits_gradient(logits, indices, shares, dshares) if needs[4] else None


_apply = differentiable(_fwd, _bwd)


def momoe(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, router_logits: Tensor, top_k: int
) -> Tensor:
    return _apply(x, gate_weight, up_weight, down_weight, router_logits, top_k)
