"""Two ways to multiply a [rows, 64] matrix by four, in two launches."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from popcorn._runtime.launch import Launcher


@Launcher
@triton.jit
def _by_descriptor(X, Y, factor):
    Y.store([tl.program_id(0) * 16, 0], X.load([tl.program_id(0) * 16, 0]) * factor)


@triton.jit
def _by_pointer(X, Y, factor):
    gdc_launch_dependents()
    gdc_wait()
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + at, tl.load(X + at) * factor)


_early = Launcher(_by_pointer, early=True)


def descriptor(x):
    for _ in range(2):
        pair = x, (x := torch.empty_like(x))
        _by_descriptor(len(x) // 16, 4, tuple(TensorDescriptor.from_tensor(t, [16, 64]) for t in pair), (), (2.0,), ())
    return x


def early(x):
    for _ in range(2):
        _early(len(x), 1, (x, x := torch.empty_like(x)), (), (2.0,), ())
    return x
