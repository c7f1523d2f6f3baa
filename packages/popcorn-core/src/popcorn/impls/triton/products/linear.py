"""The products of dense layers, whose weights are [outputs, inputs]. Each goes to whichever is faster on an H100.

Up to 64 rows that is our kernels, which read the weights as fast as cuBLAS does and launch sooner. Beyond, it is
cuBLAS, which has a tile for every shape, except where the activation can be fused into a large product.
"""

import torch
from torch import Tensor

from popcorn.impls._layout import Tensors, empty_rows
from popcorn.impls.triton.products import tilings
from popcorn.impls.triton.products.activation import activate
from popcorn.impls.triton.products.gating import gate
from popcorn.impls.triton.products.operands import Weights
from popcorn.impls.triton.products.product import multiply
from popcorn.impls.triton.products.schedule import Groups
from popcorn.impls.triton.products.weight_gradient import weight_gradient as outer_product
from popcorn.plugin import dense


def _matrix(x: Tensor) -> Tensor:
    return x.view(x.shape[:-1].numel(), x.shape[-1])


def _groups(x: Tensor) -> Groups:
    return Groups(x.shape[:-1].numel())


def _is_skinny(x: Tensor) -> bool:
    return x.shape[:-1].numel() <= tilings.SKINNY


def _weights(first: Tensor, second: Tensor | None = None) -> Weights:
    return Weights(dense(first), None if second is None else dense(second), first.shape[1], first.shape[0], False)


def _mm(out: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Autocast leaves products with `out` alone."""
    if out.dtype == left.dtype:
        torch.mm(left, right, out=_matrix(out))
    elif out.dtype == torch.float32 and out.is_cuda:
        torch.mm(left, right, out_dtype=out.dtype, out=_matrix(out))
    else:
        _matrix(out).copy_(_mm(left.new_empty((len(left), right.shape[1])), left, right))
    return out


def project(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Fills `out` with x · weightᵀ + bias."""
    if _is_skinny(x):
        return multiply(out, x, _weights(weight), _groups(x), bias=None if bias is None else dense(bias))
    if bias is None:
        return _mm(out, _matrix(x), weight.to(x.dtype).T)
    torch.addmm(bias.to(x.dtype), _matrix(x), weight.to(x.dtype).T, out=_matrix(out))
    return out


def gated(x: Tensor, gate_weight: Tensor, up_weight: Tensor, keep: bool) -> Tensors:
    """h = silu(a) · b, and if `keep` the projections a and b."""
    groups, (outputs, inputs) = _groups(x), gate_weight.shape
    if tilings.kind(x, groups, inputs, outputs) != tilings.LARGE:
        return gate(x, _weights(gate_weight, up_weight), groups, keep)
    a, b = (project(x.new_empty((groups.rows, outputs)), x, weight) for weight in (gate_weight, up_weight))
    return (activate(torch.empty_like(a), a, b), a, b) if keep else (activate(a, a, b), None, None)


def input_gradient(
    out: Tensor, dy: Tensor, weight: Tensor, dy2: Tensor | None = None, weight2: Tensor | None = None
) -> Tensor:
    """Fills `out` with dy · weight + dy2 · weight2."""
    if _is_skinny(dy):
        return multiply(out, dy, _weights(weight, weight2).transposed(), _groups(dy), dy2)
    _mm(out, _matrix(dy), weight.to(dy.dtype))
    if dy2 is not None and weight2 is not None:
        _matrix(out).addmm_(_matrix(dy2), weight2.to(dy.dtype))
    return out


def weight_gradient(weight: Tensor, x: Tensor, dy: Tensor) -> Tensor:
    if _is_skinny(x):
        return outer_product(empty_rows(weight), x, dy, _groups(x), input_first=False)
    return _mm(empty_rows(weight), _matrix(dy).T, _matrix(x))


def through_activation(dy: Tensor, weight: Tensor, a: Tensor, b: Tensor, wanted: bool) -> Tensors:
    """For y = h · weightᵀ: h = silu(a) · b again, and if `wanted` the gradients of a and b."""
    if not wanted:
        return activate(empty_rows(a), a, b), None, None
    da, db = empty_rows(a), empty_rows(b)
    return activate(input_gradient(empty_rows(a), dy, weight), a, b, da, db), da, db


def bias_gradient(bias: Tensor, dy: Tensor) -> Tensor:
    return _matrix(dy).sum(0, dtype=torch.promote_types(bias.dtype, dy.dtype)).to(bias.dtype)
