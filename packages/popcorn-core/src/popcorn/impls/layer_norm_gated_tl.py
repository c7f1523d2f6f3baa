"""`layer_norm_gated` in Triton."""

from torch import Tensor

from popcorn.impls._norm_tl.passes import normalize


def layer_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "swish",
    eps: float = 1e-6,
    offset: float = 0.0,
) -> Tensor:
    return normalize(x, g, weight, bias, "layer", eps, offset, activation)
