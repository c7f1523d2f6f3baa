"""Cross-entropies over a vocabulary axis. Unless an op says otherwise, 16-bit inputs give a float32 result."""

from dataclasses import replace
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import LOGITS, MODERATE, NORMAL, WEIGHT, Softcap, positive, wide
from popcorn._ops._needed import each, tokens_kept
from popcorn._ops._shapes import VOCABULARIES, rows_by
from popcorn.spec import Float, Int, MixedFloat, Rule, Tries, indices_into
from popcorn.spec._contract import declare

LABELS = replace(
    indices_into("vocab", ignoring="ignore_index"),
    about="holds classes below vocab, or ignore_index",
    hazards={
        "masked": lambda z, vocab: torch.full_like(z, vocab - 1),
        "all ignored": lambda z, ignore_index: torch.full_like(z, ignore_index),
    },
)
Labels = Int[Tensor, "tokens", LABELS]
IgnoreIndex = Annotated[int, Tries(0, -1)]
Smoothing = Annotated[float, Tries(0.1, 0.6, apart=(0.0,))]
ZLoss = Annotated[float, Tries(1e-4, 0.1, apart=(0.0,))]
Reduction = Literal["mean", "sum", "none"]

CROSS_ENTROPY_RULES = [
    Rule("label_smoothing must lie in [0, 1]", lambda label_smoothing: 0 <= label_smoothing <= 1),
    positive("vocab"),
    positive("softcap"),
]


@declare(
    requires=CROSS_ENTROPY_RULES,
    shapes=rows_by("vocab", VOCABULARIES, rows="tokens", most=2**29),
    needed={"logits": tokens_kept},
)
def cross_entropy(
    logits: Float[Tensor, "tokens vocab", LOGITS],
    labels: Labels,
    ignore_index: IgnoreIndex = -100,
    label_smoothing: Smoothing = 0.0,
    reduction: Reduction = "mean",
    softcap: Softcap = None,
    z_loss: ZLoss = 0.0,
) -> Tensor:
    """Cross-entropy of each token's logits against its label.

        z = softcap · tanh(logits / softcap)        Z = ln Σ_v e^(z_v)        ε = label_smoothing
        L = Z − (1 − ε) · z_label − ε · mean(z) + z_loss · Z²

    A token whose entry of `labels` is `ignore_index` has zero loss and gradient. A `reduction` of "none" returns
    [tokens], and "sum" adds those up; "mean" divides the sum by the number of tokens that are not ignored, and is
    NaN with zero gradient if there are none. The result is float32 for 16-bit inputs.

    Source: PaLM, https://arxiv.org/abs/2204.02311, for the z-loss
    """
    z = wide(logits)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    counted = labels != ignore_index
    log_p = z.log_softmax(-1)
    losses = -log_p.gather(-1, (labels * counted).long()[:, None])[:, 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * log_p.mean(-1)
    if z_loss:
        losses = losses + z_loss * z.logsumexp(-1).square()
    return reduce_tokens(losses, counted, reduction)


def reduce_tokens(losses: Tensor, counted: Tensor, reduction: str) -> Tensor:
    losses = torch.where(counted, losses, 0)
    if reduction == "none":
        return losses
    return losses.sum() / counted.sum() if reduction == "mean" else losses.sum()


@declare(
    requires=CROSS_ENTROPY_RULES,
    shapes=[
        {"hidden": 576, "vocab": 49152, "tokens": (1, 256, 2048, 16384)},
        {"hidden": 768, "vocab": 50257, "tokens": (1, 256, 2048, 8192)},
        {"hidden": 2048, "vocab": 128256, "tokens": (1, 256, 2048, 8192)},
        {"hidden": 4096, "vocab": 32000, "tokens": (1, 256, 2048, 16384)},
        {"hidden": 2304, "vocab": 256000, "tokens": (256, 2048)},
    ],
    flops=lambda tokens, vocab, hidden: 2 * tokens * vocab * hidden,
    needed=each(tokens_kept, "x", "flops"),
)
def linear_cross_entropy(
    x: Float[Tensor, "tokens hidden", MODERATE],
    weight: MixedFloat[Tensor, "vocab hidden", WEIGHT],
    labels: Labels,
    bias: MixedFloat[Tensor, "vocab", NORMAL] | None = None,
    ignore_index: IgnoreIndex = -100,
    label_smoothing: Smoothing = 0.0,
    reduction: Reduction = "mean",
    softcap: Softcap = None,
    z_loss: ZLoss = 0.0,
) -> Tensor:
    """The output projection and `cross_entropy` as one op, so that kernels need not hold all the logits.

        L = cross_entropy(x · weightᵀ + bias, labels, ...)

    The projection is evaluated in float32. The other arguments and the result are those of `cross_entropy`.

    Source: Cut Your Losses in Large-Vocabulary Language Models, https://arxiv.org/abs/2411.09009
    """
    h = wide(x)
    logits = F.linear(h, weight.to(h.dtype), None if bias is None else bias.to(h.dtype))
    return cross_entropy(logits, labels, ignore_index, label_smoothing, reduction, softcap, z_loss)
