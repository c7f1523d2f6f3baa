# mypy: allow-untyped-defs, allow-incomplete-defs
"""Adds up the programs' shares of the parameters' gradients, in a fixed order, so that they are deterministic."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher, can_start_early
from popcorn.impls._layout import block_for

Sum = tuple[Tensor | None, int]  # a gradient, or None if it is not wanted, and how many shares it has


@triton.jit
def _sum_block(Shares, Out, block, shares, length, BLOCK: tl.constexpr):
    """Does nothing unless `block` is one of Out's. Returns the next gradient's shares, and the block among its own."""
    if Out is not None:
        blocks = tl.cdiv(length, BLOCK)
        if (block >= 0) & (block < blocks):
            DEPTH: tl.constexpr = min(1024, 8192 // BLOCK)
            col = block * BLOCK + tl.arange(0, BLOCK)
            total = tl.zeros((DEPTH, BLOCK), tl.float32)
            for first in range(0, shares, DEPTH):
                share = first + tl.arange(0, DEPTH)[:, None].to(tl.int64)
                total += tl.load(
                    Shares + share * length + col[None, :], (share < shares) & (col < length)[None, :], 0.0
                )
            tl.store(Out + col, tl.sum(total, 0), col < length)
        Shares += shares.to(tl.int64) * length
        block -= blocks
    return Shares, block


@functools.partial(Launcher, early=True)
@triton.jit(do_not_specialize=["a_shares", "b_shares", "c_shares"])
def _sum_kernel(
    Shares, A, B, C, a_shares, b_shares, c_shares, a_length, b_length, c_length,
    A_BLOCK: tl.constexpr, B_BLOCK: tl.constexpr, C_BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        tl.extra.cuda.gdc_wait()
    Shares, block = _sum_block(Shares, A, tl.program_id(0), a_shares, a_length, A_BLOCK)
    Shares, block = _sum_block(Shares, B, block, b_shares, b_length, B_BLOCK)
    _sum_block(Shares, C, block, c_shares, c_length, C_BLOCK)


def empty_shares(like: Tensor, *sums: Sum) -> Tensor | None:
    """Room for [shares, length] of each wanted gradient, one after the other."""
    sizes = [shares * out.numel() for out, shares in sums if out is not None]
    return like.new_empty(sum(sizes), dtype=torch.float32) if sizes else None


def add_shares(found: Tensor, a: Sum, b: Sum = (None, 0), c: Sum = (None, 0)) -> None:
    outs, shares = (a[0], b[0], c[0]), (a[1], b[1], c[1])
    lengths = [0 if out is None else out.numel() for out in outs]
    # The shares are in L2, so latency dominates. Aim for a program a multiprocessor, each of 32 bytes or more.
    blocks = [min(block_for(length), 64, max(8, block_for(length) // 128)) for length in lengths]
    programs = sum(-(-length // block) for length, block in zip(lengths, blocks, strict=True))
    early = can_start_early(found.get_device())  # 1 to 4% of a backward pass on an H100
    _sum_kernel(programs, 8, (found, *outs), (*shares, *lengths), (), (*blocks, early))
