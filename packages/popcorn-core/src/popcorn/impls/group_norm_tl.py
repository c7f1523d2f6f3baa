"""`group_norm` in Triton."""

from torch import Tensor

from popcorn.impls._norm_tl.passes import normalize


def group_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, num_groups: int = 1, eps: float = 1e-6, offset: float = 0.0
) -> Tensor:
    return normalize(x, None, weight, bias, "layer", eps, offset, "", num_groups)
