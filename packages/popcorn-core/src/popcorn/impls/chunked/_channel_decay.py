"""Scores between the positions of a chunk when every channel has a gate of its own.

Such a decay does not factor out of a dot product, but it splits at any point between the two positions into two
factors of at most 1. So blocks are merged in pairs, from single tokens up to the chunk: the later block's reads
and the earlier block's writes, both decayed to their common border, meet in one matrix product.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.impls.chunked._chunks import without_autocast


class Decayed(NamedTuple):
    scores: list[list[Tensor]]  # [read][write], each [..., size, size] and 0 on and above the diagonal
    reads: Sequence[Tensor]  # x_t ⊙ decay_0 ⊙ … ⊙ decay_(t−1), which reads the chunk's first state
    writes: Sequence[Tensor]  # y_j ⊙ decay_(j+1) ⊙ … ⊙ decay_last, which writes to its last state
    across: Tensor  # the whole chunk's decay, [..., channels, 1]


def _pairs(x: Tensor) -> tuple[Tensor, ...]:
    """The earlier and the later of each pair of blocks in [..., blocks, rows, columns]."""
    return x.unflatten(-3, (x.shape[-3] // 2, 2)).unbind(-3)


def _half(x: Tensor, blocks: int, which: int) -> Tensor:
    """The earlier (0) or later (1) half of each block of [chunks, size, operands, channels], as a view of matrices."""
    return x.view(x.shape[0] * blocks, 2, x.shape[1] * x.shape[2] // (2 * blocks), x.shape[3])[:, which]


def _corners(scores: Tensor, blocks: int) -> Tensor:
    """The lower left quarter of each diagonal block of [chunks, rows, columns], as a view [chunks, blocks, ...]."""
    count, rows, columns = scores.shape
    quarters = scores.view(count, blocks, 2, rows // (2 * blocks), blocks, 2, columns // (2 * blocks))
    return quarters[:, :, 1, :, :, 0].diagonal(0, 1, 3).movedim(-1, 1)


def _add_product_to(x: Tensor, left: Tensor, right: Tensor) -> None:
    if right.shape[1] > 2:
        x.add_(torch.bmm(left, right))
        return
    for i in range(right.shape[1]):  # on a CPU, `bmm` takes ten times as long for matrices this small
        x.addcmul_(left[:, :, i, None], right[:, None, i])


def _merge(reads: int, decay: Tensor, *operands: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The scores, the whole decay and each decayed operand; then the four factors that each round multiplied."""
    count, size, channels = decay.shape
    x, y = torch.stack(operands[:reads], 2).contiguous(), torch.stack(operands[reads:], 2).contiguous()
    scores, across, factors = x.new_zeros(count, size * reads, size * y.shape[2]), decay, []
    while blocks := across.shape[1] // 2:
        across0, across1 = across.reshape(count * blocks, 2, 1, channels).unbind(1)
        x1, y0 = _half(x, blocks, 1).clone(), _half(y, blocks, 0).clone()
        _corners(scores, blocks).copy_(torch.bmm(x1, y0.mT).unflatten(0, (count, blocks)))
        _half(x, blocks, 1).mul_(across0)
        _half(y, blocks, 0).mul_(across1)
        across = (across0 * across1).view(count, blocks, channels)
        factors += [x1, y0, across0, across1]
    return [scores, across.clone(), *x.unbind(2), *y.unbind(2)], factors


class _Merge(torch.autograd.Function):
    """`_merge` with a backward that also works in place, on half of the rows. Autograd's copies all in every round."""

    @staticmethod
    def forward(ctx: Any, reads: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, factors = _merge(reads, *inputs)
        ctx.reads, ctx.inputs = reads, len(inputs)
        ctx.save_for_backward(*inputs, *factors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, d_scores: Tensor, d_across: Tensor, *d_operands: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs, factors = saved[: ctx.inputs], saved[ctx.inputs :]
        count, size, channels = inputs[0].shape
        dx, dy = (torch.stack(part, 2).contiguous() for part in (d_operands[: ctx.reads], d_operands[ctx.reads :]))
        d_scores = d_scores.contiguous()
        with without_autocast(dx.device):
            if torch.is_grad_enabled():  # a second derivative needs the factors as functions of the inputs
                factors = _merge(ctx.reads, *inputs)[1]
            for start in reversed(range(0, len(factors), 4)):
                x1, y0, across0, across1 = factors[start : start + 4]
                blocks = size >> (start // 4 + 1)
                d_across, d_corners = d_across.reshape(across0.shape), _corners(d_scores, blocks).flatten(0, 1)
                dx1, dy0 = _half(dx, blocks, 1), _half(dy, blocks, 0)
                if torch.is_grad_enabled():
                    dx1, dy0 = dx1.clone(), dy0.clone()
                d_across0 = torch.addcmul((dx1 * x1).sum(1, keepdim=True), d_across, across1)
                d_across1 = torch.addcmul((dy0 * y0).sum(1, keepdim=True), d_across, across0)
                d_across = torch.cat([d_across0, d_across1], 1)
                _add_product_to(_half(dx, blocks, 1).mul_(across0), d_corners, y0)
                _add_product_to(_half(dy, blocks, 0).mul_(across1), d_corners.mT, x1)
        return None, d_across.reshape(count, size, channels), *dx.unbind(2), *dy.unbind(2)


def channel_scores(reads: Sequence[Tensor], writes: Sequence[Tensor], decay: Tensor) -> Decayed:
    """Σ x_t ⊙ decay_(j+1) ⊙ … ⊙ decay_(t−1) ⊙ y_j for j < t, for each x of `reads` and y of `writes`.

    All are [..., size, channels], where size is a power of two and `decay` is exp(g). The reads come before
    their own token's decay. For one that comes after it, pass x ⊙ decay; for one that also sees its own token's
    write, add x · y on the diagonal.
    """
    leading, size = decay.shape[:-2], decay.shape[-2]
    flat = (x.reshape(leading.numel(), *x.shape[-2:]) for x in (decay, *reads, *writes))
    scores, across, *operands = (x.view(*leading, *x.shape[1:]) for x in _Merge.apply(len(reads), *flat))
    rows = scores.unflatten(-2, (size, len(reads))).unbind(-2)
    pairs = [list(row.unflatten(-1, (size, len(writes))).unbind(-1)) for row in rows]
    return Decayed(pairs, operands[: len(reads)], operands[len(reads) :], across.mT)


def own_scores(x: Tensor, y: Tensor) -> Tensor:
    """x_t · y_t on the diagonal of [..., size, size]."""
    return torch.diag_embed((x * y).sum(-1))


def channel_sums(scores: Tensor, y: Tensor, decay: Tensor, first: Tensor) -> Tensor:
    """Σ scores_(t,j) · decay_(j+1) ⊙ … ⊙ decay_(t−1) ⊙ y_j over j < t, plus first_t ⊙ decay_0 ⊙ … ⊙ decay_(t−1).

    The counterpart of `channel_scores` for a gate on the channels of the result.
    """
    y, across, merges = y[..., None, :], decay[..., None, :], []
    while across.shape[-3] > 1:
        (y0, y1), (across0, across1) = _pairs(y), _pairs(across)
        merges.append((y0, across0))
        y, across = torch.cat([y0 * across1, y1], -2), across0 * across1
    sums, scores = first[..., None, :, :], scores[..., None, :, :]
    for y0, across0 in reversed(merges):
        (sums0, sums1), (upper, lower) = sums.chunk(2, -2), scores.chunk(2, -2)
        (scores0, _), (between, scores1) = upper.chunk(2, -1), lower.chunk(2, -1)
        sums = torch.stack([sums0, torch.addcmul(between @ y0, across0, sums1)], -3).flatten(-4, -3)
        scores = torch.stack([scores0, scores1], -3).flatten(-4, -3)
    return sums.squeeze(-2)
