"""`linear_attn` in Triton."""

from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn.impls._recurrence_tl._passes import recur


def linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    normalize: bool = True,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    if normalize:
        raise NotImplementedError("linear_attn: this kernel needs normalize=False; omit backend= to let Popcorn choose")
    return recur(q, k, v, None, None, initial_state, cu_seqlens, softmax_scale, output_final_state)
