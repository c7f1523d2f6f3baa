"""`grouped_matmul` in Triton. Bad offsets make the result NaN, as raising would take a wait for the device."""

from typing import Any

import torch
from torch import Tensor

from popcorn.impls._layout import Needs, Tensors
from popcorn.impls.triton.products.operands import Weights
from popcorn.impls.triton.products.product import multiply
from popcorn.impls.triton.products.schedule import Groups
from popcorn.impls.triton.products.weight_gradient import weight_gradient
from popcorn.plugin import dense, differentiable


def _operands(x: Tensor, weight: Tensor, offsets: Tensor) -> tuple[Weights, Groups]:
    """Matrices that are stored transposed, as those of linear layers are, are read in place."""
    count, inner, cols = weight.shape
    transposed = weight.stride() == (inner * cols, 1, inner) and not weight.data_ptr() % 16
    weights = Weights(weight if transposed else dense(weight), None, inner, cols, input_first=not transposed)
    return weights, Groups(len(x), count, dense(offsets))


def _fwd(needs: Needs, x: Tensor, weight: Tensor, offsets: Tensor) -> tuple[Tensor, Tensors]:
    weights, groups = _operands(x, weight, offsets)
    y = multiply(x.new_empty((groups.rows, weights.outputs)), dense(x), weights, groups, check=True)
    return y, (x, weight, offsets)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    x, dy, (weights, groups) = saved[0], dense(grads[0]), _operands(*saved)
    dx = multiply(x.new_empty(x.shape), dy, weights.transposed(), groups, check=True) if needs[0] else None
    if not needs[1]:
        return (dx,)
    return dx, weight_gradient(torch.empty_like(weights.first), dense(x), dy, groups, weights.input_first)


_apply = differentiable(_fwd, _bwd)


def grouped_matmul(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return _apply(x, weight, offsets)
