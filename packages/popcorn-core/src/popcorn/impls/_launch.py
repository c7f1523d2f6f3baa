"""Launching Triton kernels with little host time, and the layouts that they can read."""

import functools
import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import dense

Needs = tuple[bool, ...]
Tensors = tuple[Any, ...]  # each a tensor or None


class Launcher:
    """Calls the compiled kernel directly once Triton has built it: Triton's own path takes longer than a small kernel.

    The kernel's parameters come in the order tensors, integers, floats, constants. Every tensor must start on a
    16-byte boundary, because the compiled code assumes so and the key doesn't say.
    """

    def __init__(self, fn: Any) -> None:
        self.fn = fn
        self._compiled: dict[Hashable, Any] = {}

    def __call__(
        self,
        programs: int,
        warps: int,
        tensors: tuple[Any, ...],
        integers: tuple[int, ...],
        floats: tuple[float, ...],
        constants: tuple[Any, ...],
    ) -> None:
        if not programs:
            return
        device = tensors[0].get_device()
        if device >= 0 and device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                self(programs, warps, tensors, integers, floats, constants)
            return
        key = (
            device,
            warps,
            constants,
            *[t if t is None else t.dtype for t in tensors],
            *[n if n == 1 else 2 + (not n & 15) + 2 * (n >= 2**31) for n in integers],  # what Triton specialises on
        )
        compiled = self._compiled.get(key)
        if compiled is None:  # always so in the interpreter, which compiles nothing
            options = {"num_warps": warps, "enable_fp_fusion": True}  # Triton's default for fusion is changing
            self._compiled[key] = self.fn[(programs,)](*tensors, *integers, *floats, *constants, **options)
        else:
            stream = torch._C._cuda_getCurrentRawStream(device)
            compiled[(programs, 1, 1)](*tensors, *integers, *floats, *constants, stream=stream)


def as_rows(x: Tensor) -> tuple[Tensor, int]:
    """x, or a copy if kernels could not read it as evenly spaced rows, and the distance between the rows."""
    width = x.shape[-1]
    if x.is_contiguous():
        return (x if not x.data_ptr() & 15 else x.clone()), width
    if x.stride(-1) == 1 and not x.data_ptr() & 15:
        outer = [(size, stride) for size, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True) if size > 1]
        if all(a[1] == b[0] * b[1] for a, b in itertools.pairwise(outer)):
            return x, outer[-1][1]
    return dense(x), width


def empty_rows(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def count_rows(x: Tensor) -> int:
    return x.numel() // (x.shape[-1] or 1)


def block_for(width: int) -> int:
    """The next power of two."""
    return 1 << max(width - 1, 0).bit_length()


@functools.cache
def multiprocessors(device: int) -> int:
    return 2 if device < 0 else torch.cuda.get_device_properties(device).multi_processor_count
