"""Matrix products."""

from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import Rule
from popcorn_fla._backend import FLA, GRID_AXIS, NO_BACKWARD
from popcorn_fla._launch import Needs, launcher

_LEAST_TILE = 32
_LIMITS = (
    NO_BACKWARD,
    Rule(
        f"needs rows and cols of at most {_LEAST_TILE * GRID_AXIS}, as their tiles lie along grid axes",
        lambda rows, cols: max(rows, cols) <= _LEAST_TILE * GRID_AXIS,
    ),
)


def _matmul_fwd(needs: Needs, a: Tensor, b: Tensor, activation: str) -> Any:
    from fla.ops.utils.matmul import matmul

    return matmul(a, b, activation), ()


def _addmm_fwd(needs: Needs, x: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> Any:
    from fla.ops.utils.matmul import addmm

    # The kernel reads its factors from the device, and reads x even when beta is 0.
    factors = [None if c == 1 else torch.full((), c, dtype=torch.float32, device=x.device) for c in (alpha, beta)]
    return addmm(x if beta else x.new_zeros(x.shape[1]), a, b, *factors), ()


_matmul, _addmm = launcher(_matmul_fwd), launcher(_addmm_fwd)


@FLA.implements("matmul", *_LIMITS)
def matmul(a: Tensor, b: Tensor, activation: str) -> Tensor:
    return _matmul(a, b, activation)


@FLA.implements("addmm", *_LIMITS)
def addmm(x: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
    return _addmm(x, a, b, alpha, beta)
