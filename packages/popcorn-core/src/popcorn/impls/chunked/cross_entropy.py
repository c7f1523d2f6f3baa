"""The output projection and cross-entropy, a chunk of tokens at a time."""

import torch
from torch import Tensor

from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._projection import token_losses, total_loss


@CHUNKED.implements("linear_cross_entropy")
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    counted = labels != ignore_index
    classes = (labels * counted).long()[:, None]

    def objective(z: Tensor, rows: slice, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        if softcap is not None:
            z = z.div_(softcap).tanh_().mul_(softcap)
        # One fused softmax; its largest entry gives ln Σ e^z without another pass of exponentials.
        p, (peak, likeliest) = z.softmax(-1), z.max(-1, keepdim=True)
        excess = -p.gather(-1, likeliest).log()
        losses = peak - z.gather(-1, classes[rows]) + excess
        if label_smoothing:
            losses = (1 - label_smoothing) * losses + label_smoothing * (peak - z.mean(-1, keepdim=True) + excess)
        if z_loss:
            losses += z_loss * (peak + excess).square()
        losses = torch.where(counted[rows], losses[:, 0], 0)
        if not differentiate:
            return losses, None
        # The label's entry is formed apart: near p = 1, the small terms would be rounded away before 1 is taken off.
        chosen, spread = p.gather(-1, classes[rows]), label_smoothing / p.shape[-1]
        at_label = chosen - 1 + (label_smoothing - spread)
        if z_loss:
            growth = 2 * z_loss * (peak + excess)
            at_label.addcmul_(chosen, growth)
            p *= 1 + growth
        if label_smoothing:
            p -= spread
        p.scatter_(-1, classes[rows], at_label)
        if softcap is not None:
            p.addcmul_(p, z.square_(), value=-(softcap**-2))
        return losses, p

    if reduction == "none":
        return torch.where(counted, token_losses(objective, x, weight, bias), 0)
    total = total_loss(objective, x, weight, bias, counted)
    if reduction == "sum":
        return total
    count = counted.sum()
    return torch.where(count > 0, total / count.clamp_min(1), torch.nan)
