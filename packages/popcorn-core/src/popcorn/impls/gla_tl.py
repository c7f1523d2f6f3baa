"""`gla` in Triton."""

from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn.impls._recurrence_tl._passes import recur


def gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return recur(q, k, v, g, None, initial_state, cu_seqlens, softmax_scale, output_final_state)
