"""`softmax` in CUDA C++. A wide row is held in the shared memory of a cluster of blocks, so it is read once."""

from typing import Any

from torch import Tensor

from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, as_rows, block_for, count_rows, empty_rows
from popcorn.impls.cuda.common.kernel import is_aligned, kernel, packs_in_row
from popcorn.impls.cuda.common.teams import hold_rows
from popcorn.plugin import differentiable

_forward_kernel = kernel("softmax.cu", "softmax_forward", "PPqqiii")
_backward_kernel = kernel("softmax.cu", "softmax_backward", "PPPqqqiii")


@tunable
def _setting(block: int, itemsize: int, inputs: int) -> list[tuple[int, int, int]]:
    """Packs of each input for each thread, threads for each block, and the most slots for each thread."""
    return [(8 // inputs, 256, 16), (4 // inputs, 256, 16), (16 // inputs, 256, 16), (8 // inputs, 512, 8)]


def _launch(*inputs: Tensor) -> Tensor:
    x, count = inputs[0], len(inputs)
    width, rows, itemsize, device = x.shape[-1], count_rows(x), x.element_size(), x.get_device()
    out = empty_rows(x)
    if not rows:
        return out
    inputs, strides = zip(*map(as_rows, inputs), strict=True)
    setting = _setting(device, block_for(width), itemsize, count)
    teams, held = hold_rows(device, rows, packs_in_row(width, itemsize), count, *setting)
    which, variant = _forward_kernel if count == 1 else _backward_kernel, (x.dtype, is_aligned(x, width, *strides))
    launch = which(device, variant, teams.threads, teams.shared(held * count), teams.cluster)
    launch(-(-rows // teams.per_block) * teams.cluster, (*inputs, out), (rows, *strides, width, teams.lanes, held))
    return out


def _fwd(needs: Needs, x: Tensor) -> tuple[Tensor, Tensors]:
    y = _launch(x)
    return y, (y,)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    return (_launch(saved[0], grads[0]),)


_apply = differentiable(_fwd, _bwd)


def softmax(x: Tensor) -> Tensor:
    return _apply(x)
