"""Linear layers in FP8, alone or as a group that reads one input."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module

from popcorn._models.float8.operands import (
    Guesses,
    input_gradient,
    product,
    round_rows,
    round_weights,
    save_input,
    shaped,
    transposed_input,
    weight_gradients,
)
from popcorn._models.frozen import Frozen
from popcorn._models.linear import is_plain, is_transformed, product_dtype
from popcorn._models.observers import is_intercepted, is_watched
from popcorn._models.swap import Swap, swap_of
from popcorn.impls._float8 import OLDEST_ARCH

_FEW_ROWS = 1024  # below this, rounding a weight takes longer than FP8 saves in one product with it


@functools.cache
def _lacks_float8(device: torch.device) -> bool:
    major, minor = torch.cuda.get_device_capability(device)
    return bool(torch.version.hip) or 10 * major + minor < OLDEST_ARCH


def require_float8(caller: str, device: torch.device, remedy: str) -> None:
    """Other devices than GPUs run the references, which round alike."""
    if device.type == "cuda" and not torch.compiler.is_compiling() and _lacks_float8(device):
        raise RuntimeError(
            f"{caller}: FP8 needs an NVIDIA GPU of compute capability 8.9 or later, such as an L4 or an H100, "
            f"got {torch.cuda.get_device_name(device)}; {remedy}"
        )


def takes_float8(module: Module, x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether this call runs in FP8. A decoding step doesn't, nor one that the 16-bit layer would refuse."""
    if type(x) not in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling():
        return False
    if x.is_nested or not x.numel() or x.shape[-1] != weights[0].shape[-1] or not all(map(is_plain, weights)):
        return False
    if not (module.training or torch.is_grad_enabled()) and x.numel() < _FEW_ROWS * x.shape[-1]:
        return False
    dtype = product_dtype(x)
    if dtype == torch.float64 or any(product_dtype(weight) != dtype for weight in weights):
        return False
    require_float8("popcorn.patch", x.device, 'omit precision="fp8"')
    return torch.compiler.is_compiling() or not is_transformed()


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError('popcorn.patch: FP8 has no second derivative; omit precision="fp8" to use create_graph=True')


class _Linears(torch.autograd.Function):
    """Takes the weights, then a bias or None for each. Each result is its own product, so that it is contiguous."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, guesses: Guesses, trains: bool, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        dtype, rows = product_dtype(x), round_rows([x], guesses, "x", trains)
        joined, scale = round_weights(weights, guesses, "weight", transposed=False)
        save_input(ctx, rows, trains, *weights)
        ctx.guesses, ctx.dtype, ctx.trains = guesses, x.dtype, trains
        blocks = joined.split([weight.shape[0] for weight in weights])
        pairs = zip(blocks, biases, strict=True)
        return tuple(shaped(product(rows, block, scale, dtype, bias), x.shape[:-1]) for block, bias in pairs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        x, weights = saved[:3], saved[3:]
        dy, dx, dweights = round_rows(grads, ctx.guesses, "dy", ctx.trains), None, [None] * len(weights)
        if needs[0]:
            dx = shaped(input_gradient(dy, weights, ctx.guesses, "weight", ctx.dtype), grads[0].shape[:-1])
        if ctx.trains:
            dweights = weight_gradients(dy, *transposed_input(ctx, x), weights)  # type: ignore[assignment]
        pairs = zip(grads, needs[3 + len(weights) :], strict=True)
        return dx, None, None, *dweights, *[g.reshape(-1, g.shape[-1]).sum(0) if need else None for g, need in pairs]


def are_trained(weights: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)


def _project(x: Tensor, linears: Sequence[Any], weights: Sequence[Tensor], guesses: Guesses) -> Sequence[Tensor]:
    biases = [None if linear.bias is None else linear.bias.to(product_dtype(x)) for linear in linears]
    return _Linears.apply(x, guesses, are_trained(weights), *weights, *biases)


@dataclass
class _Frozen(Frozen):
    """The base of a LoRA layer, whose adapters are fused around these two products."""

    guesses: Guesses

    def forward(self, x: Tensor, into: Tensor | None) -> Tensor:
        rows, bias = round_rows([x], self.guesses, "x", False), None if self.bias is None else self.bias.to(x.dtype)
        y = product(rows, *round_weights([self.weight], self.guesses, "weight", transposed=False), x.dtype, bias)
        return y if into is None else y + into

    def backward(self, grad: Tensor, into: Tensor | None) -> Tensor:
        refuse_second_derivative()
        dy = round_rows([grad], self.guesses, "dy", False)
        dx = input_gradient(dy, [self.weight], self.guesses, "weight", grad.dtype)
        return dx if into is None else dx + into


@dataclass
class Float8Linear(Swap):
    takes_keywords: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.guesses = Guesses()

    @property
    def ops(self) -> tuple[str, ...]:
        return "fp8_cast_transpose", "fp8_matmul", "fp8_outer"

    def forward(self, linear: Any, x: Tensor) -> Tensor:
        weights = [linear.weight]
        if not takes_float8(linear, x, weights):
            return self.stock.forward(linear, x)
        return _project(x, [linear], weights, self.guesses)[0]

    def frozen(self, linear: Any, x: Tensor) -> Frozen | None:
        return _Frozen(linear.weight, linear.bias, self.guesses) if takes_float8(linear, x, [linear.weight]) else None


def are_bare(linears: Sequence[Module]) -> bool:
    """Whether they are FP8 layers with weights of one dtype, which may be used without calling the modules."""
    if any(type(swap_of(linear)) is not Float8Linear or is_watched(linear) for linear in linears):
        return False
    return not is_intercepted() and len({linear.weight.dtype for linear in linears}) == 1


def project_in_float8(x: Tensor, linears: Sequence[Any]) -> Sequence[Tensor] | None:
    """Each layer's result from one rounding of x, or None if they have to be called one by one."""
    if len(linears) > 3 or not are_bare(linears):
        return None
    weights = [linear.weight for linear in linears]
    return _project(x, linears, weights, swap_of(linears[0]).guesses) if takes_float8(linears[0], x, weights) else None
