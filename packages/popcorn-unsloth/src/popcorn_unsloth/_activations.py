"""Gated products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import dense, differentiable
from popcorn_unsloth._backend import UNSLOTH
from popcorn_unsloth._library import unsloth


def _forward(needs: Sequence[bool], a: Tensor, b: Tensor, file: str, forward: str, backward: str) -> Any:
    a, b = dense(a), dense(b)
    return unsloth(file, forward)(a.view(1, 1, -1), b.view(1, 1, -1)).view_as(a), (a, b)


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    """The kernel writes over all three of its inputs, and leaves each gradient in the other factor's place."""
    file, _, backward = constants[-3:]
    dy, db, da = (x.clone(memory_format=torch.contiguous_format) for x in (grads[0], *saved))
    unsloth(file, backward)(dy.view(1, -1), db.view(1, -1), da.view(1, -1))
    return da, db


_gated = differentiable(_forward, _backward)


@UNSLOTH.implements("swiglu")
def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return _gated(a, b, "swiglu", "swiglu_fg_kernel", "swiglu_DWf_DW_dfg_kernel")


@UNSLOTH.implements("geglu")
def geglu(a: Tensor, b: Tensor) -> Tensor:
    return _gated(a, b, "geglu", "geglu_approx_forward_kernel", "geglu_approx_backward_kernel")
