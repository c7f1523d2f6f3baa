# mypy: allow-untyped-defs, allow-incomplete-defs
"""`linear_cross_entropy` in cuBLAS and Triton, with at most 1 GiB of logits at a time.

Where `linear_powers` does not apply, cuBLAS writes the logits, rounded as a linear layer's are, and a kernel turns
them into slopes in place.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors
from popcorn.impls.triton.common.log_softmax_gradient import coefficients, gradient
from popcorn.impls.triton.common.peeling import ALIGNED, alignment, body_at, body_block, edges, peel
from popcorn.impls.triton.common.softmax_statistics import own_rows, scan
from popcorn.impls.triton.losses.cross_entropy import look_up, token_loss
from popcorn.impls.triton.losses.linear_loss import Chunking, Objective, backward, choose_chunking, forward, project
from popcorn.impls.triton.losses.linear_powers import powers, supports_powers
from popcorn.impls.triton.losses.total import UNCOUNTED, total_kernel
from popcorn.plugin import dense, differentiable


@Launcher
@triton.jit(do_not_specialize=["vocab", "stride", "ignore_index"])
def _slopes_kernel(
    Logits, Labels, Losses, vocab, stride, ignore_index, scale, smoothing, z_loss, ignored, slope_scale,
    CAPPED: tl.constexpr, SMOOTHED: tl.constexpr, ALIGNMENT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The second pass over the row runs backwards, to start with what is still in L2."""
    row = own_rows(1, 1)
    start, length = row * stride, tl.full((1, 1), vocab, tl.int32)
    label, counted, chosen = look_up(Logits, Labels, row, row >= 0, vocab, stride, ignore_index, scale, CAPPED)
    peak, total, plain = scan(Logits, start, tl.where(counted, length, 0), scale, CAPPED, SMOOTHED, ALIGNMENT, BLOCK, 1)
    log_total = tl.log(total)
    loss, slope = token_loss(chosen, peak, log_total, plain, vocab, scale, smoothing, z_loss, SMOOTHED)
    tl.store(Losses + row, tl.where(counted, loss, ignored))
    if slope_scale != 0:
        tl.debug_barrier()  # every thread has read the label's logit
        terms = coefficients(counted, slope * slope_scale, peak, log_total, vocab, scale, smoothing, z_loss, CAPPED)
        head, body = peel(start, length, ALIGNED)
        Body, blocks, label_col = body_at(Logits, start, ALIGNED), tl.cdiv(vocab, BLOCK), label.to(tl.int32)
        for block in range(blocks):
            col = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)[None, :]
            x = tl.load(Body + col, counted & (col < body), 0.0, eviction_policy="evict_first")
            slopes = gradient(x, col == label_col, terms, scale, CAPPED)
            tl.store(Body + col, slopes, col < body, eviction_policy="evict_first")
        if ALIGNMENT != ALIGNED:
            edge_col, on_edge = edges(head, body, length)
            edge = tl.load(Body + edge_col, counted & on_edge, 0.0)
            tl.store(Body + edge_col, gradient(edge, edge_col == label_col, terms, scale, CAPPED), on_edge)


@tunable
def _tiling(block: int, itemsize: int) -> list[tuple[int, int]]:
    """Warps and block. The wider the rows, the fewer may be in flight for L2 to hold them."""
    if block <= 8192:
        return [(max(1, block // entries), block) for entries in (512, 1024, 256)]
    wide, narrow = [(32, 32768), (32, 16384)], [(16, 8192), (16, 16384)]
    return [*wide, *narrow] if block * itemsize > 65536 else [*narrow, *wide]


def _objective(labels: Tensor, losses: Tensor, norms: Tensor | None, chunking: Chunking, *options: Any) -> Objective:
    ignore, smoothing, cap, z_loss = options
    ignored = 0.0 if chunking.per_token else UNCOUNTED.value

    def objective(x: Tensor, weight: Tensor, bias: Tensor | None, rows: slice, slope_scale: float) -> Tensor | None:
        if norms is not None:
            own = labels[rows], losses[rows], norms[rows]
            return powers(x[rows], weight, bias, *own, slope_scale > 0, ignore, z_loss, ignored)
        logits, vocab = project(x[rows], weight, bias), len(weight)
        warps, block = _tiling(x.get_device(), min(body_block(vocab), 131072), x.element_size())
        _slopes_kernel(
            len(logits),
            warps,
            (logits, labels[rows], losses[rows]),
            (vocab, logits.stride(0), ignore),
            (cap or 1.0, smoothing, z_loss, ignored, slope_scale),
            (cap > 0, smoothing > 0, alignment(vocab), block),
        )
        return logits

    return objective


def _fwd(
    needs: Needs,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    chunking: Chunking,
    mean: bool,
    *options: Any,
) -> tuple[Tensor, Tensors]:
    _, smoothing, cap, _ = options
    labels, losses = dense(labels), x.new_empty(len(x), dtype=torch.float32)
    norms = torch.empty_like(losses) if not (smoothing or cap) and supports_powers(x, chunking.dtype) else None
    saved = forward(needs, (x, weight, bias), chunking, _objective(labels, losses, norms, chunking, *options), norms)
    if chunking.per_token:
        return losses, (labels, norms, None, *saved)
    loss, divisor = losses.new_empty(()), losses.new_empty(()) if mean else None
    total_kernel(1, 16, (losses, loss, divisor), (len(x),), (), (mean,))
    return loss, (labels, norms, divisor, *saved)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (labels, norms, divisor), (chunking, _, *options) = saved[:3], constants[4:]
    upstream, again = dense(grads[0]) if divisor is None else grads[0] / divisor, None
    if chunking.per_token:  # the slopes are computed again; their losses and norms go to scratch tensors
        spare = None if norms is None else torch.empty_like(norms)
        again = _objective(labels, torch.empty_like(upstream), spare, chunking, *options)
    return backward(needs, upstream, saved[3:], chunking, again, norms)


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
    return _apply(
        x, weight, bias, labels, choose_chunking(x, len(weight), reduction == "none"), reduction == "mean", *options
    )
