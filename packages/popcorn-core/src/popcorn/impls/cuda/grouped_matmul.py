"""`grouped_matmul` for Hopper, in CUDA C++."""

from typing import Any

import torch
from torch import Tensor

from popcorn.impls._layout import Needs, Tensors, cast, empty_rows
from popcorn.impls.cuda.common.kernel import hopper_kernel
from popcorn.impls.cuda.grouped import PLAIN, Groups, Operands, Weight, multiply, weight_gradient
from popcorn.plugin import dense, differentiable

_offsets_kernel = hopper_kernel("routing.cu", "copy_offsets", "PPii")
_THREADS = 256


def _is_transposed(weight: Tensor) -> bool:
    """Matrices that are stored as those of linear layers are read in place, and get their gradient in that layout."""
    _, inner, cols = weight.shape
    return weight.stride() == (inner * cols, 1, inner)


def _weight(weight: Tensor, dtype: torch.dtype) -> Weight:
    return Weight.of(weight.mT, dtype, False) if _is_transposed(weight) else Weight.of(weight, dtype, True)


def _fwd(needs: Needs, x: Tensor, weight: Tensor, offsets: Tensor) -> tuple[Tensor, Tensors]:
    count, _, cols = weight.shape
    bounds, y = x.new_empty(count + 2, dtype=torch.int32), x.new_empty((len(x), cols))
    copy = _offsets_kernel(x.get_device(), (offsets.dtype,), _THREADS)
    copy(count // _THREADS + 1, (bounds, dense(offsets)), (count, len(x)))
    multiply(PLAIN, dense(x).unsqueeze(1), _weight(weight, x.dtype), Groups(bounds), Operands(out=y))
    return y, (x, weight, bounds)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    x, weight, bounds = saved
    dy, groups, dx = dense(grads[0]).unsqueeze(1), Groups(dense(bounds)), empty_rows(x) if needs[0] else None
    if needs[0]:
        multiply(PLAIN, dy, _weight(weight, x.dtype).transposed(), groups, Operands(out=dx))
    if not needs[1]:
        return (dx,)
    transposed = _is_transposed(weight)
    dweight = x.new_empty((weight.mT if transposed else weight).shape)
    dweight = cast(weight_gradient(dweight, dense(x).unsqueeze(1), dy, groups, not transposed), weight.dtype)
    return dx, dweight.mT if transposed else dweight


_apply = differentiable(_fwd, _bwd)


def grouped_matmul(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return _apply(x, weight, offsets)
