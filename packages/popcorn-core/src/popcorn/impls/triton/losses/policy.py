# mypy: allow-untyped-defs, allow-incomplete-defs
"""The log-probability of each sampled token, and the policy losses that are functions of it.

The logits of masked tokens are never read. An id outside the vocabulary gives NaN, as raising would take a wait for
the device.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, as_rows
from popcorn.impls.triton.common.log_softmax_gradient import ALL_BUT_LAST, backward, empty_stats, store_stats
from popcorn.impls.triton.common.peeling import alignment
from popcorn.impls.triton.common.softmax_statistics import launches, own_rows, row_statistics, scan_tiling, split_rows
from popcorn.plugin import dense, differentiable


@Launcher
@triton.jit(do_not_specialize=["rows", "vocab", "stride", "positions", "pieces", "merged"])
def _forward_kernel(
    Logits, Ids, Mask, Advantages, Old, Ref, Partial, Out, Kl, Clipped, Stats,
    rows, vocab, stride, positions, pieces, merged, scale, beta, low, high,
    SHIFTED: tl.constexpr, ALIGNMENT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Without Advantages the result is the log-probability itself, and without Old the ratio is 1."""
    row = own_rows(pieces, ROWS)
    sequence = row // positions
    token = row - sequence
    sampled = (row < rows) & (row - sequence * positions < positions - 1)
    kept = sampled.to(tl.float32) if Mask is None else tl.load(Mask + token, sampled, 0).to(tl.float32)
    wanted = kept != 0
    label = tl.load(Ids + (row + 1 if SHIFTED else token), sampled, 0)
    chosen = tl.load(Logits + row * stride + label, wanted & (label >= 0) & (label < vocab), float("nan"))
    peak, total, _ = row_statistics(
        Logits, Partial, row, wanted, vocab, stride, pieces, merged, scale, False, False, ALIGNMENT, BLOCK, STAGES
    )
    if pieces == 1:
        log_total = tl.log(total)
        logp = (chosen.to(tl.float32) - peak) * scale - log_total
        if Advantages is None:
            out, slope = logp, tl.where(logp == logp, -1.0, logp)
        else:
            advantage = tl.load(Advantages + sequence, sampled, 0.0).to(tl.float32)
            ratio = tl.exp(logp - (logp if Old is None else tl.load(Old + token, sampled, 0.0).to(tl.float32)))
            clipped = ((ratio < low) & (advantage < 0)) | ((ratio > high) & (advantage > 0))
            out = -tl.where(clipped, tl.where(ratio < low, low, high), ratio) * advantage
            slope = tl.where(clipped, 0.0, ratio * advantage)
            if Clipped is not None:
                tl.store(Clipped + token, tl.where(clipped, kept, 0.0), sampled)
            if Ref is not None:
                gap = tl.load(Ref + token, sampled, 0.0).to(tl.float32) - logp
                growth = libdevice.expm1(gap)
                out += beta * (growth - gap)
                slope += beta * growth
                if Kl is not None:
                    tl.store(Kl + token, tl.where(wanted, (growth - gap) * kept, 0.0), sampled)
        tl.store(Out + token, tl.where(wanted, out * kept, 0.0), sampled)
        store_stats(Stats, row, row < rows, peak, log_total, tl.where(wanted, slope * kept, 0.0), label)


def _fwd(
    needs: Needs,
    logits: Tensor,
    ids: Tensor,
    mask: Tensor | None,
    advantages: Tensor | None,
    old: Tensor | None,
    ref: Tensor | None,
    scale: float,
    beta: float,
    low: float,
    high: float,
) -> tuple[Any, Tensors]:
    batch, positions, vocab = logits.shape
    rows, (source, stride) = batch * positions, as_rows(logits)
    given = [None if x is None else dense(x) for x in (ids, mask, advantages, old, ref)]
    out = logits.new_empty((batch, positions - 1), dtype=torch.float32)
    clipped = None if old is None else torch.empty_like(out)
    kl = None if old is None or ref is None else torch.empty_like(out)
    stats = empty_stats(logits, rows) if needs[0] else None
    warps, tile_rows, block, stages = scan_tiling(logits, vocab)
    count, partial = split_rows(logits, rows, vocab)
    for pieces, merged in launches(count):
        _forward_kernel(
            -(-rows // tile_rows) * pieces,
            warps,
            (source, *given, partial, out, kl, clipped, stats),
            (rows, vocab, stride, positions, pieces, merged),
            (scale, beta, low, high),
            (ids.shape[1] == positions, alignment(vocab, stride), tile_rows, block, stages),
        )
    return out if old is None else (out, kl, clipped), (logits, stats)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    return (backward(saved[0], saved[1], grads[0], ALL_BUT_LAST.value, constants[6]),) if needs[0] else ()


policy = differentiable(_fwd, _bwd)


def selective_log_softmax(
    logits: Tensor, input_ids: Tensor, temperature: float = 0.9, mask: Tensor | None = None
) -> Tensor:
    return policy(logits, input_ids, mask, None, None, None, 1 / temperature, 0.0, 1.0, 1.0)


def grpo(
    logits: Tensor,
    ref_logp: Tensor,
    input_ids: Tensor,
    advantages: Tensor,
    beta: float = 0.1,
    completion_mask: Tensor | None = None,
) -> Tensor:
    ref = ref_logp if beta else None
    return policy(logits, input_ids, completion_mask, advantages, None, ref, 1.0, float(beta), 1.0, 1.0)


def grpo_offpolicy(
    logits: Tensor,
    old_logp: Tensor,
    ref_logp: Tensor,
    completion_ids: Tensor,
    advantages: Tensor,
    completion_mask: Tensor | None = None,
    temperature: float = 0.9,
    beta: float = 0.04,
    eps_low: float = 0.2,
    eps_high: float = 0.4,
) -> tuple[Tensor, Tensor | None, Tensor]:
    tensors = logits, completion_ids, completion_mask, advantages, old_logp, ref_logp if beta else None
    return policy(*tensors, 1 / temperature, float(beta), 1.0 - eps_low, 1.0 + eps_high)
