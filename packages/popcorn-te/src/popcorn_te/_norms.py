"""Normalizations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import Rule, dense, differentiable
from popcorn_te._backend import COUNTED, TE
from popcorn_te._library import extension, matrix, te_dtype

_SPARE_SMS = 0  # multiprocessors to leave free for communication

_LIMITS = (
    COUNTED,
    Rule("needs a weight in the dtype of x", lambda dtype, weight: weight == dtype),
    Rule("takes an offset of 0 or 1", lambda offset: offset in (0, 1)),
    Rule("needs hidden of at most 65536", lambda hidden: hidden <= 65536),
)


def _rms_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, eps: float, plus_one: bool) -> Any:
    rows, weight = matrix(x), dense(weight)
    y, _, rstd = extension().rmsnorm_fwd(rows, weight, eps, None, None, te_dtype(x.dtype), _SPARE_SMS, plus_one)
    return y.view(x.shape), (rows, rstd, weight)


def _rms_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    dx, dweight = extension().rmsnorm_bwd(matrix(grads[0]), *saved, _SPARE_SMS, constants[-1])
    return dx.view(grads[0].shape), dweight


_rms = differentiable(_rms_fwd, _rms_bwd)


@TE.implements("rms_norm", *_LIMITS)
def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return _rms(x, weight, float(eps), bool(offset))


def _add_rms_fwd(needs: Sequence[bool], x: Tensor, residual: Tensor, weight: Tensor, eps: float, plus_one: bool) -> Any:
    """TE fuses the addition in the backward only."""
    total = x + residual
    y, (_, rstd, weight) = _rms_fwd(needs, total, weight, eps, plus_one)
    return (y, total), (total, rstd, weight)


def _add_rms_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    (dy, dtotal), (total, rstd, weight) = map(matrix, grads), saved
    dx, dweight = extension().rmsnorm_bwd_add(dy, matrix(total), dtotal, rstd, weight, _SPARE_SMS, constants[-1])
    dx = dx.view(total.shape)
    return dx, dx, dweight


_add_rms = differentiable(_add_rms_fwd, _add_rms_bwd)


@TE.implements("add_rms_norm", *_LIMITS)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    return _add_rms(x, residual, weight, float(eps), bool(offset))


def _layer_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, bias: Tensor, eps: float, plus_one: bool) -> Any:
    rows, weight = matrix(x), dense(weight)
    y, mean, rstd = extension().layernorm_fwd(
        rows, weight, dense(bias), eps, None, None, te_dtype(x.dtype), _SPARE_SMS, plus_one
    )
    return y.view(x.shape), (rows, mean, rstd, weight)


def _layer_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    dx, dweight, dbias = extension().layernorm_bwd(matrix(grads[0]), *saved, _SPARE_SMS, constants[-1])
    return dx.view(grads[0].shape), dweight, dbias


_layer = differentiable(_layer_fwd, _layer_bwd)


@TE.implements(
    "layer_norm", *_LIMITS, Rule("needs a bias in the dtype of x", lambda dtype, bias: bias in (None, dtype))
)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float) -> Tensor:
    return _layer(x, weight, torch.zeros_like(weight) if bias is None else bias, float(eps), bool(offset))
