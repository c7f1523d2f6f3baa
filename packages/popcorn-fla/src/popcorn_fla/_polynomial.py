"""Attention whose weights are polynomials of the scores. FLA's kernels have heads first, and no state."""

import importlib
from typing import Any

from torch import Tensor

from popcorn_fla._backend import FLA, at_most, on_grid_axis
from popcorn_fla._borrowing import Context
from popcorn_fla._launch import Function, Needs, Tensors, launcher, scale_of

_BASED_EPS = 1e-6
_GRID = on_grid_axis("batch", "heads")


def _weighted_sums(module: str, name: str) -> Function:
    """Returns run(q, k, v, scale, eps), which divides by the sum of the weights unless eps is None."""

    def forward(needs: Needs, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Any:
        return getattr(importlib.import_module(module), name).forward(Context(), q, k, v, scale), (q, k, v)

    def backward(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
        context = Context(saved_tensors=saved, scale=constants[-1])
        return getattr(importlib.import_module(module), name).backward(context, *grads)[:3]

    launch = launcher(forward, backward)

    def run(q: Tensor, k: Tensor, v: Tensor, scale: float, eps: float | None) -> Tensor:
        sums, total = launch(*(x.transpose(1, 2) for x in (q, k, v)), scale)
        o = sums if eps is None else sums / (total[..., None] + eps)
        return o.to(v.dtype).transpose(1, 2).contiguous()

    return run


def _based(run: Function) -> Function:
    def based(q: Tensor, k: Tensor, v: Tensor, use_norm: bool, softmax_scale: float | None) -> Tensor:
        return run(q, k, v, scale_of(softmax_scale, q), _BASED_EPS if use_norm else None)

    return based


_parallel = _weighted_sums("fla.ops.based.parallel", "ParallelBasedFunction")
_fused_chunk = _weighted_sums("fla.ops.based.fused_chunk", "FusedChunkBasedFunction")
_squares = _weighted_sums("fla.ops.rebased.parallel", "ParallelBasedFunction")

FLA.add("based", _based(_parallel), at_most(128, "key_dim"), _GRID, form="parallel")
FLA.add("based", _based(_fused_chunk), at_most(16, "key_dim"), _GRID, form="fused_chunk")


@FLA.implements("rebased", at_most(128, "key_dim"), _GRID, form="parallel")
def rebased(q: Tensor, k: Tensor, v: Tensor, eps: float, use_scale: bool, use_normalize: bool) -> Tensor:
    return _squares(q, k, v, scale_of(None if use_scale else 1, q), eps if use_normalize else None)
