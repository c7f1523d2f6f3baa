"""The norms under autograd."""

from typing import Any

from torch import Tensor

from popcorn.impls._layout import Needs, Tensors
from popcorn.impls._norm_tl.backward import backward, empty_stats
from popcorn.impls._norm_tl.forward import Norm, forward
from popcorn.plugin import differentiable


def wanted(needs: Needs) -> tuple[bool, bool, bool]:
    return needs[0], needs[1], needs[2] or needs[3]


def _fwd(
    needs: Needs, x: Tensor, gate: Tensor | None, weight: Tensor | None, bias: Tensor | None, *fields: Any
) -> tuple[Tensor, Tensors]:
    norm = Norm(*fields)
    stats = empty_stats(norm, x, wanted(needs))
    return forward(norm, x, weight, bias, gate=gate, stats=stats)[0], (x, gate, weight, bias, stats)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    x, gate, weight, bias, stats = saved
    return backward(Norm(*constants[4:]), wanted(needs), x, weight, bias, stats, grads[0], gate=gate)


normalize = differentiable(_fwd, _bwd)
"""Takes x, the gate, the weight, the bias, and then the fields of a `Norm`."""
