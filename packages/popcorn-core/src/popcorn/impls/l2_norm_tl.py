"""`l2_norm` in Triton."""

from torch import Tensor

from popcorn.impls._norm_tl.passes import normalize


def l2_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    return normalize(x, None, None, None, "l2", eps, 1.0)
