"""`linear_kl_div` in cuBLAS and Triton."""

from torch import Tensor

from popcorn.impls.linear_jsd_tl import linear_jsd


def linear_kl_div(
    x: Tensor, target_x: Tensor, weight: Tensor, target_weight: Tensor, reduction: str = "batchmean"
) -> Tensor:
    return linear_jsd(x, target_x, weight, target_weight, beta=0.0)
