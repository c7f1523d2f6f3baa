"""Normalizations."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import dense, differentiable
from popcorn_liger._backend import LIGER, PROGRAM_FOR_EACH_ROW, ROW_IN_ONE_BLOCK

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
