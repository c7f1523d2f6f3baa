"""`wall_attn` in Triton. No decay is ever inverted, so the gates may be as strong as they like."""

from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn.impls._attention_tl._gated import gated_attention


def wall_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    g_scalar: Tensor | None = None,
    sink_bias: Tensor | None = None,
    softmax_scale: float | None = None,
    window_size: int | None = None,
) -> Tensor:
    return gated_attention(q, k, v, g, g_scalar, sink_bias, window_size, float(default_scale(softmax_scale, q)))
