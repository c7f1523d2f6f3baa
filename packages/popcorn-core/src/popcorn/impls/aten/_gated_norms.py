"""A fused norm, then a gate, a linear layer or both, all in the dtype of x."""

import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._projection import project
from popcorn.impls.aten._backend import ATEN
from popcorn.impls.aten._rows import _SAME_BIAS, _SAME_WEIGHT, _SHORT_SUMS, group_norm, layer_norm, rms_norm
from popcorn.plugin import Rule

_SAME_NORM = Rule(
    "needs the norm's parameters in the dtype of x",
    lambda dtype, norm_weight, norm_bias: norm_weight == dtype and norm_bias in (None, dtype),
)


def _biased_rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    y = rms_norm(x, weight, eps)
    return y if bias is None else y + bias


def _gate(g: Tensor, activation: str) -> Tensor:
    return F.silu(g) if activation == "swish" else g.sigmoid()


@ATEN.implements("rms_norm_gated", _SAME_WEIGHT, _SAME_BIAS)
def rms_norm_gated(x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, activation: str, eps: float) -> Tensor:
    return _biased_rms_norm(x, weight, bias, eps) * _gate(g, activation)


@ATEN.implements("layer_norm_gated", _SAME_WEIGHT, _SAME_BIAS, _SHORT_SUMS)
def layer_norm_gated(x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, activation: str, eps: float) -> Tensor:
    return layer_norm(x, weight, bias, eps) * _gate(g, activation)


@ATEN.implements("rms_norm_linear", _SAME_NORM)
def rms_norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    eps: float,
) -> Tensor:
    return project(_biased_rms_norm(x, norm_weight, norm_bias, eps), linear_weight, linear_bias)


@ATEN.implements("layer_norm_linear", _SAME_NORM, _SHORT_SUMS)
def layer_norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    eps: float,
) -> Tensor:
    return project(layer_norm(x, norm_weight, norm_bias, eps), linear_weight, linear_bias)


@ATEN.implements("group_norm_linear", _SAME_NORM)
def group_norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    num_groups: int,
    eps: float,
) -> Tensor:
    return project(group_norm(x, norm_weight, norm_bias, num_groups, eps), linear_weight, linear_bias)


@ATEN.implements("rms_norm_swish_linear", _SAME_NORM)
def rms_norm_swish_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    eps: float,
) -> Tensor:
    return project(rms_norm_gated(x, g, norm_weight, norm_bias, "swish", eps), linear_weight, linear_bias)


@ATEN.implements("layer_norm_swish_linear", _SAME_NORM, _SHORT_SUMS)
def layer_norm_swish_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    eps: float,
) -> Tensor:
    return project(layer_norm_gated(x, g, norm_weight, norm_bias, "swish", eps), linear_weight, linear_bias)
