"""`log_sigmoid` in Triton."""

from torch import Tensor

from popcorn.impls._activation_tl import activate
from popcorn.impls._nonlinear_tl import log_logistic


def log_sigmoid(x: Tensor, temperature: float) -> Tensor:
    return activate(x, None, log_logistic, 1 / temperature)
