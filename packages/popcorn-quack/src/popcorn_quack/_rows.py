"""Transforms of each row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_quack._backend import COUNTED_ROWS, QUACK
from popcorn_quack._library import quack
from popcorn_quack._two_pass import softmax_kernel


def matrix(x: Tensor) -> Tensor:
    return dense(x).view(-1, x.shape[-1])


def _softmax_fwd(needs: Sequence[bool], x: Tensor) -> Any:
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    with device_of(x):
        softmax_kernel(x.dtype, x.shape[-1])(matrix(x), matrix(y))
    return y, (y,)


def _softmax_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    return (quack("softmax").softmax_bwd(matrix(grads[0]), matrix(saved[0])).view_as(grads[0]),)


_softmax = differentiable(_softmax_fwd, _softmax_bwd)


@QUACK.implements(
    "softmax",
    COUNTED_ROWS,
    Rule("needs rows of a multiple of 16 bytes", lambda hidden, dtype: hidden * dtype.itemsize % 16 == 0),
    Rule("holds a row in shared memory, so needs hidden of at most 262144", lambda hidden: hidden <= 2**18),
)
def softmax(x: Tensor) -> Tensor:
    return _softmax(x)


def _hadamard_fwd(needs: Sequence[bool], x: Tensor, scale: float) -> Any:
    with device_of(x):
        return quack("transform.hadamard").hadamard_transform_fwd(matrix(x), scale).view_as(x), ()


def _hadamard_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    return (_hadamard_fwd(needs, grads[0], constants[-1])[0],)  # the matrix is symmetric


_hadamard = differentiable(_hadamard_fwd, _hadamard_bwd)


@QUACK.implements(
    "hadamard_transform", COUNTED_ROWS, Rule("needs hidden from 2 to 32768", lambda hidden: 2 <= hidden <= 32768)
)
def hadamard_transform(x: Tensor, scale: float) -> Tensor:
    return _hadamard(x, float(scale))
