"""`kl_div` in Triton. The backward pass reads the target alone."""

import torch
from torch import Tensor

from popcorn.impls._divergence_tl import FORWARD_KL, KL_OF_PROBABILITIES, divergence

_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny  # the fast logarithm takes anything less for zero


def kl_div(x: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False, eps: float = 1e-10) -> Tensor:
    kind = FORWARD_KL if log_target else KL_OF_PROBABILITIES
    return divergence(x, target, kind.value, max(float(eps), _SMALLEST_NORMAL), reduction)
