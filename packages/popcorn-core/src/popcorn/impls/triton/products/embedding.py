# mypy: allow-untyped-defs, allow-incomplete-defs
"""`embedding` in Triton. An index outside the vocabulary gives NaN, as raising would take a wait for the device."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, block_for
from popcorn.plugin import dense, differentiable

_WIDEST, _TILE = 512, 2048


@triton.jit
def _place(WIDTH: tl.constexpr, COLS: tl.constexpr):
    """This program's index among those that share its columns, and the columns."""
    STRIPS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    return (tl.program_id(0) // STRIPS).to(tl.int64), tl.program_id(0) % STRIPS * COLS + tl.arange(0, COLS)[None, :]


@Launcher
@triton.jit(do_not_specialize=["tokens", "vocab"])
def _gather_kernel(
    Weight, Indices, Y, Keys, tokens, vocab, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    tile, col = _place(WIDTH, COLS)
    token = tile * ROWS + tl.arange(0, ROWS)[:, None]
    index = tl.load(Indices + token, token < tokens, 0).to(tl.int64)
    known = (index >= 0) & (index < vocab)
    if Keys is not None:
        tl.store(Keys + token, tl.where(known, index, -1), (token < tokens) & (tl.min(col) == 0))
    rows = tl.load(Weight + index * WIDTH + col, known & (col < WIDTH), float("nan"))
    tl.store(Y + token * WIDTH + col, rows, (token < tokens) & (col < WIDTH))


@Launcher
@triton.jit(do_not_specialize=["tokens", "vocab"])
def _sum_kernel(DY, Sorted, Order, DWeight, tokens, vocab, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    """The first of a run of equal indices adds up the whole run, so the order is fixed."""
    first, col = _place(WIDTH, COLS)
    index = tl.load(Sorted + first).to(tl.int64)
    if (index >= 0) & (index < vocab) & (tl.load(Sorted + first - 1, first > 0, -1) != index):
        total = tl.zeros((ROWS, COLS), tl.float32)
        while tl.load(Sorted + first, first < tokens, -1) == index:
            place = first + tl.arange(0, ROWS)[:, None]
            own = tl.load(Sorted + place, place < tokens, -1) == index
            token = tl.load(Order + place, place < tokens, 0)
            total += tl.load(DY + token * WIDTH + col, own & (col < WIDTH), 0.0).to(tl.float32)
            first += ROWS
        tl.store(DWeight + index * WIDTH + col, tl.sum(total, 0)[None, :], col < WIDTH)


def _tiles(width: int) -> tuple[int, int, int]:
    """Rows, columns, and how many tiles span the width."""
    cols = min(block_for(width), _WIDEST)
    return _TILE // cols, cols, -(-width // cols)


def _fwd(needs: Needs, weight: Tensor, indices: Tensor, vocab: int) -> tuple[Tensor, Tensors]:
    tokens, width = indices.numel(), weight.shape[1]
    y, (rows, cols, strips) = weight.new_empty((*indices.shape, width)), _tiles(width)
    # The backward's radix sort takes a pass for each byte of its keys.
    narrowest = torch.int16 if vocab <= 2**15 else torch.int32 if vocab <= 2**31 else torch.int64
    keys = indices.new_empty(tokens, dtype=narrowest) if needs[0] else None
    tensors = dense(weight), dense(indices), y, keys
    _gather_kernel(-(-tokens // rows) * strips, 4, tensors, (tokens, vocab), (), (width, rows, cols))
    return y, (keys,)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    dy, tokens, vocab, width = dense(grads[0]), saved[0].numel(), constants[2], grads[0].shape[-1]
    dweight, (rows, cols, strips) = dy.new_zeros((vocab, width)), _tiles(width)
    tensors = dy, *torch.sort(saved[0], stable=True), dweight
    _sum_kernel(tokens * strips, 2, tensors, (tokens, vocab), (), (width, rows, cols))
    return (dweight,)


_apply = differentiable(_fwd, _bwd)


def embedding(weight: Tensor, indices: Tensor) -> Tensor:
    return _apply(weight, indices, len(weight))
