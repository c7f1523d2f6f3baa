# mypy: allow-untyped-defs, allow-incomplete-defs
"""Gates that follow from the index of the head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher

_BLOCK = 1024


@Launcher
@triton.jit(do_not_specialize=["count", "heads"])
def _fixed_gates_kernel(G, count, heads, slope, RETENTION: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    head = (index % heads).to(tl.float32)
    if RETENTION:
        x = tl.exp2(-5 - head)
        g = -x * (1 + x * (1 / 2 + x * (1 / 3 + x * (1 / 4 + x / 5))))  # 1 − x would round, and these terms suffice
    else:
        g = slope * head / heads
    tl.store(G + index, g, index < count)


def fixed_gates(q: Tensor, slope: float | None) -> Tensor:
    """slope · h / heads for each token and head h, or without a slope log(1 − 2^(−5−h))."""
    g = q.new_empty(q.shape[:3], dtype=torch.float32)
    _fixed_gates_kernel(
        -(-g.numel() // _BLOCK), 4, (g,), (g.numel(), q.shape[2]), (slope or 0.0,), (slope is None, _BLOCK)
    )
    return g
