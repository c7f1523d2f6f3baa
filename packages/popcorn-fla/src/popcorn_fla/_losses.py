"""Cross-entropies."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from popcorn.plugin import Rule
from popcorn_fla._backend import FLA
from popcorn_fla._launch import Needs, Tensors, launcher, product_dtype

Options = dict[str, Any]

_GRID = Rule(
    "needs fewer than 2³¹ tokens and 2²⁴ classes",  # the classes span at most 4096 programs
    lambda tokens, vocab: tokens < 2**31 and vocab < 2**24,
)


def _options(ignore_index: int, label_smoothing: float, softcap: float | None) -> Options:
    cap = None if softcap is None else float(softcap)
    return {"ignore_index": ignore_index, "label_smoothing": float(label_smoothing), "logit_softcapping": cap}


def _loss_fwd(needs: Needs, logits: Tensor, labels: Tensor, options: Options) -> Any:
    from fla.modules.fused_cross_entropy.ops import cross_entropy_fwd

    losses, _, lse, *_ = cross_entropy_fwd(logits, labels, **options)
    return losses, (logits, labels, lse)


def _loss_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.modules.fused_cross_entropy.ops import cross_entropy_bwd

    return (cross_entropy_bwd(*saved, grads[0], **constants[-1]),)


_loss = launcher(_loss_fwd, _loss_bwd)


@FLA.implements("cross_entropy", _GRID)
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    softcap: float | None,
    z_loss: float,
) -> Tensor:
    options = _options(ignore_index, label_smoothing, softcap) | {"lse_square_scale": float(z_loss)}
    losses = _loss(logits, labels, options)
    if reduction == "none":
        return losses
    return losses.sum() / (labels != ignore_index).sum() if reduction == "mean" else losses.sum()


def _linear_fwd(needs: Needs, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, options: Options) -> Any:
    from fla.modules.fused_linear_cross_entropy.ops import fused_linear_cross_entropy_fwd

    # There are at most eight chunks to add up, and accumulating in float32 makes the product float32 too.
    loss, *gradients = fused_linear_cross_entropy_fwd(
        x, labels, weight, bias, **options, reduction="sum", accumulate_grad_in_fp32=False
    )
    return loss, gradients


def _linear_bwd(needs: Needs, grads: Tensors, gradients: Tensors, *_: Any) -> Any:
    from fla.modules.fused_linear_cross_entropy.ops import fused_linear_cross_entropy_bwd

    increment_version(gradients[0])  # they are scaled in place, so a second backward must raise
    return fused_linear_cross_entropy_bwd(grads[0], *gradients)


_linear = launcher(_linear_fwd, _linear_bwd)


@FLA.implements(
    "linear_cross_entropy", _GRID, Rule("has no loss for each token", lambda reduction: reduction != "none")
)
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    softcap: float | None,
) -> Tensor:
    dtype = product_dtype(x)
    operands = (t if t is None else t.to(dtype) for t in (x, weight, bias))
    total = _linear(*operands, labels, _options(ignore_index, label_smoothing, softcap))
    if reduction == "sum":
        return total
    # FLA's own mean is 0 where the op's is NaN, and its float16 gradient underflows before a loss scale applies.
    count = (labels != ignore_index).sum()
    return torch.where(count > 0, total / count.clamp(min=1), torch.nan)
