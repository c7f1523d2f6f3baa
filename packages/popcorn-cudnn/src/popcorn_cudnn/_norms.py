"""Normalizations. The frontend builds a graph for each number of rows, and keeps the last 128."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import Rule, dense, differentiable
from popcorn_cudnn._backend import CUDNN
from popcorn_cudnn._library import operator

_LIMITS = (
    Rule("needs fewer than 2³¹ elements", lambda rows, hidden: rows * hidden < 2**31),
    Rule("finds the normalized axis by its size, so needs hidden above 1", lambda hidden: hidden > 1),
)


def _nchw(x: Tensor) -> Tensor:
    return dense(x).view(-1, x.shape[-1], 1, 1)


def _rms_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    rows, weight = _nchw(x), _nchw(weight)
    y, rstd = operator("ops.norm.rmsnorm", "rmsnorm")(rows, weight, eps, bias if bias is None else _nchw(bias))
    return y.view(x.shape), (rows, weight, rstd)


def _rms_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    dx, dweight, dbias = operator("ops.norm.rmsnorm", "rmsnorm_bwd")(_nchw(grads[0]), *saved, needs[2])
    return dx.view(grads[0].shape), dweight.flatten(), dbias.flatten() if needs[2] else None


_rms = differentiable(_rms_fwd, _rms_bwd)


@CUDNN.implements(
    "rms_norm",
    *_LIMITS,
    Rule("needs parameters in the dtype of x", lambda dtype, weight, bias: weight == dtype and bias in (None, dtype)),
)
def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return _rms(x, weight, bias, float(eps))


def _layer_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
    rows, weight = _nchw(x), _nchw(weight)
    y, mean, rstd = operator("ops.norm.layernorm", "layernorm")(rows, weight, _nchw(bias), eps)
    return y.view(x.shape), (rows, weight, mean, rstd)


def _layer_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    dx, dweight, dbias = operator("ops.norm.layernorm", "layernorm_bwd")(_nchw(grads[0]), *saved)
    return dx.view(grads[0].shape), dweight.flatten(), dbias.flatten()


_layer = differentiable(_layer_fwd, _layer_bwd)


@CUDNN.implements("layer_norm", *_LIMITS)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float) -> Tensor:
    gain = weight.float() + offset if offset else weight.float()  # the operator takes float32 parameters only
    return _layer(x, gain, torch.zeros_like(gain) if bias is None else bias.float(), float(eps))
