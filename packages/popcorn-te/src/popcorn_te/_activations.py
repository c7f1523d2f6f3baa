"""Pointwise activations, gated products and softmax."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, differentiable
from popcorn_te._backend import COUNTED, HALF, TE
from popcorn_te._library import extension, matrix


def _activation_fwd(needs: Sequence[bool], x: Tensor, name: str) -> Any:
    rows = matrix(x)
    with device_of(x):
        return getattr(extension(), name)(rows, None).view(*x.shape[:-1], -1), (rows,)


def _activation_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    dx = getattr(extension(), f"d{constants[-1]}")(matrix(grads[0]), saved[0], None)
    return (dx.view(*grads[0].shape[:-1], -1),)


_activation = differentiable(_activation_fwd, _activation_bwd)


@TE.implements("gelu", Rule('has only approximate="tanh"', lambda approximate: approximate == "tanh"))
def gelu(x: Tensor, approximate: str) -> Tensor:
    return _activation(x, "gelu")


@TE.implements("swish")
def swish(x: Tensor) -> Tensor:
    return _activation(x, "silu")


@TE.implements("sqrelu")
def sqrelu(x: Tensor) -> Tensor:
    return _activation(x, "srelu")


@TE.implements("swiglu")
def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return _activation(torch.cat([a, b], -1), "swiglu")  # the gated kernels read one tensor of both halves


@TE.implements("geglu")
def geglu(a: Tensor, b: Tensor) -> Tensor:
    return _activation(torch.cat([a, b], -1), "geglu")


def _softmax_fwd(needs: Sequence[bool], x: Tensor) -> Any:
    with device_of(x):
        y = extension().scaled_softmax_forward(matrix(x)[None, None], 1.0).view(x.shape).detach()
    return y, (y,)


def _softmax_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    (y,), dx = saved, grads[0].clone(memory_format=torch.contiguous_format)  # it writes over the upstream gradient
    extension().scaled_softmax_backward(matrix(dx)[None, None], matrix(y)[None, None], 1.0)
    return (dx,)


_softmax = differentiable(_softmax_fwd, _softmax_bwd)


@TE.implements(
    "softmax",
    HALF,
    COUNTED,
    Rule("needs hidden divisible by 8, from 24 to 16384", lambda hidden: hidden % 8 == 0 and 16 < hidden <= 16384),
    Rule(
        "takes whole blocks of 4 rows, or of 8 if hidden is at most 128",
        lambda rows, hidden: rows % (8 if hidden <= 128 else 4) == 0,
    ),
)
def softmax(x: Tensor) -> Tensor:
    return _softmax(x)
