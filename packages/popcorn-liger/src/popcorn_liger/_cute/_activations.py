"""Gated products and softmax."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_liger._backend import LIGER, PROGRAM_FOR_EACH_ROW
from popcorn_liger._cute._dsl import CUTE, ROW_IN_SHARED_MEMORY, ROW_OF_VECTORS, import_dsl


def _swiglu_fwd(needs: Sequence[bool], a: Tensor, b: Tensor) -> Any:
    from liger_kernel.ops.backends._cutedsl.swiglu import _swiglu_cutedsl_forward

    with device_of(a):
        a, b, y = _swiglu_cutedsl_forward(dense(a), dense(b), 1.0, 1.0)
    return y, (a, b)


def _swiglu_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.backends._cutedsl.swiglu import _swiglu_cutedsl_backward

    return _swiglu_cutedsl_backward(dense(grads[0]), *saved, 1.0, 1.0)


_swiglu = differentiable(_swiglu_fwd, _swiglu_bwd)


@LIGER.implements("swiglu", *CUTE, ROW_OF_VECTORS, PROGRAM_FOR_EACH_ROW, form="cute")
def swiglu(a: Tensor, b: Tensor) -> Tensor:
    import_dsl()
    return _swiglu(a, b)


def _flat_fwd(needs: Sequence[bool], a: Tensor, b: Tensor) -> Any:
    from liger_kernel.ops.cutedsl.ops.swiglu import swiglu_forward

    with device_of(a):
        a, b, y = swiglu_forward(dense(a), dense(b))
    return y, (a, b)


def _flat_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.cutedsl.ops.swiglu import swiglu_backward

    a, b = saved
    return swiglu_backward(a.clone(), b.clone(), dense(grads[0]))  # it writes the gradients over a and b


_flat = differentiable(_flat_fwd, _flat_bwd)


@LIGER.implements(
    "swiglu",
    *CUTE,
    Rule("has 32-bit offsets, so needs fewer than 2³¹ elements", lambda rows, hidden: rows * hidden < 2**31),
    form="cute_flat",
)
def flat_swiglu(a: Tensor, b: Tensor) -> Tensor:
    """One kernel for every width, with an exponential where the other form has an approximate tanh."""
    import_dsl()
    return _flat(a, b)


def _geglu_fwd(needs: Sequence[bool], a: Tensor, b: Tensor) -> Any:
    from liger_kernel.ops.backends._cutedsl.geglu import _geglu_cutedsl_forward

    with device_of(a):
        a, b, y = _geglu_cutedsl_forward(dense(a), dense(b))
    return y, (a, b)


def _geglu_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.backends._cutedsl.geglu import _geglu_cutedsl_backward

    return _geglu_cutedsl_backward(dense(grads[0]), *saved)


_geglu = differentiable(_geglu_fwd, _geglu_bwd)


@LIGER.implements("geglu", *CUTE, ROW_OF_VECTORS, PROGRAM_FOR_EACH_ROW, form="cute")
def geglu(a: Tensor, b: Tensor) -> Tensor:
    import_dsl()
    return _geglu(a, b)


def _softmax_fwd(needs: Sequence[bool], x: Tensor) -> Any:
    from liger_kernel.ops.backends._cutedsl.softmax import _softmax_cutedsl_forward

    with device_of(x):
        y, rows = _softmax_cutedsl_forward(dense(x))
    return y, (rows,)


def _softmax_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.backends._cutedsl.softmax import _softmax_cutedsl_backward

    return (_softmax_cutedsl_backward(dense(grads[0]), saved[0]),)


_softmax = differentiable(_softmax_fwd, _softmax_bwd)


@LIGER.implements("softmax", *CUTE, ROW_OF_VECTORS, ROW_IN_SHARED_MEMORY, PROGRAM_FOR_EACH_ROW, form="cute")
def softmax(x: Tensor) -> Tensor:
    import_dsl()
    return _softmax(x)
