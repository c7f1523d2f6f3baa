"""A step's linear layers, with the norm before them or the residual add after them fused in where nothing can tell."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn._models.generation.prefetching import prefetched
from popcorn._models.linear import is_bare_linear, product_dtype
from popcorn._models.mlps import GatedMLP, is_unchanged
from popcorn._models.norms import absorbs_add
from popcorn._models.projections import project
from popcorn._models.swap import swap_of
from popcorn.kernels import linear_add, rms_norm_glu, rms_norm_projections

_MOST_ROWS = 64


def _fuses(x: Tensor, linears: Sequence[Any], norm: Any = None) -> bool:
    if len(x) > _MOST_ROWS or product_dtype(x) != x.dtype or not all(map(is_bare_linear, linears)):
        return False
    if norm is not None and not (absorbs_add(norm) and norm.weight.dtype == x.dtype):
        return False
    return all(linear.weight.dtype == x.dtype for linear in linears)


def norm_settings(norm: Any, x: Tensor) -> tuple[float, float]:
    """Its eps and offset."""
    return swap_of(norm).eps(norm, x), swap_of(norm).offset


def norm_and_project(x: Tensor, norm: Any, linears: Sequence[Any]) -> Sequence[Tensor]:
    """Each layer's result for `norm(x)`."""
    if not _fuses(x, linears, norm):
        return project(norm(x), linears)
    results: list[Any] = []
    size = 2 if len(linears) == 4 else 3
    for group in (linears[start : start + size] for start in range(0, len(linears), size)):
        absent = [None] * (3 - len(group))
        weights, biases = [linear.weight for linear in group] + absent, [linear.bias for linear in group] + absent
        arguments: list[Any] = [*weights, *biases, *norm_settings(norm, x)]
        results += prefetched(rms_norm_projections, x, norm.weight, *arguments)[: len(group)]
    return results


def add_projected(residual: Tensor, x: Tensor, linear: Any, after: Any) -> Tensor:
    """`residual + after(linear(x))`. Either module may be None."""
    after = None if type(after) is torch.nn.Dropout else after  # a model that drops anything is not covered
    if linear is not None and after is None and x.dtype == residual.dtype and _fuses(x, [linear]):
        return prefetched(linear_add, x, linear.weight, residual, linear.bias)
    x = x if linear is None else project(x, [linear])[0]
    return residual + (x if after is None else after(x))


def norm_and_mlp(x: Tensor, norm: Any, mlp: Any) -> tuple[Tensor, Any]:
    """`mlp(norm(x))` and None, or else what goes into the MLP's last linear layer and that layer."""
    swap = swap_of(mlp)
    if type(swap) is GatedMLP and is_unchanged(mlp, swap.activation):
        *inward, down = [getattr(mlp, name) for name in swap.projections]
        if _fuses(x, inward, norm) and all(linear.bias is None for linear in inward):
            gate, up = inward[0].weight.chunk(2) if len(inward) == 1 else (linear.weight for linear in inward)
            return prefetched(rms_norm_glu, x, norm.weight, gate, up, swap.op, *norm_settings(norm, x)), down
    y = mlp(norm(x))
    return (y[0].view(x.shape) if isinstance(y, tuple) else y), None  # with the router's scores
