# mypy: allow-untyped-defs, allow-incomplete-defs
"""`linear_jsd` in cuBLAS and Triton, with at most 1 GiB of logits at a time.

The logits are rounded to the precision of the student, as a linear layer's are.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors
from popcorn.impls.triton.common.peeling import ALIGNED, alignment, body_at, body_block
from popcorn.impls.triton.common.softmax_statistics import own_rows, power, scan
from popcorn.impls.triton.losses.divergences import FORWARD_KL, jsd_kind, term_and_slope
from popcorn.impls.triton.losses.linear_loss import Chunking, backward, choose_chunking, forward, project
from popcorn.impls.triton.losses.total import total_kernel
from popcorn.plugin import differentiable


@triton.jit
def _log_softmax(Row, col, vocab, statistics, scale, EVICTION: tl.constexpr):
    """Rows are padded, so whole groups of 8 can be read. What lies past the vocabulary is garbage."""
    peak, log_total = statistics
    z = tl.load(Row + col, col < tl.cdiv(vocab, 8) * 8, 0.0, eviction_policy=EVICTION).to(tl.float32)
    return (z - peak) * scale - log_total


@Launcher
@triton.jit(do_not_specialize=["vocab", "stride"])
def _slopes_kernel(
    Student, Teacher, Losses, vocab, stride, scale, beta, slope_scale,
    KIND: tl.constexpr, ALIGNMENT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """With s the terms' derivatives by ln P, the slopes are s − P · Σ s. The sum takes a pass of its own, unless it
    is known to be −1. Passes alternate in direction, to start with what is still in L2.
    """
    row = own_rows(1, 1)
    start, length = row * stride, tl.full((1, 1), vocab, tl.int32)
    peak, total, _ = scan(Student, start, length, scale, False, False, ALIGNMENT, BLOCK, 1)
    student = peak, tl.log(total)
    peak, total, _ = scan(Teacher, start, length, scale, False, False, ALIGNMENT, BLOCK, 1)
    teacher = peak, tl.log(total)
    Student, Teacher = body_at(Student, start, ALIGNED), body_at(Teacher, start, ALIGNED)
    blocks, padded = tl.cdiv(vocab, BLOCK), tl.cdiv(vocab, 8) * 8
    losses = tl.zeros((BLOCK // 8,), tl.float32)
    sums = tl.zeros((BLOCK // 8,), tl.float32)
    LAST: tl.constexpr = "evict_first" if KIND == FORWARD_KL else ""
    for block in range(blocks):
        col = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)[None, :]
        a = _log_softmax(Student, col, vocab, student, scale, LAST)
        term, slope = term_and_slope(a, _log_softmax(Teacher, col, vocab, teacher, scale, LAST), beta, KIND)
        losses += tl.sum(tl.reshape(tl.where(col < vocab, term, 0.0), (BLOCK // 8, 8)), 1)
        if KIND == FORWARD_KL:
            slope = (slope + power(a, 1.0)) * slope_scale
            tl.store(Student + col, slope, (col < padded) & (slope_scale != 0), eviction_policy="evict_first")
        else:
            sums += tl.sum(tl.reshape(tl.where(col < vocab, slope, 0.0), (BLOCK // 8, 8)), 1)
    tl.store(Losses + tl.program_id(0), tl.sum(losses))
    if KIND != FORWARD_KL and slope_scale != 0:
        summed = tl.sum(sums)
        for block in range(blocks):
            col = block * BLOCK + tl.arange(0, BLOCK)[None, :]
            a = _log_softmax(Student, col, vocab, student, scale, "evict_first")
            b = _log_softmax(Teacher, col, vocab, teacher, scale, "evict_first")
            slope = (term_and_slope(a, b, beta, KIND)[1] - power(a, 1.0) * summed) * slope_scale
            tl.store(Student + col, slope, col < padded, eviction_policy="evict_first")


@tunable
def _tiling(block: int, itemsize: int) -> list[tuple[int, int]]:
    """Warps and block."""
    if block <= 4096:
        return [(max(1, block // entries), block) for entries in (512, 1024, 256)]
    return [(16, 8192), (32, 16384), (8, 4096), (16, 16384)]


def _fwd(
    needs: Needs,
    x: Tensor,
    weight: Tensor,
    teacher: Tensor,
    teacher_weight: Tensor,
    chunking: Chunking,
    beta: float,
    scale: float,
) -> tuple[Tensor, Tensors]:
    teacher, teacher_weight = teacher.to(chunking.dtype), teacher_weight.to(chunking.dtype)
    losses, loss = x.new_empty(len(x), dtype=torch.float32), x.new_empty((), dtype=torch.float32)

    def objective(x: Tensor, weight: Tensor, _: Tensor | None, rows: slice, slope_scale: float) -> Tensor:
        logits, vocab = project(x[rows], weight), len(weight)
        warps, block = _tiling(x.get_device(), min(body_block(vocab), 131072), x.element_size())
        _slopes_kernel(
            len(logits),
            warps,
            (logits, project(teacher[rows], teacher_weight), losses[rows]),
            (vocab, logits.stride(0)),
            (scale, beta, slope_scale),
            (jsd_kind(beta), alignment(vocab), block),
        )
        return logits

    saved = forward((*needs[:2], False), (x, weight, None), chunking, objective)
    total_kernel(1, 16, (losses, loss, None), (len(x),), (), (True,))
    return loss, saved


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    chunking, _, scale = constants[4:]
    upstream = grads[0] * (scale / max(len(saved[0]), 1))
    return backward((*needs[:2], False), upstream, saved, chunking)[:2]


_apply = differentiable(_fwd, _bwd)


def linear_jsd(
    student: Tensor,
    teacher: Tensor,
    student_weight: Tensor,
    teacher_weight: Tensor,
    beta: float = 0.5,
    temperature: float = 1.0,
) -> Tensor:
    chunking = choose_chunking(student, len(student_weight), per_token=False, copies=2)
    return _apply(student, student_weight, teacher, teacher_weight, chunking, float(beta), 1 / temperature)


def linear_kl_div(
    x: Tensor, target_x: Tensor, weight: Tensor, target_weight: Tensor, reduction: str = "batchmean"
) -> Tensor:
    return linear_jsd(x, target_x, weight, target_weight, beta=0.0)
