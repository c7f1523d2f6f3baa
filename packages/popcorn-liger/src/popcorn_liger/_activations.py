"""Gated products and row reductions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_liger._backend import LIGER, PROGRAM_FOR_EACH_ROW, ROW_IN_ONE_BLOCK


def _swiglu_fwd(needs: Sequence[bool], a: Tensor, b: Tensor) -> Any:
    from liger_kernel.ops.swiglu import swiglu_forward

    a, b, y = swiglu_forward(dense(a), dense(b))
    return y, (a, b)


def _swiglu_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.swiglu import swiglu_backward

    a, b = saved
    return swiglu_backward(a.clone(), b.clone(), dense(grads[0]))  # it writes the gradients over a and b


_swiglu = differentiable(_swiglu_fwd, _swiglu_bwd)


@LIGER.implements("swiglu", ROW_IN_ONE_BLOCK, PROGRAM_FOR_EACH_ROW)
def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return _swiglu(a, b)


def _geglu_fwd(needs: Sequence[bool], a: Tensor, b: Tensor) -> Any:
    from liger_kernel.ops.geglu import geglu_forward

    a, b, y = geglu_forward(dense(a), dense(b))
    return y, (a, b)


def _geglu_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.geglu import geglu_backward

    a, b = saved
    return geglu_backward(a.clone(), b.clone(), dense(grads[0]))  # it writes the gradients over a and b


_geglu = differentiable(_geglu_fwd, _geglu_bwd)


@LIGER.implements("geglu", ROW_IN_ONE_BLOCK, PROGRAM_FOR_EACH_ROW)
def geglu(a: Tensor, b: Tensor) -> Tensor:
    return _geglu(a, b)


def _sqrelu_fwd(needs: Sequence[bool], x: Tensor) -> Any:
    from liger_kernel.ops.relu_squared import relu_squared_forward

    x = dense(x)
    with device_of(x):
        return relu_squared_forward(x), (x,)


def _sqrelu_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.relu_squared import relu_squared_backward

    return (relu_squared_backward(saved[0], dense(grads[0])),)


_sqrelu = differentiable(_sqrelu_fwd, _sqrelu_bwd)


@LIGER.implements("sqrelu", ROW_IN_ONE_BLOCK, PROGRAM_FOR_EACH_ROW)
def sqrelu(x: Tensor) -> Tensor:
    return _sqrelu(x)


def _softmax_fwd(needs: Sequence[bool], x: Tensor) -> Any:
    from liger_kernel.ops.softmax import _softmax_forward

    with device_of(x):
        y = _softmax_forward(dense(x))[0]
    return y, (y,)


def _softmax_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.softmax import _softmax_backward
    from liger_kernel.ops.utils import calculate_settings

    (y,) = saved
    return (_softmax_backward(dense(grads[0]), y, *calculate_settings(y.shape[-1]), multi_block_launch=False),)


_softmax = differentiable(_softmax_fwd, _softmax_bwd)


# Liger's kernel for wider rows gives NaN when a row's first block is all −∞.
@LIGER.implements("softmax", ROW_IN_ONE_BLOCK, PROGRAM_FOR_EACH_ROW)
def softmax(x: Tensor) -> Tensor:
    return _softmax(x)


def _sparsemax_fwd(needs: Sequence[bool], x: Tensor) -> Any:
    from liger_kernel.ops.sparsemax import _sparsemax_forward

    with device_of(x):
        y, rows = _sparsemax_forward(x, -1)
    return y, (rows,)


def _sparsemax_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.sparsemax import _sparsemax_backward

    return (_sparsemax_backward(grads[0], saved[0], -1),)


_sparsemax = differentiable(_sparsemax_fwd, _sparsemax_bwd)


@LIGER.implements(
    "sparsemax",
    ROW_IN_ONE_BLOCK,
    PROGRAM_FOR_EACH_ROW,
    Rule(
        "needs at most 65536 rows and fewer than 2³¹ elements unless dim is -1",
        lambda dim, rows, hidden: dim == -1 or (rows <= 65536 and rows * hidden < 2**31),
    ),
)
def sparsemax(x: Tensor, dim: int) -> Tensor:
    # Given a dim below -x.ndim, Liger would wrap it around twice.
    return _sparsemax(x) if dim == -1 else _sparsemax(x.movedim(dim, -1)).movedim(-1, dim).contiguous()
