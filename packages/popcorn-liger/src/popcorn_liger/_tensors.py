"""What several adapters do to their arguments."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from popcorn._compat import assert_async
from popcorn.plugin import dense


class Context(SimpleNamespace):
    """Stands in for autograd's `ctx`, where Liger has its launches inside a Function and nowhere else."""

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        pass

    def set_materialize_grads(self, value: bool) -> None:
        pass


def dense_rows(x: Tensor) -> Tensor:
    """A dense matrix whose row stride is its width even if it has one row, which `contiguous` doesn't promise."""
    return dense(x).view(-1, x.shape[-1])


def scratch(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy, for a kernel that works in place."""
    return x.to(dtype or x.dtype, memory_format=torch.contiguous_format, copy=True)


def in_dtypes_of(inputs: Sequence[Any], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [grad if grad is None else grad.to(x.dtype) for x, grad in zip(inputs, grads, strict=True)]


def check_range(op: str, name: str, indices: Tensor, size: int, other: int | None = None) -> None:
    """Liger's kernels follow an index wherever it leads. This fails as PyTorch's do, without waiting for the device."""
    valid = indices.clamp(0, size - 1) == indices
    if other is not None:
        valid |= indices == other
    assert_async(valid.all(), f"{op}: {name} must lie in [0, {size}){'' if other is None else f' or be {other}'}")
