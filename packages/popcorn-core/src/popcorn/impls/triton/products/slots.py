# mypy: allow-untyped-defs, allow-incomplete-defs
"""Moves rows between tokens and their slots' places. A token sums its own slots, so nothing needs atomics."""

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import block_for, count_rows
from popcorn.impls.triton.products.sorting import INVALID

_WARPS, _BLOCK, _MOST_SLOTS = 2, 512, 8


@triton.jit
def _token_and_columns(width, BLOCK: tl.constexpr):
    blocks = tl.cdiv(width, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]


@Launcher
@triton.jit(do_not_specialize=["top_k"])
def _combine_kernel(Rows, Places, Shares, Tokens, top_k, width, SLOTS: tl.constexpr, BLOCK: tl.constexpr):
    token, col = _token_and_columns(width, BLOCK)
    total = tl.zeros((1, BLOCK), tl.float32)
    for first in range(0, top_k, SLOTS):
        k = first + tl.arange(0, SLOTS)[:, None]
        place = tl.load(Places + token * top_k + k, k < top_k, -1).to(tl.int64)
        rows = tl.load(Rows + place * width + col, (place >= 0) & (col < width), 0.0).to(tl.float32)
        if Shares is not None:
            share = tl.load(Shares + token * top_k + k, k < top_k, 0.0).to(tl.float32)
            rows *= tl.where(place == INVALID, float("nan"), share)
        total += tl.sum(rows, 0)[None, :]
    tl.store(Tokens + token * width + col, total, col < width)


@Launcher
@triton.jit(do_not_specialize=["top_k"])
def _spread_kernel(Tokens, Places, Rows, top_k, width, SLOTS: tl.constexpr, BLOCK: tl.constexpr):
    token, col = _token_and_columns(width, BLOCK)
    row = tl.load(Tokens + token * width + col, col < width)
    for first in range(0, top_k, SLOTS):
        k = first + tl.arange(0, SLOTS)[:, None]
        place = tl.load(Places + token * top_k + k, k < top_k, -1).to(tl.int64)
        tl.store(Rows + place * width + col, row, (place >= 0) & (col < width))


def _launch(kernel: Launcher, tokens: Tensor, top_k: int, *tensors: Tensor | None) -> None:
    width = tokens.shape[-1]
    constants = (min(_MOST_SLOTS, block_for(top_k)), _BLOCK)
    kernel(count_rows(tokens) * -(-width // _BLOCK), _WARPS, tensors, (top_k, width), (), constants)


def combine(rows: Tensor, places: Tensor, shares: Tensor | None, like: Tensor) -> Tensor:
    """The sum of each token's rows, weighted if there are shares."""
    tokens = like.new_empty(like.shape)
    _launch(_combine_kernel, tokens, places.shape[-1], rows, places, shares, tokens)
    return tokens


def spread(tokens: Tensor, places: Tensor) -> Tensor:
    """A copy of each token at each of its places."""
    rows = tokens.new_empty((places.numel(), tokens.shape[-1]))
    _launch(_spread_kernel, tokens, places.shape[-1], tokens, places, rows)
    return rows
