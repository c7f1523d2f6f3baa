"""Normalizations. One pair of kernels serves all three."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_fla._backend import FLA, PROGRAM_FOR_EACH_ROW

_LIMITS = (
    Rule("needs rows of at most 64 KiB", lambda hidden, dtype: hidden * dtype.itemsize <= 65536),
    PROGRAM_FOR_EACH_ROW,
)


def _rows(x: Tensor) -> Tensor:
    return dense(x).view(-1, x.shape[-1])


def _norm_fwd(
    needs: Sequence[bool],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    rms: bool,
) -> Any:
    from fla.modules.norm.layernorm import layer_norm_fwd

    weight, bias = dense(weight), bias if bias is None else dense(bias)
    added = residual if residual is None else _rows(residual)
    with device_of(x):
        y, mean, rstd, total = layer_norm_fwd(_rows(x), weight, bias, eps, added, is_rms_norm=rms)
    y = y.view(x.shape)
    return y if residual is None else (y, total.view(x.shape)), (total, weight, bias, mean, rstd)


def _norm_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    from fla.modules.norm.layernorm import layer_norm_bwd

    dtotal = _rows(grads[1]) if len(grads) > 1 else None
    dx, dweight, dbias, _ = layer_norm_bwd(_rows(grads[0]), *saved, dres=dtotal, is_rms_norm=constants[-1])
    dx = dx.view(grads[0].shape)
    return dx, dweight, dbias, dx if needs[3] else None


_norm = differentiable(_norm_fwd, _norm_bwd)


def _gain(weight: Tensor, offset: float) -> Tensor:
    return weight.float() + offset if offset else weight


@FLA.implements("rms_norm", *_LIMITS)
def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float) -> Tensor:
    return _norm(x, _gain(weight, offset), bias, None, float(eps), True)


@FLA.implements("add_rms_norm", *_LIMITS)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    return _norm(x, _gain(weight, offset), None, residual, float(eps), True)


@FLA.implements("layer_norm", *_LIMITS)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float) -> Tensor:
    return _norm(x, _gain(weight, offset), bias, None, float(eps), False)
