"""`swiglu_linear` in Triton. The gated product is worked out again in the backward pass, instead of being kept."""

from typing import Any

from torch import Tensor

from popcorn.impls._layout import Needs, Tensors, empty_rows
from popcorn.impls.triton.products import linear
from popcorn.impls.triton.products.activation import activate
from popcorn.plugin import dense, differentiable


def _fwd(needs: Needs, x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensors]:
    out = x.new_empty((*x.shape[:-1], len(weight)))
    return linear.project(out, activate(empty_rows(x), x, y), weight, bias), (x, y, weight, bias)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (x, y, weight, bias), dout = saved, dense(grads[0])
    h, dx, dy = linear.through_activation(dout, weight, x, y, needs[0] or needs[1])
    dweight = linear.weight_gradient(weight, h, dout) if needs[2] else None
    return dx, dy, dweight, linear.bias_gradient(bias, dout) if needs[3] else None


_apply = differentiable(_fwd, _bwd)


def swiglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _apply(x, y, weight, bias)
