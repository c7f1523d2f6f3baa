"""`group_norm_linear` in Triton."""

from torch import Tensor

from popcorn.impls._norm_tl.linear import normalize_and_project


def group_norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    num_groups: int = 1,
    eps: float = 1e-6,
) -> Tensor:
    return normalize_and_project(
        x, None, norm_weight, norm_bias, linear_weight, linear_bias, "layer", eps, 0.0, "", num_groups
    )
