"""What it takes to use a linear layer's weight in place of the layer."""

import torch
from torch import Tensor
from torch.nn import Module

from popcorn import _autograd
from popcorn._compat import are_functorch_transforms_active, is_in_dual_level
from popcorn._models.observers import is_watched


def is_plain(weight: Tensor) -> bool:
    """Neither sharded across devices nor quantized."""
    return type(weight) in (Tensor, torch.nn.Parameter) and weight.dtype.itemsize > 1


def is_bare_linear(module: Module) -> bool:
    """Whether calling the module does nothing but multiply by its weight and add its bias."""
    return type(module) is torch.nn.Linear and not is_watched(module) and is_plain(module.weight)


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work, for which a hand-written backward pass is not enough."""
    return are_functorch_transforms_active() or is_in_dual_level()


def product_dtype(x: Tensor) -> torch.dtype:
    """The plugins' `product_dtype`, also for the tensors that no kernel gets and that autocast leaves alone."""
    return x.dtype if x.dtype == torch.float64 or x.is_meta else _autograd.product_dtype(x)


def weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """cuBLAS can write a float32 weight's gradient itself, which spares a pass over it."""
    widens = dtype == torch.float32 != x.dtype and x.is_cuda and not (torch.version.hip or torch.is_grad_enabled())
    if widens and torch.cuda.get_device_capability(x.device) >= (8, 0):
        return torch.mm(grad.T, x, out_dtype=dtype)
    return (grad.T @ x).to(dtype)
