# mypy: allow-untyped-defs, allow-incomplete-defs
"""SwiGLU as a pass between products. Its gradient turns dh into h in place, so that h need not be kept.

The gradient was slower as the epilogue of dh's product, where nothing hides its loads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import as_rows, count_rows, empty_rows
from popcorn.impls.triton.common.activation_functions import silu

_WARPS, _BLOCK = 2, 512  # 3.0 TB/s on an H100


@triton.jit
def _activate(A, B, H, DA, DB, at, inside, share):
    """A and B are addresses, and `at` indexes the others. Returns dh · h, whose sum is the share's gradient."""
    a, b = tl.load(A, inside, 0.0).to(tl.float32), tl.load(B, inside, 0.0).to(tl.float32)
    gated, slope = silu(a)
    h, dh = gated * b, 0.0
    if DA is not None:
        dh = tl.load(H + at, inside, 0.0).to(tl.float32)
        tl.store(DA + at, dh * share * b * slope, inside)
        tl.store(DB + at, dh * share * gated, inside)
    tl.store(H + at, h * share, inside)
    return dh * h


@Launcher
@triton.jit
def _rows_kernel(A, B, H, DA, DB, width, a_stride, b_stride, BLOCK: tl.constexpr):
    blocks = tl.cdiv(width, BLOCK)
    row, col = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    _activate(A + row * a_stride + col, B + row * b_stride + col, H, DA, DB, row * width + col, col < width, 1.0)


@Launcher
@triton.jit
def _slots_kernel(A, B, H, DA, DB, Places, Shares, DShares, width, BLOCK: tl.constexpr):
    place, share = tl.load(Places + tl.program_id(0)).to(tl.int64), tl.load(Shares + tl.program_id(0)).to(tl.float32)
    dshare = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        col = first + tl.arange(0, BLOCK)
        at = place * width + col
        dshare += _activate(A + at, B + at, H, DA, DB, at, (col < width) & (place >= 0), share)
    tl.store(DShares + tl.program_id(0), tl.sum(dshare))


def activate(h: Tensor, a: Tensor, b: Tensor, da: Tensor | None = None, db: Tensor | None = None) -> Tensor:
    """Fills h with silu(a) · b. With da and db, h starts as its own gradient, and they are filled too."""
    width, (a, a_stride), (b, b_stride) = a.shape[-1], as_rows(a), as_rows(b)
    programs = count_rows(a) * -(-width // _BLOCK)
    _rows_kernel(programs, _WARPS, (a, b, h, da, db), (width, a_stride, b_stride), (), (_BLOCK,))
    return h


def shared_gradients(h: Tensor, a: Tensor, b: Tensor, places: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of a, b and the shares for share · silu(a) · b, which replaces its own gradient in h."""
    da, db, dshares = torch.empty_like(a), torch.empty_like(b), empty_rows(shares)
    _slots_kernel(places.numel(), _WARPS, (a, b, h, da, db, places, shares, dshares), (a.shape[1],), (), (_BLOCK,))
    return da, db, dshares
