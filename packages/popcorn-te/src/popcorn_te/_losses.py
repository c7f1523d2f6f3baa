"""Cross-entropy. TE finds the gradient in the forward pass, writes it over the logits and later scales it in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_te._backend import TE
from popcorn_te._library import engine


def _start_finite(logits: Tensor, labels: Tensor) -> None:
    """A row whose first block is all −∞ would give NaN.

    Of two leading −∞, one that isn't the label becomes the lowest finite number. Its probability is still 0,
    and the other keeps a smoothed loss infinite.
    """
    first = logits[:, :2]
    spare = torch.stack([labels != 0, labels == 0], 1)
    first.masked_fill_(spare & first.isneginf().all(1, keepdim=True), torch.finfo(logits.dtype).min)


def _forward(needs: Sequence[bool], logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float) -> Any:
    kernels = engine("triton.cross_entropy")
    grad = logits.clone(memory_format=torch.contiguous_format)
    if logits.shape[1] > kernels.MAX_FUSED_SIZE:
        _start_finite(grad, labels)
    with device_of(logits):
        # TE's own mean counts the ignored tokens too.
        losses, _ = kernels.cross_entropy_forward(grad[None], dense(labels), smoothing, False, None, ignore_index)
    return losses[0], (grad,)


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    (grad,) = saved
    increment_version(grad)  # so that a second backward raises
    engine("triton.cross_entropy").cross_entropy_backward(grad[None], grads[0], is_cg_capturable=True)
    return (grad,)


_losses = differentiable(_forward, _backward)


@TE.implements("cross_entropy", Rule("needs fewer than 2³¹ tokens", lambda tokens: tokens < 2**31))
def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int, label_smoothing: float, reduction: str) -> Tensor:
    losses = _losses(logits, labels, ignore_index, float(label_smoothing))
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    count = (labels != ignore_index).sum()
    return (losses.sum() / count.clamp(min=1)).where(count > 0, torch.nan)  # with no token, the gradient is still 0
