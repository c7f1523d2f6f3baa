"""`causal_conv1d_step` in Triton."""

from torch import Tensor

from popcorn.impls._conv_tl import convolve


def causal_conv1d_step(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    return convolve(x, weight, bias, state, None, activation is not None, True)
