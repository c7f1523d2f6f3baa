"""Norms, activations and cross-entropy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn.impls.aten._backend import ATEN, without_autocast
from popcorn.plugin import Rule

_SAME_WEIGHT = Rule("needs weight in the dtype of x", lambda dtype, weight: weight == dtype)
_SAME_BIAS = Rule("needs bias in the dtype of x", lambda dtype, bias: bias in (None, dtype))
_SHORT_SUMS = Rule(
    "sums the parameters' gradients in 16 bits on a CPU, so takes at most 64 rows there",
    lambda device, grad, dtype, rows: device != "cpu" or not grad or dtype.itemsize > 2 or rows <= 64,
)


@ATEN.implements("rms_norm", _SAME_WEIGHT)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    with without_autocast():
        return torch.rms_norm(x, weight.shape, weight, eps)


@ATEN.implements("add_rms_norm", _SAME_WEIGHT)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total


@ATEN.implements("layer_norm", _SAME_WEIGHT, _SAME_BIAS, _SHORT_SUMS)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    with without_autocast():
        return torch.layer_norm(x, weight.shape, weight, bias, eps)


@ATEN.implements("group_norm", _SAME_WEIGHT, _SAME_BIAS)
def group_norm(x: Tensor, weight: Tensor, bias: Tensor | None, num_groups: int, eps: float) -> Tensor:
    """`torch.group_norm` is written for images, and parallelizes over pixels, of which a token has one."""
    size = x.shape[1] // num_groups
    with without_autocast():
        normal = torch.layer_norm(x.unflatten(1, (num_groups, size)), (size,), eps=eps).flatten(1)
        return normal * weight if bias is None else torch.addcmul(bias, normal, weight)


@ATEN.implements("l2_norm")
def l2_norm(x: Tensor, eps: float) -> Tensor:
    size = x.shape[-1]
    with without_autocast():  # as a 16-bit weight, the factor would be rounded and bias every row
        return torch.rms_norm(x, (size,), None, eps / size) * size**-0.5


@ATEN.implements("bias_gelu", _SAME_BIAS)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias, approximate="tanh")


@ATEN.implements("log_sigmoid")
def log_sigmoid(x: Tensor, temperature: float) -> Tensor:
    y = F.logsigmoid(x)
    return y if temperature == 1 else y / temperature


@ATEN.implements("softmax")
def softmax(x: Tensor) -> Tensor:
    with without_autocast():
        return torch.softmax(x, -1)


@ATEN.implements("cross_entropy")
def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int, label_smoothing: float, reduction: str) -> Tensor:
    # On 16-bit logits PyTorch rounds the log-probabilities to 16 bits, which puts percents of error on the gradient.
    return F.cross_entropy(
        logits.float(), labels.long(), ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
