# mypy: allow-untyped-defs, allow-incomplete-defs
"""The block means of native sparse attention, and each token's choice of blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import block_for
from popcorn.impls.triton.attention.softmax import NO_ROW
from popcorn.impls.triton.attention.tiles import count_tiles, first_row, full_side, load_rows, padded, place, product
from popcorn.impls.triton.common.activation_functions import LOG2_E


@triton.jit
def _mean(X, first, heads, length, DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros((32, WIDTH), tl.float32)
    for start in range(0, BLOCK, 32):
        index = start + tl.arange(0, 32)
        total += load_rows(X, first + index.to(tl.int64) * heads, index < length, DIM, WIDTH)
    return tl.sum(total, 0) / BLOCK


@Launcher
@triton.jit(do_not_specialize=["seq", "heads"])
def _means_kernel(
    K, V, KeyMeans, ValueMeans, Remainders, seq, heads, DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, blocks, channel = tl.program_id(0).to(tl.int64), tl.cdiv(seq, BLOCK), tl.arange(0, WIDTH)
    start = row // heads % blocks * BLOCK
    first, length = (row // heads // blocks * seq + start) * heads + row % heads, tl.minimum(seq - start, BLOCK)
    k, v = _mean(K, first, heads, length, DIM, WIDTH, BLOCK), _mean(V, first, heads, length, DIM, WIDTH, BLOCK)
    tl.store(KeyMeans + row * DIM + channel, k, channel < DIM)
    tl.store(ValueMeans + row * DIM + channel, v, channel < DIM)
    if Remainders is not None:
        tl.store(Remainders + row * DIM + channel, k - k.to(K.dtype.element_ty).to(tl.float32), channel < DIM)


@triton.jit
def _keep_best(merit, start, best, picks, free):
    """Each row's greatest merit replaces the least of its `best`, until no row gains. Ties go to the earlier block."""
    column, slot = tl.arange(0, merit.shape[1])[None, :], tl.arange(0, best.shape[1])[None, :]
    for _ in range(tl.minimum(free, merit.shape[1])):
        top, least = tl.max(merit, 1)[:, None], tl.min(best, 1)[:, None]
        winner = tl.min(tl.where(merit == top, column, merit.shape[1]), 1)[:, None]
        loser = tl.max(tl.where(best == least, slot, -1), 1)[:, None]
        replaced = (slot == loser) & (top > least)
        best, picks = tl.where(replaced, top, best), tl.where(replaced, start + winner, picks)
        merit = tl.where(column == winner, -1.0, merit)
    return best, picks


@Launcher
@triton.jit(do_not_specialize=["seq", "lanes", "heads", "free"])
def _choose_kernel(
    Q, Means, Remainders, Lse, Chosen, seq, lanes, heads, free, scale,
    DIM: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, TOKENS: tl.constexpr,
    KEYS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """A token keeps the first block, its own, the one before that, and the best `free` of those in between."""
    tiles, blocks = tl.cdiv(seq, TOKENS), tl.cdiv(seq, BLOCK)
    lane, turn = place(tl.program_id(0), lanes, tiles)
    token = (tiles - 1 - turn) * TOKENS + tl.arange(0, TOKENS)
    row, own = (first_row(lane, seq, heads) + token.to(tl.int64) * heads) * GROUP, (token // BLOCK)[:, None]
    last = (tl.minimum((tiles - turn) * TOKENS, seq) - 1) // BLOCK - 2
    best = tl.where(tl.arange(0, SLOTS)[None, :] < free, tl.full((TOKENS, SLOTS), -1.0, tl.float32), float("inf"))
    picks = tl.full((TOKENS, SLOTS), -1, tl.int32)
    for start in range(1, tl.where(last > free, last + 1, 0), KEYS):
        block = start + tl.arange(0, KEYS)
        key_row = first_row(lane, blocks, heads) + block.to(tl.int64) * heads
        means = load_rows(Means, key_row, block <= last, DIM, WIDTH)
        if Remainders is not None:
            remainders = load_rows(Remainders, key_row, block <= last, DIM, WIDTH)
        merit = tl.zeros((TOKENS, KEYS), tl.float32)
        for head in range(GROUP):
            q = load_rows(Q, row + head, token < seq, DIM, WIDTH)
            scores = product(q, tl.trans(means))
            if Remainders is not None:
                scores = product(q, tl.trans(remainders), scores)
            merit += tl.exp2(scores * (scale * LOG2_E) - tl.load(Lse + row + head, token < seq, NO_ROW)[:, None])
        best, picks = _keep_best(tl.where(block[None, :] <= own - 2, merit, -1.0), start, best, picks, free)

    bit, words = tl.arange(0, 32)[None, :], tl.cdiv(blocks, 32)
    for word in range(words):
        index = word * 32 + bit
        certain = (index <= own) & ((index == 0) | (index >= own - 1) | (own - 2 <= free))
        bits = tl.sum(certain.to(tl.int32) << bit, 1) | tl.sum((picks >> 5 == word).to(tl.int32) << (picks & 31), 1)
        tl.store(Chosen + (lane * words + word) * seq + token, bits, token < seq)


def block_means(k: Tensor, v: Tensor, block_size: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """The means of k and of v, and what rounding to 16 bits took from the first, so that it decides no choice."""
    batch, seq, heads, dim = k.shape
    shape = batch, count_tiles(seq, block_size), heads, dim
    found = k.new_empty(shape), k.new_empty(shape), k.new_empty(shape) if k.element_size() == 2 else None
    _means_kernel(batch * shape[1] * heads, 4, (k, v, *found), (seq, heads), (), (dim, padded(dim), block_size))
    return found


def choose_blocks(
    q: Tensor, means: Tensor, remainders: Tensor | None, lse: Tensor, count: int, block_size: int, scale: float
) -> Tensor:
    """One bit for each token and block, as [lanes, words of 32 blocks, seq]."""
    (batch, seq, q_heads, dim), (blocks, heads) = q.shape, means.shape[1:3]
    chosen = q.new_empty((batch * heads, count_tiles(blocks, 32), seq), dtype=torch.int32)
    free, side = max(0, count - 3), full_side(padded(dim), q.element_size())
    slots = max(16, block_for(free))
    tokens = side if slots <= 64 else 16
    constants = dim, padded(dim), q_heads // heads, block_size, tokens, side, slots
    tensors, sizes = (q, means, remainders, lse, chosen), (seq, batch * heads, heads, free)
    programs = batch * heads * count_tiles(seq, tokens)
    _choose_kernel(programs, 4, tensors, sizes, (scale,), constants, 3 if side == 64 else 1)
    return chosen
