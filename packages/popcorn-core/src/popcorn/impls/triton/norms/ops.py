"""The norms under autograd."""

from typing import Any

from torch import Tensor

from popcorn.impls._layout import Needs, Tensors
from popcorn.impls.triton.norms.backward import backward, empty_stats
from popcorn.impls.triton.norms.forward import Norm, forward
from popcorn.plugin import differentiable


def wanted(needs: Needs) -> tuple[bool, bool, bool]:
    return needs[0], needs[1], needs[2] or needs[3]


def _fwd(
    needs: Needs, x: Tensor, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None, *fields: Any
) -> tuple[Tensor, Tensors]:
    norm = Norm(*fields)
    stats = empty_stats(norm, x, wanted(needs))
    return forward(norm, x, weight, bias, gate=gate, stats=stats)[0], (x, gate, weight, bias, stats)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    x, gate, weight, bias, stats = saved
    return backward(Norm(*constants[4:]), wanted(needs), x, weight, bias, stats, grads[0], gate=gate)


normalize = differentiable(_fwd, _bwd)
"""Takes x, the gate, the weight, the bias, and then the fields of a `Norm`."""


def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    return normalize(x, None, weight, bias, "rms", eps, offset)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    return normalize(x, None, weight, bias, "layer", eps, offset)


def l2_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    return normalize(x, None, None, None, "l2", eps, 1.0)


def group_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, num_groups: int = 1, eps: float = 1e-6, offset: float = 0.0
) -> Tensor:
    return normalize(x, None, weight, bias, "layer", eps, offset, "", num_groups)


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "swish",
    eps: float = 1e-6,
    offset: float = 0.0,
) -> Tensor:
    return normalize(x, g, weight, bias, "rms", eps, offset, activation)


def layer_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "swish",
    eps: float = 1e-6,
    offset: float = 0.0,
) -> Tensor:
    return normalize(x, g, weight, bias, "layer", eps, offset, activation)
