# mypy: allow-untyped-defs, allow-incomplete-defs
"""`linear_cross_entropy` in cuBLAS and Triton, with at most 1 GiB of logits at a time.

The logits are rounded to the precision of x, as a linear layer's are.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors
from popcorn.impls._linear_loss_tl import Objective, Plan, backward, forward, plan
from popcorn.impls._log_softmax_tl import coefficients, gradient
from popcorn.impls._logsumexp_tl import own_rows, scan
from popcorn.impls._peeling_tl import ALIGNED, alignment, body_at, body_block, edges, peel
from popcorn.impls._total_tl import add_up_tokens
from popcorn.impls.cross_entropy_tl import look_up, token_loss
from popcorn.plugin import dense, differentiable


@Launcher
@triton.jit(do_not_specialize=["vocab", "stride", "ignore_index"])
def _slopes_kernel(
    Logits, Labels, Losses, vocab, stride, ignore_index, scale, smoothing, z_loss, lift,
    CAPPED: tl.constexpr, SMOOTHED: tl.constexpr, ALIGNMENT: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The second pass over the row runs backwards, to start with what is still in L2."""
    row = own_rows(1, 1)
    start, length = row * stride, tl.full((1, 1), vocab, tl.int32)
    label, counted, chosen = look_up(Logits, Labels, row, row >= 0, vocab, stride, ignore_index, scale, CAPPED)
    peak, total, plain = scan(
        Logits, start, tl.where(counted, length, 0), scale, CAPPED, SMOOTHED, ALIGNMENT, BLOCK, STAGES
    )
    log_total = tl.log(total)
    loss, slope = token_loss(counted, chosen, peak, log_total, plain, vocab, scale, smoothing, z_loss, SMOOTHED)
    tl.store(Losses + row, loss)
    if lift != 0:
        tl.debug_barrier()  # every thread has read the label's logit
        terms = coefficients(counted, slope * lift, peak, log_total, vocab, scale, smoothing, z_loss, CAPPED)
        head, body = peel(start, length, ALIGNED)
        Body, blocks, label_col = body_at(Logits, start, ALIGNED), tl.cdiv(vocab, BLOCK), label.to(tl.int32)
        for block in tl.range(blocks, num_stages=STAGES):
            col = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)[None, :]
            x = tl.load(Body + col, counted & (col < body), 0.0, eviction_policy="evict_first")
            slopes = gradient(x, col == label_col, terms, scale, CAPPED)
            tl.store(Body + col, slopes, col < body, eviction_policy="evict_first")
        if ALIGNMENT != ALIGNED:
            edge_col, on_edge = edges(head, body, length)
            edge = tl.load(Body + edge_col, counted & on_edge, 0.0)
            tl.store(Body + edge_col, gradient(edge, edge_col == label_col, terms, scale, CAPPED), on_edge)


@Launcher
@triton.jit(do_not_specialize=["tokens", "ignore_index"])
def _total_kernel(Losses, Labels, Loss, Divisor, tokens, ignore_index, MEAN: tl.constexpr):
    add_up_tokens(Losses, Labels, Loss, Divisor, tokens, ignore_index, MEAN)


@tunable
def _tiling(block: int, itemsize: int) -> list[tuple[int, int, int]]:
    """Warps, block and pipeline stages."""
    if block <= 8192:
        return [(max(1, block // entries), block, 1) for entries in (1024, 512, 256)]
    return [(32, 16384, 1), (32, 32768, 1), (16, 8192, 1), (16, 16384, 1), (32, 16384, 3), (16, 8192, 4), (32, 8192, 4)]


def _objective(labels: Tensor, losses: Tensor, ignore: int, smoothing: float, cap: float, z_loss: float) -> Objective:
    def objective(logits: Tensor, rows: slice, lift: float) -> None:
        tokens, vocab = logits.shape
        warps, block, stages = _tiling(logits.get_device(), min(body_block(vocab), 131072), logits.element_size())
        _slopes_kernel(
            tokens,
            warps,
            (logits, labels[rows], losses[rows]),
            (vocab, logits.stride(0), ignore),
            (cap or 1.0, smoothing, z_loss, lift),
            (cap > 0, smoothing > 0, alignment(vocab), block, stages),
        )

    return objective


def _fwd(
    needs: Needs, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, how: Plan, mean: bool, *options: Any
) -> tuple[Tensor, Tensors]:
    labels, losses = dense(labels), x.new_empty(len(x), dtype=torch.float32)
    saved = forward(needs, (x, weight, bias), how, _objective(labels, losses, *options))
    if how.per_token:
        return losses, (labels, None, *saved)
    loss, divisor = losses.new_empty(()), losses.new_empty(()) if mean else None
    _total_kernel(1, 16, (losses, labels, loss, divisor), (len(x), options[0]), (), (mean,))
    return loss, (labels, divisor, *saved)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (labels, divisor), (how, _, *options) = saved[:2], constants[4:]
    upstream = dense(grads[0]) if divisor is None else grads[0] / divisor
    return backward(needs, upstream, saved[2:], how, _objective(labels, upstream.new_empty(len(labels)), *options))


_apply = differentiable(_fwd, _bwd)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    options = ignore_index, float(label_smoothing), float(softcap or 0), float(z_loss)
    return _apply(x, weight, bias, labels, plan(x, len(weight), reduction == "none"), reduction == "mean", *options)
