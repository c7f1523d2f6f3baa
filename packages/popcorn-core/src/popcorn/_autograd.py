"""Turns a kernel's plain forward and backward functions into one differentiable function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Forward = Callable[..., tuple[Any, Sequence[Tensor | None]]]
Backward = Callable[..., Sequence[Tensor | None]]


def dense(x: Tensor) -> Tensor:
    """x if it is contiguous and starts on a 16-byte boundary, otherwise a copy that is and does."""
    if x.is_contiguous() and not x.data_ptr() % 16:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _unviewed(x: Tensor | None) -> Tensor | None:
    return x.detach() if x is not None and x._is_view() else x


def differentiable(forward: Forward, backward: Backward) -> Callable[..., Any]:
    """Join `forward` and `backward` under autograd; the result takes `forward`'s other arguments by position.

    forward(needs, *args) returns (outputs, residuals).
    backward(needs, grads, residuals, *constants) returns a gradient or None for each leading argument.

    `needs` says for each argument whether it wants a gradient, and `grads` has one for each output. The
    residuals are tensors or None. `constants` are the arguments, with every tensor replaced by None.
    """

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            outputs, residuals = forward(ctx.needs_input_grad, *args)
            ctx.save_for_backward(*residuals)
            ctx.constants = [None if isinstance(arg, Tensor) else arg for arg in args]
            # Autograd forbids in-place edits of a view that a Function made.
            return _unviewed(outputs) if isinstance(outputs, Tensor) else tuple(map(_unviewed, outputs))

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            if torch.is_grad_enabled():
                raise RuntimeError(
                    "this Popcorn kernel has no second derivative; "
                    'call the op with backend="torch" where you need create_graph=True'
                )
            found = backward(ctx.needs_input_grad, grads, ctx.saved_tensors, *ctx.constants)
            return (*found, *[None] * (len(ctx.constants) - len(found)))

    apply, grad_enabled = Function.apply, torch.is_grad_enabled

    def call(*args: Any) -> Any:
        if grad_enabled():
            for arg in args:
                if isinstance(arg, Tensor) and arg.requires_grad:
                    return apply(*args)
        # Function.apply costs several microseconds, which is most of a small call.
        return forward((False,) * len(args), *args)[0]

    vars(call)["passes"] = forward, backward
    return call
