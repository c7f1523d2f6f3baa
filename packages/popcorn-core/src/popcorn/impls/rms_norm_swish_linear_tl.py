"""`rms_norm_swish_linear` in Triton."""

from torch import Tensor

from popcorn.impls._norm_tl.linear import normalize_and_project


def rms_norm_swish_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    return normalize_and_project(x, g, norm_weight, norm_bias, linear_weight, linear_bias, "rms", eps, 0.0, "swish")
