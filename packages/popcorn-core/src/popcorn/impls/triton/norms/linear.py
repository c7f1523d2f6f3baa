"""A norm and the linear layer after it. The normalized rows are not kept: the backward kernel writes them again."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn.impls._layout import Needs, Tensors, cast
from popcorn.impls.triton.norms.backward import backward, empty_stats
from popcorn.impls.triton.norms.forward import Norm, forward
from popcorn.impls.triton.norms.ops import wanted
from popcorn.plugin import differentiable, product_dtype


def _fwd(
    needs: Needs,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    *fields: Any,
) -> tuple[Tensor, Tensors]:
    norm, dtype = Norm(*fields), product_dtype(x)
    stats = empty_stats(norm, x, wanted(needs))
    h, _ = forward(norm, x, weight, bias, gate=gate, stats=stats, dtype=dtype)
    matrix = cast(linear_weight, dtype)
    y = F.linear(h, matrix, None if linear_bias is None else cast(linear_bias, dtype))
    return cast(y, x.dtype), (x, gate, weight, bias, stats, matrix, linear_weight, linear_bias)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    x, gate, weight, bias, stats, matrix, linear_weight, linear_bias = saved
    norm, rows = Norm(*constants[6:]), x.shape[:-1].numel()
    dy = cast(grads[0], matrix.dtype).reshape(rows, matrix.shape[0])
    h = x.new_empty((rows, x.shape[-1]), dtype=matrix.dtype) if needs[4] else None
    of_norm: Tensors = (None,) * 4
    if any(needs[:4]):
        of_norm = backward(norm, wanted(needs), x, weight, bias, stats, torch.mm(dy, matrix), gate=gate, y=h)
    elif h is not None:
        h = forward(norm, x, weight, bias, gate=gate, dtype=matrix.dtype)[0].view(h.shape)
    dlinear_weight = None if h is None else cast(torch.mm(dy.T, h), linear_weight.dtype)
    return *of_norm, dlinear_weight, cast(dy.sum(0), linear_bias.dtype) if needs[5] else None


normalize_and_project = differentiable(_fwd, _bwd)
"""Takes x, the gate, the norm's weight and bias, the layer's weight and bias, and then the fields of a `Norm`."""


def rms_norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    return normalize_and_project(x, None, norm_weight, norm_bias, linear_weight, linear_bias, "rms", eps)


def layer_norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    return normalize_and_project(x, None, norm_weight, norm_bias, linear_weight, linear_bias, "layer", eps)


def group_norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    num_groups: int = 1,
    eps: float = 1e-6,
) -> Tensor:
    return normalize_and_project(
        x, None, norm_weight, norm_bias, linear_weight, linear_bias, "layer", eps, 0.0, "", num_groups
    )


def rms_norm_swish_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    return normalize_and_project(x, g, norm_weight, norm_bias, linear_weight, linear_bias, "rms", eps, 0.0, "swish")


def layer_norm_swish_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    return normalize_and_project(x, g, norm_weight, norm_bias, linear_weight, linear_bias, "layer", eps, 0.0, "swish")
