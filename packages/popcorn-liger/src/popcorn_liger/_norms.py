"""Normalizations."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_liger._backend import ATOMIC_GRADIENT, LIGER, PROGRAM_FOR_EACH_ROW, ROW_IN_ONE_BLOCK
from popcorn_liger._tensors import in_dtypes_of

_LLAMA = 0  # the casting mode that rounds the normalized row before the weight, as the reference does


def _rms_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, eps: float, offset: float) -> Any:
    from liger_kernel.ops.rms_norm import rms_norm_forward

    weight = dense(weight)
    y, rows, rstd, *_ = rms_norm_forward(dense(x), weight, eps, offset, _LLAMA, None)
    return y, (rows, weight, rstd)


def _rms_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    from liger_kernel.ops.rms_norm import rms_norm_backward
    from liger_kernel.ops.utils import calculate_settings

    rows, weight, rstd = saved
    offset, launch = constants[-1], calculate_settings(len(weight))
    return rms_norm_backward(
        dense(grads[0]), rows, weight, rstd, offset, _LLAMA, *launch, in_place=False, row_mode=None, needs_dw=needs[1]
    )


_rms = differentiable(_rms_fwd, _rms_bwd)


@LIGER.implements("rms_norm", ROW_IN_ONE_BLOCK, PROGRAM_FOR_EACH_ROW)
def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return _rms(x, weight, float(eps), float(offset))


def _add_rms_fwd(needs: Sequence[bool], x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> Any:
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward

    weight = dense(weight)
    with device_of(x):
        y, total, rstd, *_ = fused_add_rms_norm_forward(dense(x), dense(residual), weight, eps, offset, _LLAMA)
    return (y, total), (total, weight, rstd)


def _add_rms_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_backward
    from liger_kernel.ops.utils import calculate_settings

    total, weight, rstd = saved
    offset, launch = constants[-1], calculate_settings(len(weight))
    return fused_add_rms_norm_backward(
        *map(dense, grads),
        total,
        weight,
        rstd,
        offset,
        _LLAMA,
        *launch,
        num_stages=2,
        in_place=False,
        needs_dw=needs[2],
    )


_add_rms = differentiable(_add_rms_fwd, _add_rms_bwd)


@LIGER.implements("add_rms_norm", ROW_IN_ONE_BLOCK, PROGRAM_FOR_EACH_ROW)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    return _add_rms(x, residual, weight, float(eps), float(offset))


def _layer_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
    from liger_kernel.ops.layer_norm import layer_norm_forward

    weight, bias = dense(weight), dense(bias)
    with device_of(x):
        y, rows, mean, rstd, *_ = layer_norm_forward(dense(x), weight, bias, eps)
    return y, (rows, weight, bias, mean, rstd)


def _layer_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.layer_norm import layer_norm_backward

    return layer_norm_backward(dense(grads[0]), *saved, needs_dw=needs[1], needs_db=needs[2])


_layer = differentiable(_layer_fwd, _layer_bwd)


@LIGER.implements("layer_norm", ROW_IN_ONE_BLOCK, PROGRAM_FOR_EACH_ROW)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float) -> Tensor:
    if bias is None:
        bias = weight.new_zeros(weight.shape)
    return _layer(x, weight.float() + offset if offset else weight, bias, float(eps))


def _group_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Any:
    from liger_kernel.ops.group_norm import group_norm_forward

    weight, bias = dense(weight), dense(bias)
    with device_of(x):
        y, x, mean, rstd, _ = group_norm_forward(dense(x), len(weight), groups, weight, bias, eps)
    return y, (x, weight, bias, mean, rstd)


def _group_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    from liger_kernel.ops.group_norm import group_norm_backward

    return group_norm_backward(dense(grads[0]), *saved, num_channels=len(saved[1]), num_groups=constants[-2])


_group = differentiable(_group_fwd, _group_bwd)


@LIGER.implements(
    "group_norm",
    ATOMIC_GRADIENT,
    Rule("has 32-bit offsets, so needs fewer than 2³¹ elements", lambda tokens, hidden: tokens * hidden < 2**31),
    Rule("needs at most 65535 groups", lambda num_groups: num_groups <= 65535),
)
def group_norm(x: Tensor, weight: Tensor, bias: Tensor | None, num_groups: int, eps: float, offset: float) -> Tensor:
    if bias is None:
        bias = weight.new_zeros(weight.shape)
    return _group(x, weight.float() + offset if offset else weight, bias, num_groups, float(eps))


def _dyt_fwd(needs: Sequence[bool], *tensors: Any) -> Any:
    from liger_kernel.ops.dyt import liger_dyt_fwd

    inputs = [x if x is None else dense(x) for x in tensors]
    with device_of(inputs[0]):
        return liger_dyt_fwd(*inputs), inputs


def _dyt_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.dyt import liger_dyt_bwd

    return in_dtypes_of(saved, liger_dyt_bwd(dense(grads[0]), *saved))


_dyt = differentiable(_dyt_fwd, _dyt_bwd)


@LIGER.implements("dyt", PROGRAM_FOR_EACH_ROW, Rule("needs hidden below 2²⁵", lambda hidden: hidden < 2**25))
def dyt(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
    return _dyt(x, alpha, gamma, beta)


def _poly_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
    from liger_kernel.ops.poly_norm import poly_norm_forward

    weight = dense(weight)
    with device_of(x):
        y, rows, rstd, *_ = poly_norm_forward(dense(x), weight, bias, eps)
    return y, (rows, weight, bias, rstd)


def _poly_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.poly_norm import poly_norm_backward
    from liger_kernel.ops.utils import calculate_settings

    rows, weight, bias, rstd = saved
    found = poly_norm_backward(dense(grads[0]), rows, weight, rstd, *calculate_settings(rows.shape[1]), in_place=False)
    return in_dtypes_of((rows, weight, bias), found)


_poly = differentiable(_poly_fwd, _poly_bwd)


@LIGER.implements("poly_norm", ROW_IN_ONE_BLOCK, PROGRAM_FOR_EACH_ROW)
def poly_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _poly(x, weight, bias, float(eps))
