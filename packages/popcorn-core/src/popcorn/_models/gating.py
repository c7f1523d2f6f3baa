"""The second half of a gated MLP, which computes the gated product again in the backward pass instead of keeping it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from popcorn._config import SCOPE
from popcorn._models.linear import is_bare_linear, is_transformed, product_dtype, weight_gradient
from popcorn.kernels import geglu, glu_backward, swiglu

GATES = {"swiglu": swiglu, "geglu": geglu}
_LARGE = 2**23  # elements; a smaller product frees too little to pay for another launch


class _DownProjection(torch.autograd.Function):
    """A linear layer that keeps the factors of its input, which are kept anyway, instead of the input.

    Its result is empty, for the caller to fill. A Function's tensors are saved when it returns, and a checkpoint
    stops recomputing at the last saved tensor, so neither the gate nor the product that end a layer run twice.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None, narrow: Tensor, op: Any) -> Tensor:
        """`narrow` is the weight in the dtype of the product."""
        ctx.save_for_backward(narrow, a, b)
        ctx.op, ctx.weight, ctx.scope = op, weight, SCOPE.get()
        return a.new_empty(*a.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (narrow, a, b), rows = ctx.saved_tensors, grad.flatten(0, -2)
        if torch.is_grad_enabled():  # a second derivative must reach the weight, and its copy leads nowhere
            narrow = ctx.weight.to(a.dtype)
        token = SCOPE.set(ctx.scope)  # autograd's threads don't have the caller's settings
        try:
            da, db, product = _through_gate(ctx.op, grad @ narrow, a, b)
        finally:
            SCOPE.reset(token)
        dweight = weight_gradient(rows, product.flatten(0, -2), ctx.weight.dtype)
        return da, db, dweight, rows.sum(0) if ctx.needs_input_grad[3] else None, None, None


def _through_gate(op: Any, dproduct: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the factors, and their product."""
    if not torch.is_grad_enabled():
        return glu_backward(dproduct, a, b, "swish" if op is swiglu else "gelu_tanh")
    factors = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in (a, b)]
    product = op(*factors)
    return *torch.autograd.grad(product, factors, dproduct, create_graph=True), product


def _is_worth_recomputing(a: Tensor, down: Any) -> bool:
    """The product is a fifth of what a Llama layer keeps for its backward pass. A compiler makes its own choice."""
    if torch.compiler.is_compiling() or not a.requires_grad or a.ndim < 2 or a.numel() < _LARGE:
        return False
    return not is_transformed() and is_bare_linear(down) and down.weight.requires_grad and product_dtype(a) == a.dtype


def project_gated(op: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, down: Any) -> Tensor:
    """`down(op(a, b))`."""
    if not _is_worth_recomputing(a, down):
        return down(op(a, b))
    bias = None if down.bias is None else down.bias.to(a.dtype)
    weight = down.weight.detach().to(a.dtype)
    y = _DownProjection.apply(a, b, down.weight, bias, weight, op)
    with torch.no_grad():
        product = op(a, b)
        rows, out = product.flatten(0, -2), y.flatten(0, -2)
        torch.mm(rows, weight.T, out=out) if bias is None else torch.addmm(bias, rows, weight.T, out=out)
    return y
