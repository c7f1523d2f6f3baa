"""Norms, softmax and cross-entropy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn.impls._aten._backend import ATEN, without_autocast
from popcorn.plugin import Rule

_SAME_WEIGHT = Rule("needs weight in the dtype of x", lambda dtype, weight: weight == dtype)
_SAME_BIAS = Rule("needs bias in the dtype of x", lambda dtype, bias: bias in (None, dtype))


@ATEN.implements("rms_norm", _SAME_WEIGHT)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    with without_autocast():
        return torch.rms_norm(x, weight.shape, weight, eps)


@ATEN.implements("add_rms_norm", _SAME_WEIGHT)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total


@ATEN.implements("layer_norm", _SAME_WEIGHT, _SAME_BIAS)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    with without_autocast():
        return torch.layer_norm(x, weight.shape, weight, bias, eps)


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
