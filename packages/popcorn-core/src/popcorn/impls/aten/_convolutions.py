"""Convolutions and pooling."""

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops.attention import distances
from popcorn.impls.aten._backend import ATEN, without_autocast
from popcorn.plugin import Rule

_SAME_FILTERS = Rule(
    "needs weight and bias in the dtype of the data",
    lambda dtype, weight, bias: weight == dtype and bias in (None, dtype),
)


@ATEN.implements("causal_conv1d", _SAME_FILTERS)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    initial_state: Tensor | None,
    output_final_state: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    seq, (hidden, size) = x.shape[1], weight.shape
    with without_autocast():
        joined = F.pad(x, (0, 0, size - 1, 0)) if initial_state is None else torch.cat([initial_state, x], 1)
        # As an image of height 1 the tokens are channels-last, so they need no transposing.
        y = F.conv2d(joined[:, None].permute(0, 3, 1, 2), weight[:, None, None], bias, groups=hidden)
    y = y.squeeze(2).mT.contiguous()
    y = F.silu(y) if activation else y
    return (y, joined[:, seq:].clone()) if output_final_state else y


@ATEN.implements("multi_token_attention", _SAME_FILTERS)
def multi_token_attention(scores: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    future = distances(scores.shape[2], scores.shape[3], scores.device) < 0
    with without_autocast():
        maps = scores.masked_fill(future, -torch.inf).softmax(-1)
        return F.conv2d(maps, weight, bias, padding=padding).tril().contiguous()


@ATEN.implements(
    "mean_pooling",
    Rule(
        "has 32-bit offsets, so needs fewer than 2³¹ elements",
        lambda batch, seq, heads, head_dim: batch * seq * heads * head_dim < 2**31,
    ),
)
def mean_pooling(x: Tensor, chunk_size: int) -> Tensor:
    means = F.avg_pool2d(x.flatten(2), (min(chunk_size, x.shape[1]), 1), ceil_mode=True)
    return means.unflatten(2, x.shape[2:]).contiguous()
