"""`swiglu` in Triton. The halves of one packed projection are read in place."""

from torch import Tensor

from popcorn.impls._activation_tl import activate
from popcorn.impls._nonlinear_tl import silu


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return activate(a, b, silu, 1.0)
