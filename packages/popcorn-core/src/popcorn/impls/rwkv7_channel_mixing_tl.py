"""`rwkv7_channel_mixing` as the Triton kernels of its shift and its activation, around cuBLAS's two products."""

import torch
from torch import Tensor

from popcorn.impls.sqrelu_tl import sqrelu
from popcorn.impls.token_shift_tl import token_shift


def rwkv7_channel_mixing(
    x: Tensor, x_prev: Tensor, x_k: Tensor, key_weight: Tensor, value_weight: Tensor, cu_seqlens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    change, last = token_shift(x, x_prev, True, cu_seqlens)
    return sqrelu(torch.addcmul(x, change, x_k) @ key_weight) @ value_weight, last.to(x.dtype)
