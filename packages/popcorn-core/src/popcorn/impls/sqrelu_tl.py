"""`sqrelu` in Triton."""

from torch import Tensor

from popcorn.impls._activation_tl import activate
from popcorn.impls._nonlinear_tl import squared_relu


def sqrelu(x: Tensor) -> Tensor:
    return activate(x, None, squared_relu, 1.0)
