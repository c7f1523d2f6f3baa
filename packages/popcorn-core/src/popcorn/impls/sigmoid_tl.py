"""`sigmoid` in Triton."""

from torch import Tensor

from popcorn.impls._activation_tl import activate
from popcorn.impls._nonlinear_tl import logistic


def sigmoid(x: Tensor) -> Tensor:
    return activate(x, None, logistic, 1.0)
