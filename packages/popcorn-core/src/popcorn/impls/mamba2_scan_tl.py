"""`mamba2_scan` as gated linear attention in Triton, with C for queries, B for keys and Δ · x for values."""

import torch
from torch import Tensor

from popcorn._ops._sequences import Result, finish
from popcorn._ops.state_space import step_sizes
from popcorn.impls._recurrence_tl._passes import recur


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    steps = step_sizes(dt, dt_bias, dt_softplus, torch.float32)
    v, first = (steps[..., None] * x).to(x.dtype), None if initial_state is None else initial_state.mT
    result = recur(C, B, v, steps * A, None, first, cu_seqlens, 1.0, output_final_state)
    y, last = (result[0], result[1].mT) if output_final_state else (result, None)
    return finish(y if D is None else torch.addcmul(y, D[:, None], x), x, last, output_final_state)
