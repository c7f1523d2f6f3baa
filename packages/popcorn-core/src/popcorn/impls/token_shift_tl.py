"""`token_shift` in Triton. It is a convolution with the fixed taps (1, −1)."""

from torch import Tensor

from popcorn.impls._conv_tl import convolve


def token_shift(
    x: Tensor, initial_state: Tensor | None, output_final_state: bool, cu_seqlens: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    return convolve(x, None, None, initial_state, cu_seqlens, False, output_final_state)
