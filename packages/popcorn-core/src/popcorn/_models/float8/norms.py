"""RMS norms that also write in 8 bits: their result for the next product, and the gradient for the one before."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from popcorn._models.float8.linears import refuse_second_derivative, takes_float8
from popcorn._models.float8.operands import ALIGNMENT, Guesses, Normalized, Rounded, attach, shaped
from popcorn.kernels import fp8_rms_norm, fp8_rms_norm_backward


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float, by: Any
    ) -> tuple[Tensor, Tensor | None]:
        rows, others = x.flatten(0, -2), None if residual is None else residual.flatten(0, -2)
        y, total, plain, _, scale = fp8_rms_norm(rows, weight, others, by.guesses.get("y", x), eps, offset, False)
        by.guesses.keep("y", scale)
        # The weight is copied, as sharding may have freed it by the time that a product's backward pass reads it.
        source = Normalized((rows if total is None else total).detach(), weight.clone(), (eps, offset))
        y, total = shaped(y, x.shape[:-1]), None if total is None else shaped(total, x.shape[:-1])
        attach(y, Rounded(plain, None, scale, source))
        ctx.save_for_backward(x if total is None else total, weight)
        ctx.options, ctx.by = (eps, offset), by
        ctx.set_materialize_grads(False)
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (total, weight), guesses, dx, dweight = ctx.saved_tensors, ctx.by.guesses, dtotal, None
        if dy is not None:
            (eps, offset), is_read = ctx.options, ctx.by.follows and ctx.needs_input_grad[1]
            rows = dy.flatten(0, -2), total.flatten(0, -2), weight, None if dtotal is None else dtotal.flatten(0, -2)
            dx, dweight, *rounded = fp8_rms_norm_backward(*rows, guesses.get("dx", dy), eps, offset, is_read)
            guesses.keep("dx", rounded[-1])
            dx = shaped(dx, dy.shape[:-1])
            attach(dx, Rounded(*rounded))  # type: ignore[arg-type]
        return dx, dx if ctx.needs_input_grad[1] else None, dweight, None, None, None


@dataclass
class Float8Norm:
    """Part of the swap of a norm whose result FP8 products read. It `follows` one if it adds that one's result."""

    follows: bool

    def __post_init__(self) -> None:
        self.guesses = Guesses()

    def __reduce__(self) -> tuple[Any, ...]:
        return Float8Norm, (self.follows,)

    def takes(self, norm: Any, x: Tensor, residual: Tensor | None) -> bool:
        """Only 16-bit rows that need no filler. A frozen norm suggests frozen products, which gain too little.

        Whether gradients are on doesn't count: a reentrant checkpoint must round alike in both of its passes.
        """
        if torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or not norm.weight.requires_grad:
            return False
        if x.ndim < 2 or x.itemsize != 2 or norm.weight.dtype != x.dtype or x.shape[:-1].numel() % ALIGNMENT:
            return False
        is_alike = residual is None or (residual.dtype, residual.shape) == (x.dtype, x.shape)
        return is_alike and takes_float8(norm, x, [norm.weight])

    def __call__(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float) -> Any:
        """The result, and the sum or None."""
        return _Norm.apply(x, residual, weight, eps, offset, self)
