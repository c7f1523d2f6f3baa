"""`swiglu` in CUDA C++. The halves of one packed projection are read in place."""

from typing import Any

from torch import Tensor

from popcorn._runtime.nvrtc_kernel import Kernel
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, as_rows, count_rows, empty_rows
from popcorn.impls.cuda.common.kernel import is_aligned, kernel, packs_in_row
from popcorn.plugin import differentiable

_forward_kernel = kernel("swiglu.cu", "swiglu_forward", "PPPqqqi")
_backward_kernel = kernel("swiglu.cu", "swiglu_backward", "PPPPPqqqqi")


@tunable
def _setting(itemsize: int, backward: bool) -> list[tuple[int, int]]:
    """Packs for each thread, and threads for each block."""
    return [(1, 128), (1, 256), (1, 512), (2, 128), (2, 256)]


def _launch(which: Kernel, inputs: Tensors, outputs: Tensors) -> None:
    a = inputs[0]
    width, rows, itemsize, device = a.shape[-1], count_rows(a), a.element_size(), a.get_device()
    if not rows:
        return
    inputs, strides = zip(*map(as_rows, inputs), strict=True)
    aligned = is_aligned(a, width, *strides)
    if all(stride == width for stride in strides):
        width, rows = width * rows, 1
    packs, threads = _setting(device, itemsize, which is _backward_kernel)
    pieces = -(-packs_in_row(width, itemsize) // (packs * threads))
    which(device, (a.dtype, aligned, packs), threads)(rows * pieces, (*inputs, *outputs), (width, *strides, pieces))


def _fwd(needs: Needs, a: Tensor, b: Tensor) -> tuple[Tensor, Tensors]:
    y = empty_rows(a)
    _launch(_forward_kernel, (a, b), (y,))
    return y, (a, b)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    found = tuple(empty_rows(x) if needed else None for x, needed in zip(saved, needs, strict=True))
    _launch(_backward_kernel, (*saved, grads[0]), found)
    return found


_apply = differentiable(_fwd, _bwd)


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    return _apply(a, b)
