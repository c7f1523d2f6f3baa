"""`rms_norm` in CUDA C++."""

from functools import partial

from torch import Tensor

from popcorn.impls._norm_cu import norm_bwd, norm_fwd
from popcorn.plugin import differentiable

_apply = differentiable(partial(norm_fwd, False), norm_bwd)


def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    return _apply(x, weight, bias, eps, offset)
