"""Oja's rule through the kernels of KDA, whose state is its transpose, with v for keys and k for values.

⟨dO, o⟩ equals ⟨q, the output of KDA with dO for queries⟩. So o is the gradient of KDA's queries when q is that of its
output, dq is KDA's output, and the other gradients are KDA's own.
"""

from typing import Any

from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn._ops._sequences import Result
from popcorn.impls._layout import Needs, Tensors
from popcorn.impls.triton.memories.gsa import repeated
from popcorn.impls.triton.recurrences.passes import recurrence
from popcorn.plugin import differentiable

_kda_fwd, _kda_bwd = vars(recurrence)["passes"]
_ALL = (True,) * 9


def _fwd(needs: Needs, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Result, Tensors]:
    *tensors, scale, output_final_state = others
    result, saved = _kda_fwd(_ALL, v, v, k, *others)
    out = _kda_bwd(_ALL, (q,), saved, *[None] * 7, scale, False)[0]
    return (out, result[1]) if output_final_state else out, (q, k, v, *tensors)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (q, k, v, *tensors), scale = saved, constants[-2]
    dq, saved = _kda_fwd(_ALL, grads[0], v, k, *tensors, scale, False)
    _, dv, dk, *others = _kda_bwd(_ALL, (q, *grads[1:]), saved, *constants)
    return dq, dk, dv, *others


_apply = differentiable(_fwd, _bwd)


def gated_oja_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gv: Tensor,
    beta: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    scale, first = float(default_scale(softmax_scale, q)), None if initial_state is None else initial_state.mT
    if q.shape[2] != v.shape[2]:
        q, k = (repeated(x, 2, v.shape[2] // q.shape[2]) for x in (q, k))
    result = _apply(q, k, v, gv, beta, first, cu_seqlens, scale, output_final_state)
    return (result[0], result[1].mT.contiguous()) if output_final_state else result
