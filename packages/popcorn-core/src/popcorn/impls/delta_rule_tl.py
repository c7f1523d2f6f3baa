"""`delta_rule` in Triton."""

from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn.impls._recurrence_tl._passes import recur


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return recur(q, k, v, None, beta, initial_state, cu_seqlens, softmax_scale, output_final_state)
