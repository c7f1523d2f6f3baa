"""Builds of QuACK's softmax and cross-entropy that find a row's maximum before they exponentiate.

In its default builds each warp uses its own maximum. One that holds nothing but −∞ then turns the row into NaN,
which a causal mask brings about in any row wider than 3072.
"""

import functools
import math
from typing import Any

import torch

from popcorn_quack._library import cute_dtype, quack


def _tensor(dtype: torch.dtype, *shape: Any) -> Any:
    vector = math.gcd(16 // dtype.itemsize, shape[1]) if len(shape) == 2 else 1
    return quack("compile_utils").make_fake_tensor(cute_dtype(dtype), shape, vector)


def _compile(kernel: Any, *arguments: Any) -> Any:
    from cutlass import cute

    return cute.compile(kernel, *arguments, quack("compile_utils").make_fake_stream(), options="--enable-tvm-ffi")


@functools.cache
def softmax_kernel(dtype: torch.dtype, width: int) -> Any:
    """kernel(x, y)"""
    kernel = quack("softmax").Softmax(cute_dtype(dtype), width, online_softmax=False)
    from cutlass import cute

    rows = cute.sym_int()
    return _compile(kernel, _tensor(dtype, rows, width), _tensor(dtype, rows, width))


@functools.cache
def cross_entropy_kernel(dtype: torch.dtype, label_dtype: torch.dtype, width: int) -> Any:
    """kernel(logits, labels, None, losses, logsumexp, None, None, ignore_index)"""
    kernel = quack("cross_entropy").CrossEntropy(cute_dtype(dtype), width, online_softmax=False)
    from cutlass import Int32, cute

    rows = cute.sym_int()
    labels, losses, lse = (_tensor(kind, rows) for kind in (label_dtype, torch.float32, torch.float32))
    return _compile(kernel, _tensor(dtype, rows, width), labels, None, losses, lse, None, None, Int32(0))
