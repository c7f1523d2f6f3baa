"""The ops that are a short causal filter."""

from torch import Tensor

from popcorn.impls.triton.convolutions.backward import backward
from popcorn.impls.triton.convolutions.forward import forward
from popcorn.plugin import differentiable

convolve = differentiable(forward, backward)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    return convolve(x, weight, bias, initial_state, cu_seqlens, activation is not None, output_final_state)


def causal_conv1d_step(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    return convolve(x, weight, bias, state, None, activation is not None, True)


def token_shift(
    x: Tensor, initial_state: Tensor | None, output_final_state: bool, cu_seqlens: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    """A convolution with the fixed taps (1, −1)."""
    return convolve(x, None, None, initial_state, cu_seqlens, False, output_final_state)
