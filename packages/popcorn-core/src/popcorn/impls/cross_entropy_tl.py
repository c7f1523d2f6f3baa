# mypy: allow-untyped-defs, allow-incomplete-defs
"""`cross_entropy` in Triton: one read of the logits forward, and one read and one write backward."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, as_rows, block_for, empty_rows
from popcorn.impls._logsumexp_tl import absorb
from popcorn.plugin import dense, differentiable

_NONE, _SUM, _MEAN = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_REDUCTIONS = {"none": _NONE.value, "sum": _SUM.value, "mean": _MEAN.value}


@triton.jit
def _cap(logits, softcap, CAPPED: tl.constexpr):
    z = logits.to(tl.float32)
    if CAPPED:
        z = softcap * (2 * tl.sigmoid(z * (2 / softcap)) - 1)
    return z


@Launcher
@triton.jit(do_not_specialize=["ignore_index"])
def _forward_kernel(
    Logits, Labels, Losses, Lse, vocab, stride, ignore_index, smoothing, softcap, z_loss,
    SMOOTHED: tl.constexpr, CAPPED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    label = tl.load(Labels + token)
    if label == ignore_index:
        tl.store(Losses + token, 0.0)
        tl.store(Lse + token, 0.0)
    else:
        row = Logits + token * stride
        peak = tl.full((), float("-inf"), tl.float32)
        powers = tl.zeros((BLOCK,), tl.float32)
        total = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, vocab, BLOCK):
            col = start + tl.arange(0, BLOCK)
            z = _cap(tl.load(row + col, col < vocab, 0.0), softcap, CAPPED)
            peak, powers = absorb(peak, powers, tl.where(col < vocab, z, float("-inf")))
            if SMOOTHED:
                total += tl.where(col < vocab, z, 0.0)
        lse = peak + tl.log(tl.sum(powers, 0))
        # A label outside the vocabulary gives NaN, as raising would take a wait for the device.
        valid = (label >= 0) & (label < vocab)
        lse = tl.where(valid, lse, float("nan"))
        loss = lse - _cap(tl.load(row + label, valid, 0.0), softcap, CAPPED)
        if SMOOTHED:
            loss = (1 - smoothing) * loss + smoothing * (lse - tl.sum(total, 0) / vocab)
        tl.store(Losses + token, loss + z_loss * lse * lse)
        tl.store(Lse + token, lse)


@Launcher
@triton.jit(do_not_specialize=["tokens", "ignore_index"])
def _reduce_kernel(Losses, Labels, Lse, Loss, tokens, ignore_index, REDUCTION: tl.constexpr, BLOCK: tl.constexpr):
    """One program, so the sum has a fixed order. The divisor goes behind the last token's Lse."""
    total = tl.zeros((BLOCK,), tl.float32)
    count = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        total += tl.load(Losses + token, token < tokens, 0.0)
        count += ((tl.load(Labels + token, token < tokens, 0) != ignore_index) & (token < tokens)).to(tl.int32)
    divisor = tl.sum(count, 0).to(tl.float32) if REDUCTION == _MEAN else 1.0
    tl.store(Loss, tl.sum(total, 0) / divisor)
    tl.store(Lse + tokens, divisor)


@Launcher
@triton.jit(do_not_specialize=["tokens", "ignore_index"])
def _backward_kernel(
    Logits, Labels, Lse, DLoss, DLogits, tokens, vocab, stride, ignore_index, smoothing, softcap, z_loss,
    REDUCTION: tl.constexpr, CAPPED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(vocab, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    col = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    z = _cap(tl.load(Logits + token * stride + col, col < vocab, 0.0), softcap, CAPPED)
    label, lse = tl.load(Labels + token), tl.load(Lse + token)
    upstream = tl.load(DLoss + token) if REDUCTION == _NONE else tl.load(DLoss) / tl.load(Lse + tokens)
    dz = tl.exp(z - lse) * (1 + 2 * z_loss * lse) - smoothing / vocab - tl.where(col == label, 1 - smoothing, 0.0)
    if CAPPED:
        tanh = z * (1 / softcap)
        dz *= 1 - tanh * tanh
    tl.store(DLogits + token * vocab + col, tl.where(label == ignore_index, 0.0, dz * upstream), col < vocab)


@functools.cache
def _tiling(vocab: int, backward: bool) -> tuple[int, int]:
    """Warps and block, from a sweep in bfloat16 on an H100. Unaligned rows are read one element at a time."""
    if backward or vocab % 16 or vocab <= 2048:
        block = min(block_for(vocab), 2048)
        return max(1, block // 512), block
    return (4, 4096) if vocab <= 65536 else (8, 8192)


def _fwd(
    needs: Needs, logits: Tensor, labels: Tensor, ignore: int, smoothing: float, reduction: int, cap: float, z: float
) -> tuple[Tensor, Tensors]:
    tokens, vocab = logits.shape
    (rows, stride), labels = as_rows(logits), dense(labels)
    losses, lse = (labels.new_empty(size, dtype=torch.float32) for size in (tokens, tokens + 1))
    warps, block = _tiling(vocab, False)
    constants = smoothing > 0, cap > 0, block
    _forward_kernel(tokens, warps, (rows, labels, losses, lse), (vocab, stride, ignore), (smoothing, cap, z), constants)
    if not reduction:
        return losses, (logits, labels, lse)
    loss = losses.new_empty(())
    _reduce_kernel(1, 8, (losses, labels, lse, loss), (tokens, ignore), (), (reduction, 4096))
    return loss, (logits, labels, lse)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (logits, labels, lse), (ignore, smoothing, reduction, cap, z) = saved, constants[2:]
    tokens, vocab = logits.shape
    (rows, stride), dlogits = as_rows(logits), empty_rows(logits)
    warps, block = _tiling(vocab, True)
    _backward_kernel(
        tokens * -(-vocab // block),
        warps,
        (rows, labels, lse, dense(grads[0]), dlogits),
        (tokens, vocab, stride, ignore),
        (smoothing, cap, z),
        (reduction, cap > 0, block),
    )
    return (dlogits,)


_apply = differentiable(_fwd, _bwd)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    cap = float(softcap or 0)
    return _apply(logits, labels, ignore_index, float(label_smoothing), _REDUCTIONS[reduction], cap, float(z_loss))
