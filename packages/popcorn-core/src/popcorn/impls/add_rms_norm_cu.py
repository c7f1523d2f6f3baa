"""`add_rms_norm` in CUDA C++."""

from typing import Any

from torch import Tensor

from popcorn.impls._layout import Needs, Tensors
from popcorn.impls._norm_cu import backward, forward
from popcorn.plugin import differentiable


def _fwd(
    needs: Needs, x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensors, Tensors]:
    y, total = forward(x, residual, weight, None, None, eps, offset, False)
    return (y, total), (total, weight)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (total, weight), (dy, dtotal), (eps, offset) = saved, grads, constants[3:]
    dx, dweight, _ = backward(total, weight, None, None, dy, dtotal, needs[2], eps, offset)
    return dx, dx, dweight


_apply = differentiable(_fwd, _bwd)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    return _apply(x, residual, weight, eps, offset)
