# mypy: allow-untyped-defs, allow-incomplete-defs
"""Chooses each token's experts and their shares, and takes the shares' gradients back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import block_for, count_rows, empty_rows

_TAKEN = tl.constexpr(-(2**31))


@Launcher
@triton.jit(do_not_specialize=["experts", "top_k"])
def _choose_kernel(Logits, Indices, Shares, experts, top_k, EXPERTS: tl.constexpr):
    """Compares logits as integers of the same order, so that −∞ and NaN still give distinct experts."""
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERTS)
    logits = tl.load(Logits + token * experts + expert, expert < experts, float("-inf")).to(tl.float32)
    bits = logits.to(tl.int32, bitcast=True)
    keys = tl.where(logits != logits, 2**31 - 1, bits ^ ((bits >> 31) & (2**31 - 1)))
    keys = tl.where(expert < experts, keys, _TAKEN)
    rank = tl.full((EXPERTS,), -1, tl.int32)
    for k in range(top_k):
        best = expert == tl.min(tl.where(keys == tl.max(keys), expert, EXPERTS))
        keys, rank = tl.where(best, _TAKEN, keys), tl.where(best, k, rank)
    powers = tl.where(rank >= 0, tl.exp(logits - tl.max(logits)), 0.0)
    tl.store(Indices + token * top_k + rank, expert, rank >= 0)
    tl.store(Shares + token * top_k + rank, powers / tl.sum(powers), rank >= 0)


@Launcher
@triton.jit(do_not_specialize=["experts", "top_k"])
def _gradient_kernel(Indices, Shares, DShares, DLogits, experts, top_k, EXPERTS: tl.constexpr):
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERTS)
    shares, dshares = tl.zeros((EXPERTS,), tl.float32), tl.zeros((EXPERTS,), tl.float32)
    for k in range(top_k):
        slot = token * top_k + k
        chosen = expert == tl.load(Indices + slot)
        shares = tl.where(chosen, tl.load(Shares + slot), shares)
        dshares = tl.where(chosen, tl.load(DShares + slot), dshares)
    tl.store(DLogits + token * experts + expert, shares * (dshares - tl.sum(shares * dshares)), expert < experts)


def choose(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """The indices of the largest logits, and their softmax."""
    tokens, experts = count_rows(logits), logits.shape[-1]
    indices = logits.new_empty((tokens, top_k), dtype=torch.int32)
    shares = logits.new_empty((tokens, top_k), dtype=torch.float32)
    _choose_kernel(tokens, 1, (logits, indices, shares), (experts, top_k), (), (max(32, block_for(experts)),))
    return indices, shares


def logits_gradient(logits: Tensor, indices: Tensor, shares: Tensor, dshares: Tensor) -> Tensor:
    (tokens, top_k), experts, dlogits = indices.shape, logits.shape[-1], empty_rows(logits)
    tensors = (indices, shares, dshares, dlogits)
    _gradient_kernel(tokens, 1, tensors, (experts, top_k), (), (max(32, block_for(experts)),))
    return dlogits
