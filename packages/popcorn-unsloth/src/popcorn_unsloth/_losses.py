"""Cross-entropy."""

from torch import Tensor

from popcorn.plugin import Rule
from popcorn_unsloth._backend import UNSLOTH
from popcorn_unsloth._functions import apply
from popcorn_unsloth._library import unsloth

_IGNORED = -100  # the one label that the kernels skip


@UNSLOTH.implements("cross_entropy", Rule("needs fewer than 2³¹ tokens", lambda tokens: tokens < 2**31))
def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int, reduction: str, softcap: float | None) -> Tensor:
    if ignore_index != _IGNORED:
        labels = labels.masked_fill(labels == ignore_index, _IGNORED)
    losses = apply(unsloth("cross_entropy_loss", "Fast_CrossEntropyLoss"), logits, labels, float(softcap or 0), 0)
    if reduction == "none":
        return losses
    # The backward kernel never reads an ignored token's upstream gradient, so it may be infinite.
    return losses.sum() / (labels != _IGNORED).sum() if reduction == "mean" else losses.sum()
