"""`gelu` in Triton."""

from torch import Tensor

from popcorn.impls._activation_tl import activate
from popcorn.impls._nonlinear_tl import gelu_erf, gelu_tanh


def gelu(x: Tensor, approximate: str) -> Tensor:
    return activate(x, None, gelu_tanh if approximate == "tanh" else gelu_erf, 1.0)
