"""`causal_conv1d` in Triton."""

from torch import Tensor

from popcorn.impls._conv_tl import convolve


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
