"""Turns a kernel's plain forward and backward functions into one differentiable function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from popcorn._compat import DUAL_LEVEL, FunctionBase, are_functorch_transforms_active, is_view
from popcorn._runtime.driver import THREAD

Forward = Callable[..., tuple[Any, Sequence[Tensor | None]]]
Backward = Callable[..., Sequence[Tensor | None]]


def dense(x: Tensor) -> Tensor:
    """x if it is contiguous and starts on a 16-byte boundary, otherwise a copy that is and does."""
    if x.is_contiguous() and not x.data_ptr() % 16:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a linear layer would multiply x."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def unviewed(outputs: Any) -> Any:
    """Autograd forbids in-place edits of a view that a Function made."""
    if isinstance(outputs, Tensor):
        return outputs.detach() if is_view(outputs) else outputs
    return tuple([y.detach() if y is not None and is_view(y) else y for y in outputs])


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without the Python that some versions of torch put around it, which only `torch.func` needs."""
    return vars(FunctionBase)["apply"].__get__(None, function)


def no_second_derivative() -> RuntimeError:
    return RuntimeError(
        "this Popcorn kernel has no second derivative; "
        'call the op with backend="torch" where you need create_graph=True'
    )


def _refuse_tangents(args: Sequence[Any]) -> None:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors) or are_functorch_transforms_active():
        raise RuntimeError(
            "this Popcorn kernel has no forward-mode derivative; call the op itself, which then runs its reference"
        )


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
            return unviewed(outputs)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            if grad_enabled():
                raise no_second_derivative()
            constants = ctx.constants
            found = backward(ctx.needs_input_grad, grads, ctx.saved_tensors, *constants)
            return (*found, *[None] * (len(constants) - len(found)))

    apply, grad_enabled, compiling = direct_apply(Function), torch.is_grad_enabled, torch.compiler.is_dynamo_compiling

    def call(*args: Any) -> Any:
        if getattr(forward_ad, DUAL_LEVEL) >= 0:
            _refuse_tangents(args)
        if grad_enabled():
            for arg in args:
                if isinstance(arg, Tensor) and arg.requires_grad:
                    if compiling() or are_functorch_transforms_active():
                        return Function.apply(*args)
                    return THREAD.recorder.apply(forward, backward, args) if THREAD.recorder else apply(*args)
        # Function.apply costs several microseconds, which is most of a small call.
        return forward((False,) * len(args), *args)[0]

    vars(call)["passes"] = forward, backward
    return call
