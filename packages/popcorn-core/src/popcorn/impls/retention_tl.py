"""`retention` in Triton."""

from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn.impls._recurrence_tl._passes import recur_with_fixed_gates


def retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return recur_with_fixed_gates(q, k, v, None, None, initial_state, cu_seqlens, softmax_scale, output_final_state)
