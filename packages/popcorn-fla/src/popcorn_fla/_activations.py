"""Gated products and row reductions."""

from typing import Any

from torch import Tensor

from popcorn.plugin import Rule
from popcorn_fla._backend import FLA, NO_BACKWARD, PROGRAM_FOR_EACH_ROW
from popcorn_fla._launch import Needs, Tensors, launcher


def _swiglu_fwd(needs: Needs, a: Tensor, b: Tensor) -> Any:
    from fla.modules.activations.ops import swiglu_fwd

    return swiglu_fwd(a, b), (a, b)  # it takes any row stride, and copies other layouts


def _swiglu_bwd(needs: Needs, grads: Tensors, saved: Tensors, *_: Any) -> Any:
    from fla.modules.activations.ops import swiglu_fwdbwd

    return swiglu_fwdbwd(*saved, grads[0])


_swiglu = launcher(_swiglu_fwd, _swiglu_bwd, strided=True)


@FLA.implements("swiglu")
def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return _swiglu(a, b)


def _softmax_fwd(needs: Needs, x: Tensor) -> Any:
    from fla.ops.utils.softmax import softmax_fwd

    y = softmax_fwd(x, x.dtype)
    return y, (y,)


def _softmax_bwd(needs: Needs, grads: Tensors, saved: Tensors, *_: Any) -> Any:
    from fla.ops.utils.softmax import softmax_bwd

    return (softmax_bwd(saved[0], grads[0], saved[0].dtype),)


_softmax = launcher(_softmax_fwd, _softmax_bwd)


@FLA.implements(
    "softmax",
    Rule("tunes with a whole row in one warp, so needs hidden of at most 8192", lambda hidden: hidden <= 8192),
    PROGRAM_FOR_EACH_ROW,
)
def softmax(x: Tensor) -> Tensor:
    return _softmax(x)


def _logsumexp_fwd(needs: Needs, x: Tensor, scale: float | None) -> Any:
    from fla.ops.utils.logsumexp import logsumexp_fwd

    return logsumexp_fwd(x, scale, x.dtype), ()


_logsumexp = launcher(_logsumexp_fwd)


@FLA.implements("logsumexp", NO_BACKWARD, Rule("needs fewer than 2³¹ rows", lambda batch, seq: batch * seq < 2**31))
def logsumexp(x: Tensor, scale: float | None) -> Tensor:
    return _logsumexp(x, scale if scale is None else float(scale))
