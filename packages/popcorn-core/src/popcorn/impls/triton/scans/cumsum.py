# mypy: allow-untyped-defs, allow-incomplete-defs
"""Running sums, for which each chunk is a sequence of its own. The gradient is the same sum in the other direction."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors
from popcorn.impls.triton.scans.walk import load, locate, plan_walk, walk
from popcorn.plugin import dense, differentiable


@triton.jit
def _load(tensors, token, at, inside):
    return load(tensors[0] + at, inside)


@triton.jit
def _step(tensors, state, loaded, at, inside, kept):
    tl.store(tensors[1] + at, tensors[2] * (state[0] + loaded), kept)
    return (state[0] + loaded,)


@triton.jit
def _join(tensors, state, total):
    return (state[0] + total[0],)


@Launcher
@triton.jit(do_not_specialize=["seq", "chunk", "parts", "totalling"])
def _cumsum_kernel(
    X, Y, Totals, seq, chunk, parts, totalling, scale, REVERSE: tl.constexpr,
    WIDTH: tl.constexpr, RUN: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    sequence, part, col, _, _ = locate(None, seq, parts, WIDTH, COLS)
    before = sequence % tl.cdiv(seq, chunk) * chunk
    place = (
        sequence,
        part,
        col,
        sequence // tl.cdiv(seq, chunk) * seq + before,
        tl.minimum(seq - before, chunk).to(seq.dtype),
    )
    empty = (tl.zeros((COLS,), tl.float32),)
    walk(_load, _step, _join, REVERSE, (X, Y, scale), place, empty, empty, Totals, parts, totalling, WIDTH, RUN, STAGES)


def _sums(x: Tensor, chunk: int, reverse: bool, scale: float, head_first: bool) -> Tensor:
    x = dense(x)
    y, axis = torch.empty_like(x), 2 if head_first else 1
    seq, width = x.shape[axis], x.shape[axis + 1 :].numel()
    chunk = max(1, min(chunk, seq))
    sequences = x.shape[:axis].numel() * -(-seq // chunk)
    plan = plan_walk(x, sequences, sequences, chunk, width, 1)
    for totalling in plan.launches:
        integers = seq, chunk, plan.parts, totalling
        _cumsum_kernel(plan.programs, 1, (x, y, plan.totals), integers, (scale,), (reverse, *plan.constants))
    return y


def _fwd(needs: Needs, x: Tensor, *options: Any) -> tuple[Tensor, Tensors]:
    return _sums(x, *options), ()


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, _: None, chunk: int, reverse: bool, *options: Any) -> Tensors:
    return (_sums(grads[0], chunk, not reverse, *options),)


_apply = differentiable(_fwd, _bwd)


def chunk_local_cumsum(
    g: Tensor, chunk_size: int, reverse: bool = False, scale: float | None = None, head_first: bool = False
) -> Tensor:
    return _apply(g, chunk_size, reverse, 1.0 if scale is None else float(scale), head_first)


def chunk_global_cumsum(
    s: Tensor, reverse: bool = False, scale: float | None = None, head_first: bool = False
) -> Tensor:
    return chunk_local_cumsum(s, s.shape[2 if head_first else 1], reverse, scale, head_first)
