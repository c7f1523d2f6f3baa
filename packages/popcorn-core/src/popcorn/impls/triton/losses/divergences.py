# mypy: allow-untyped-defs, allow-incomplete-defs
"""Divergences that are sums of one term for each entry. Rows don't matter, so the tensors are read as flat arrays."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, empty_rows, multiprocessors
from popcorn.impls.triton.common.softmax_statistics import power
from popcorn.impls.triton.losses.total import add_up
from popcorn.plugin import dense, differentiable

# What the student's a and the teacher's b hold, and what is taken of them.
KL_OF_PROBABILITIES = tl.constexpr(0)  # ln P and Q; KL(Q ‖ P)
FORWARD_KL = tl.constexpr(1)  # ln P and ln Q; KL(Q ‖ P)
REVERSE_KL = tl.constexpr(2)  # ln P and ln Q; KL(P ‖ Q)
JENSEN_SHANNON = tl.constexpr(3)  # ln P and ln Q
VARIATION = tl.constexpr(4)  # P and Q


def jsd_kind(beta: float) -> int:
    return (FORWARD_KL if beta == 0 else REVERSE_KL if beta == 1 else JENSEN_SHANNON).value


@triton.jit
def term_and_slope(a, b, setting, KIND: tl.constexpr):
    """An entry's term and its derivative by a. `setting` is eps or β. Where a = b = 0, every term is 0."""
    if KIND == KL_OF_PROBABILITIES:
        term, slope = tl.where(b == 0, 0.0, b * (libdevice.fast_logf(tl.maximum(b, setting)) - a)), -b
    elif KIND == FORWARD_KL:
        q = power(b, 1.0)
        term, slope = q * (b - a), -q
    elif KIND == REVERSE_KL:
        p = power(a, 1.0)
        term = p * (a - b)
        slope = term + p
    elif KIND == JENSEN_SHANNON:
        # Taken relative to the larger of P and Q, the mixture cannot underflow, and needs one logarithm.
        leads, gap = a > b, tl.abs(a - b)
        larger, ratio = power(tl.maximum(a, b), 1.0), power(-gap, 1.0)
        lesser_share = tl.where(leads, setting, 1 - setting) * ratio
        mixture = tl.where(leads, 1 - setting, setting) + lesser_share
        log_mixture = libdevice.fast_logf(mixture)
        term = -larger * (mixture * log_mixture + lesser_share * gap)
        slope = -larger * tl.where(leads, (1 - setting) * log_mixture, lesser_share * (gap + log_mixture))
    else:
        term, slope = tl.abs(a - b) * 0.5, tl.where(a > b, 0.5, tl.where(a < b, -0.5, 0.0))
    return term, slope


@triton.jit
def _read(X, index, inside):
    return (tl.load(X + index) if inside is None else tl.load(X + index, inside, 0.0)).to(tl.float32)


@triton.jit
def _map(A, B, Upstream, Out, index, inside, setting, factor, KIND: tl.constexpr, EACH: tl.constexpr):
    b = _read(B, index, inside)
    term, slope = term_and_slope(b if A is None else _read(A, index, inside), b, setting, KIND)
    if Upstream is not None:
        term = slope * (_read(Upstream, index, inside) if EACH else tl.load(Upstream).to(tl.float32) * factor)
    tl.store(Out + index, term, inside)


@Launcher
@triton.jit(do_not_specialize=["size"])
def _map_kernel(
    B, A, Upstream, Out, size, setting, factor, KIND: tl.constexpr, EACH: tl.constexpr, BLOCK: tl.constexpr
):
    """Writes the terms, or with Upstream the gradient. Only the last block has a mask, which forbids wide accesses."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    if first + BLOCK <= size:
        _map(A, B, Upstream, Out, first + tl.arange(0, BLOCK), None, setting, factor, KIND, EACH)
    else:
        for start in range(first, size, BLOCK // 4):
            index = start + tl.arange(0, BLOCK // 4)
            _map(A, B, Upstream, Out, index, index < size, setting, factor, KIND, EACH)


@Launcher
@triton.jit(do_not_specialize=["size", "shares"])
def _sum_kernel(A, B, Partial, Loss, size, shares, setting, factor, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """Each program adds up every n-th block. If there are several, a launch with their number of `shares` follows."""
    if shares > 0:
        total = add_up(Partial, shares)
    else:
        blocks = (size // BLOCK).to(tl.int32)
        totals = tl.zeros((BLOCK // 8,), tl.float32)
        for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
            index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            terms, _ = term_and_slope(_read(A, index, None), _read(B, index, None), setting, KIND)
            totals += tl.sum(tl.reshape(terms, (BLOCK // 8, 8)), 1)
        total = tl.sum(totals)
        if tl.program_id(0) == tl.num_programs(0) - 1:
            rest = blocks.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
            total += tl.sum(term_and_slope(_read(A, rest, rest < size), _read(B, rest, rest < size), setting, KIND)[0])
    if tl.num_programs(0) == 1:
        tl.store(Loss, total * factor)
    else:
        tl.store(Partial + tl.program_id(0), total)


@tunable
def _map_settings(itemsize: int) -> list[tuple[int, int]]:
    """Warps and block."""
    return [(4, 2048), (4, 1024), (4, 4096), (8, 4096), (8, 2048)]


@tunable
def _sum_settings(itemsize: int) -> list[tuple[int, int, int]]:
    """Warps, block and programs for each multiprocessor."""
    return [(8, 4096, 4), (8, 4096, 8), (8, 4096, 32), (16, 8192, 2), (16, 4096, 4), (4, 2048, 32)]


def _factor(shape: torch.Size, reduction: str) -> float:
    divisor = shape.numel() if reduction == "mean" else shape[0] if reduction == "batchmean" else 1
    return 1 / divisor if divisor else torch.nan


def _mapped(a: Any, b: Tensor, upstream: Tensor | None, kind: int, setting: float, reduction: str) -> Tensor:
    out, size = empty_rows(b), b.numel()
    warps, block = _map_settings(b.get_device(), b.element_size())
    tensors = *(None if x is None else dense(x) for x in (b, a, upstream)), out
    floats = setting, _factor(b.shape, reduction)
    _map_kernel(-(-size // block), warps, tensors, (size,), floats, (kind, reduction == "none", block))
    return out


def _fwd(needs: Needs, a: Tensor, b: Tensor, kind: int, setting: float, reduction: str) -> tuple[Tensor, Tensors]:
    saved = None if kind <= FORWARD_KL.value else a, b
    if reduction == "none":
        return _mapped(a, b, None, kind, setting, reduction), saved
    size, device = a.numel(), a.get_device()
    warps, block, resident = _sum_settings(device, a.element_size())
    # A second launch takes longer than one program does for a few blocks.
    programs = 1 if size <= 32768 else min(size // block, resident * multiprocessors(device))
    loss = a.new_empty((), dtype=torch.float32 if kind == VARIATION.value else a.dtype)
    tensors = dense(a), dense(b), a.new_empty(programs, dtype=torch.float32), loss
    floats = setting, _factor(a.shape, reduction)
    _sum_kernel(programs, warps, tensors, (size, 0), floats, (kind, block))
    if programs > 1:
        _sum_kernel(1, warps, tensors, (size, programs), floats, (kind, block))
    return loss, saved


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    return (_mapped(saved[0], saved[1], grads[0], *constants[2:]),) if needs[0] else ()


divergence = differentiable(_fwd, _bwd)


_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny  # the fast logarithm takes anything less for zero


def kl_div(x: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False, eps: float = 1e-10) -> Tensor:
    """The backward pass reads the target alone."""
    kind = FORWARD_KL if log_target else KL_OF_PROBABILITIES
    return divergence(x, target, kind.value, max(float(eps), _SMALLEST_NORMAL), reduction)


def jsd(log_p: Tensor, log_q: Tensor, beta: float = 0.5) -> Tensor:
    return divergence(log_p, log_q, jsd_kind(beta), float(beta), "batchmean")


def tvd(p: Tensor, q: Tensor, reduction: str = "mean") -> Tensor:
    return divergence(p, q, VARIATION.value, 0.0, reduction)
