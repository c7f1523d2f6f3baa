"""The layouts and dtypes that first-party kernels can read, and the sizes that they are launched with."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import dense

Needs = tuple[bool, ...]
Tensors = tuple[Any, ...]  # each a tensor or None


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


def dense_if_given(x: Tensor | None) -> Tensor | None:
    return None if x is None else dense(x)


def empty_rows(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # `to` takes a microsecond even to do nothing


def count_rows(x: Tensor) -> int:
    return x.numel() // (x.shape[-1] or 1)


def count_slots(x: Tensor, offsets: Tensor | None, chunk: int) -> tuple[int, int]:
    """The sequences in x [batch, seq, ...], and the slots that their chunks take.

    Packed sequence n takes the slots from ⌊start / chunk⌋ + n on, so the count needs no offset's value.
    """
    shape = x.shape
    if offsets is None:
        return shape[0], shape[0] * -(-shape[1] // chunk)
    sequences = offsets.shape[0] - 1
    return sequences, shape[1] // chunk + sequences


def block_for(width: int) -> int:
    """The next power of two."""
    return 1 << max(width - 1, 0).bit_length()


@functools.cache
def multiprocessors(device: int) -> int:
    return 2 if device < 0 else torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def shared_bytes(device: int) -> int:
    """The most shared memory that a program may have."""
    return 227 * 1024 if device < 0 else torch.cuda.get_device_properties(device).shared_memory_per_block_optin
