"""Gated products and row reductions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_fla._backend import FLA, PROGRAM_FOR_EACH_ROW


def _swiglu_fwd(needs: Sequence[bool], a: Tensor, b: Tensor) -> Any:
    from fla.modules.activations.ops import swiglu_fwd

    with device_of(a):
        return swiglu_fwd(a, b), (a, b)  # it takes any row stride, and copies other layouts


def _swiglu_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from fla.modules.activations.ops import swiglu_fwdbwd

    return swiglu_fwdbwd(*saved, grads[0])


_swiglu = differentiable(_swiglu_fwd, _swiglu_bwd)


@FLA.implements("swiglu")
def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return _swiglu(a, b)


def _softmax_fwd(needs: Sequence[bool], x: Tensor) -> Any:
    from fla.ops.utils.softmax import softmax_fwd

    y = softmax_fwd(dense(x), x.dtype)
    return y, (y,)


def _softmax_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from fla.ops.utils.softmax import softmax_bwd

    return (softmax_bwd(saved[0], dense(grads[0]), saved[0].dtype),)


_softmax = differentiable(_softmax_fwd, _softmax_bwd)


@FLA.implements(
    "softmax",
    Rule("tunes with a whole row in one warp, so needs hidden of at most 8192", lambda hidden: hidden <= 8192),
    PROGRAM_FOR_EACH_ROW,
)
def softmax(x: Tensor) -> Tensor:
    return _softmax(x)
