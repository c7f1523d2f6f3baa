# mypy: allow-untyped-defs, allow-incomplete-defs
"""`cross_entropy` in Triton: one read of the logits forward, and one read and one write backward.

The logits of ignored tokens are never read. A label outside the vocabulary gives NaN, as raising would take a wait for
the device.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, as_rows
from popcorn.impls.triton.common.log_softmax_gradient import EACH_ROW, ONE_NUMBER, backward, empty_stats, store_stats
from popcorn.impls.triton.common.peeling import alignment
from popcorn.impls.triton.common.softmax_statistics import (
    merge,
    own_rows,
    row_statistics,
    scan_tiling,
    soft_capped,
    split_rows,
)
from popcorn.impls.triton.losses.total import UNCOUNTED, add_up_tokens
from popcorn.plugin import dense, differentiable

_MERGED_ROWS = tl.constexpr(64)


@triton.jit
def look_up(Logits, Labels, row, exists, vocab, stride, ignore_index, scale, CAPPED: tl.constexpr):
    """Each token's label, whether it counts, and the label's logit over `scale`."""
    label = tl.load(Labels + row, exists, 0)
    counted = exists & (label != ignore_index)
    chosen = tl.load(Logits + row * stride + label, counted & (label >= 0) & (label < vocab), float("nan"))
    return label, counted, soft_capped(chosen, scale, CAPPED)


@triton.jit
def token_loss(chosen, peak, log_total, plain, vocab, scale, smoothing, z_loss, SMOOTHED: tl.constexpr):
    """The loss, and its weight in the gradient: 1, or NaN for an unknown label."""
    gap = peak - chosen
    if SMOOTHED:
        gap = (1 - smoothing) * gap + smoothing * (peak - plain / vocab)
    lse = scale * peak + log_total
    return log_total + scale * gap + z_loss * lse * lse, tl.where(chosen == chosen, 1.0, chosen)


@Launcher
@triton.jit(do_not_specialize=["tokens", "vocab", "stride", "ignore_index", "pieces"])
def _forward_kernel(
    Logits, Labels, Partial, Losses, Stats, tokens, vocab, stride, ignore_index, pieces,
    scale, smoothing, z_loss, ignored, CAPPED: tl.constexpr, SMOOTHED: tl.constexpr, ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    row = own_rows(pieces, ROWS)
    exists = row < tokens
    label, counted, chosen = look_up(Logits, Labels, row, exists, vocab, stride, ignore_index, scale, CAPPED)
    peak, total, plain = row_statistics(
        Logits, Partial, row, counted, vocab, stride, pieces, 0, scale, CAPPED, SMOOTHED, ALIGNMENT, BLOCK, STAGES
    )
    if pieces == 1:
        log_total = tl.log(total)
        loss, slope = token_loss(chosen, peak, log_total, plain, vocab, scale, smoothing, z_loss, SMOOTHED)
        tl.store(Losses + row, tl.where(counted, loss, ignored), exists)
        store_stats(Stats, row, exists, peak, log_total, tl.where(counted, slope, 0.0), label)


@Launcher
@triton.jit(do_not_specialize=["tokens", "vocab", "stride", "ignore_index", "merged"])
def _closing_kernel(
    Logits, Labels, Partial, Losses, Stats, Loss, tokens, vocab, stride, ignore_index, merged,
    scale, smoothing, z_loss, ignored, CAPPED: tl.constexpr, SMOOTHED: tl.constexpr, MEAN: tl.constexpr,
):  # fmt: skip
    """One program merges the rows that were cut into pieces, which are few, and adds up the losses."""
    if Partial is not None:
        for first in range(0, tl.where(merged > 1, tokens, 0), _MERGED_ROWS):
            row = first + tl.arange(0, _MERGED_ROWS).to(tl.int64)[:, None]
            exists = row < tokens
            label, counted, chosen = look_up(Logits, Labels, row, exists, vocab, stride, ignore_index, scale, CAPPED)
            peak, total, plain = merge(Partial, row, exists, merged, scale)
            log_total = tl.log(total)
            loss, slope = token_loss(chosen, peak, log_total, plain, vocab, scale, smoothing, z_loss, SMOOTHED)
            tl.store(Losses + row, tl.where(counted, loss, ignored), exists)
            store_stats(Stats, row, exists, peak, log_total, tl.where(counted, slope, 0.0), label)
        tl.debug_barrier()
    if Loss is not None:
        Divisor = None if Stats is None else Stats + tokens.to(tl.int64) * 4
        add_up_tokens(Losses, Loss, Divisor, tokens, MEAN)


def _fwd(
    needs: Needs, logits: Tensor, labels: Tensor, ignore: int, smoothing: float, reduction: str, cap: float, z: float
) -> tuple[Tensor, Tensors]:
    tokens, vocab = logits.shape
    source, stride = as_rows(logits)
    losses = logits.new_empty(tokens, dtype=torch.float32)
    stats = empty_stats(logits, tokens) if needs[0] else None
    loss = None if reduction == "none" else losses.new_empty(())
    pieces, partial = split_rows(logits, tokens, vocab)
    warps, tile_rows, block, stages = scan_tiling(logits, vocab)
    tensors, integers = (source, dense(labels), partial, losses, stats), (tokens, vocab, stride, ignore, pieces)
    floats, options = (cap or 1.0, smoothing, z, 0.0 if loss is None else UNCOUNTED.value), (cap > 0, smoothing > 0)
    constants = *options, alignment(vocab, stride), tile_rows, block, stages
    _forward_kernel(-(-tokens // tile_rows) * pieces, warps, tensors, integers, floats, constants)
    if loss is not None or pieces > 1:
        _closing_kernel(1, 16, (*tensors, loss), integers, floats, (*options, reduction == "mean"))
    return losses if loss is None else loss, (logits, stats)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (logits, stats), (smoothing, reduction, cap, z) = saved, constants[3:]
    holds = EACH_ROW if reduction == "none" else ONE_NUMBER
    return (backward(logits, stats, grads[0], holds.value, cap or 1.0, cap > 0, smoothing, z),)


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
    return _apply(logits, labels, ignore_index, float(label_smoothing), reduction, float(softcap or 0), float(z_loss))
