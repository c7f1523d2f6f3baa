"""`forgetting_attn` in Triton: `wall_attn` with its scalar gates alone."""

from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn.impls._attention_tl._gated import gated_attention


def forgetting_attn(q: Tensor, k: Tensor, v: Tensor, g: Tensor, softmax_scale: float | None = None) -> Tensor:
    return gated_attention(q, k, v, None, g, None, None, float(default_scale(softmax_scale, q)))
