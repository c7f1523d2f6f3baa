# mypy: allow-untyped-defs, allow-incomplete-defs
"""`softmax` of rows that are too wide for one program, with one read of each.

Each program keeps a piece of a row in registers, publishes its statistics, and waits for those of the other pieces.
Nothing promises that their programs are running. So one that has waited too long reads the whole row, and finds the
same numbers itself.

The kernel writes softmax(X); or with DY, where X holds the probabilities, the gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, as_rows, count_rows, empty_rows
from popcorn.impls.triton.common.softmax_statistics import LOWEST, power
from popcorn.plugin import dense, differentiable

_POLLS = tl.constexpr(64)  # each takes about a microsecond
_TILINGS = (4, 4096), (4, 8192)  # warps and block, forward and backward


@triton.jit
def _read(X, DY, piece, width, BLOCK: tl.constexpr):
    """A piece's two factors, and its statistics in one word: the peak and the sum of powers, or 0 and a dot product."""
    col = piece * BLOCK + tl.arange(0, BLOCK)
    if DY is None:
        x = tl.load(X + col, col < width, float("-inf")).to(tl.float32)
        peak = tl.maximum(tl.max(x), LOWEST)
        x = power(x - peak, 1.0)
        dy, total = peak, tl.sum(x)
    else:
        x, dy = tl.load(X + col, col < width, 0.0), tl.load(DY + col, col < width, 0.0)
        peak, total = tl.full((), 1.0, tl.float32), tl.sum(x.to(tl.float32) * dy.to(tl.float32))
    word = peak.to(tl.int32, bitcast=True).to(tl.int64) << 32 | total.to(tl.uint32, bitcast=True).to(tl.int64)
    return x, dy, word


@Launcher
@triton.jit(do_not_specialize=["packs", "x_packs", "dy_packs"])
def _split_kernel(X, DY, Words, Out, packs, x_packs, dy_packs, BLOCK: tl.constexpr, THREADS: tl.constexpr):
    """The width and the strides are in units of 8. A word is 0 until it is published, and never after.

    Each thread polls at most one word, so that all of them leave the loop together.
    """
    width = packs * 8
    pieces, slot = tl.cdiv(width, BLOCK), tl.arange(0, THREADS)
    row, piece = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces
    X += row * x_packs * 8
    if DY is not None:
        DY += row * dy_packs * 8
    x, other, word = _read(X, DY, piece, width, BLOCK)
    tl.atomic_xchg(Words + tl.program_id(0), word, sem="relaxed")

    words, missing, polls = tl.zeros((THREADS,), tl.int64), pieces, 0
    while (missing > 0) & (polls < _POLLS):
        words = tl.load(Words + row * pieces + slot, slot < pieces, 1, volatile=True)
        missing, polls = tl.sum((words == 0).to(tl.int32)), polls + 1
    if missing > 0:
        for i in range(pieces):
            words = tl.where(slot == i, _read(X, DY, i, width, BLOCK)[2], words)
        x, other, word = _read(X, DY, piece, width, BLOCK)

    totals = tl.where(slot < pieces, words.to(tl.int32).to(tl.float32, bitcast=True), 0.0)
    if DY is None:
        peaks = tl.where(slot < pieces, (words >> 32).to(tl.int32).to(tl.float32, bitcast=True), LOWEST)
        peak = tl.max(peaks)
        out = x * (power(other - peak, 1.0) / tl.sum(totals * power(peaks - peak, 1.0)))
    else:
        out = x.to(tl.float32) * (other.to(tl.float32) - tl.sum(totals))
    col = piece * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + row * width + col, out, col < width)


def _in_packs(x: Tensor) -> tuple[Tensor, int]:
    x, stride = as_rows(x)
    return (dense(x), x.shape[-1] // 8) if stride % 8 else (x, stride // 8)


def _launch(x: Tensor, dy: Tensor | None) -> Tensor:
    out, width, (warps, block) = empty_rows(x), x.shape[-1], _TILINGS[dy is not None]
    programs, (x, x_packs) = count_rows(x) * -(-width // block), _in_packs(x)
    dy, dy_packs = (None, 0) if dy is None else _in_packs(dy)
    words = x.new_zeros(programs, dtype=torch.int64)
    _split_kernel(programs, warps, (x, dy, words, out), (width // 8, x_packs, dy_packs), (), (block, 32 * warps))
    return out


def _fwd(needs: Needs, x: Tensor) -> tuple[Tensor, Tensors]:
    y = _launch(x, None)
    return y, (y,)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    return (_launch(saved[0], grads[0]),)


_apply = differentiable(_fwd, _bwd)


def softmax(x: Tensor) -> Tensor:
    return _apply(x)
