"""`tvd` in Triton."""

from torch import Tensor

from popcorn.impls._divergence_tl import VARIATION, divergence


def tvd(p: Tensor, q: Tensor, reduction: str = "mean") -> Tensor:
    return divergence(p, q, VARIATION.value, 0.0, reduction)
