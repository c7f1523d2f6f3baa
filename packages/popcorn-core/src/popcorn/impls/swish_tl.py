"""`swish` in Triton."""

from torch import Tensor

from popcorn.impls._activation_tl import activate
from popcorn.impls._nonlinear_tl import silu


def swish(x: Tensor) -> Tensor:
    return activate(x, None, silu, 1.0)
