"""Gated products and row reductions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import dense, differentiable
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
