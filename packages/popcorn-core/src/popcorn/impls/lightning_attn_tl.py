"""`lightning_attn` in Triton."""

from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn.impls._recurrence_tl._passes import recur_with_fixed_gates


def lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    slope = -8 * (1 - layer_idx / num_layers)
    return recur_with_fixed_gates(q, k, v, slope, None, initial_state, cu_seqlens, softmax_scale, output_final_state)
