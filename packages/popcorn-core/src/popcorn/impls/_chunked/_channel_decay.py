"""Scores between the positions of a chunk when every channel has a gate of its own.

Such a decay does not factor out of a dot product, but it splits at any point between the two positions into two
factors of at most 1. So blocks are merged in pairs, from single tokens up to the chunk: the later block's reads
and the earlier block's writes, both decayed to their common border, meet in one matrix product.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Decayed(NamedTuple):
    scores: list[list[Tensor]]  # [read][write], each [..., size, size] and 0 on and above the diagonal
    reads: Sequence[Tensor]  # x_t ⊙ decay_0 ⊙ … ⊙ decay_(t−1), which reads the chunk's first state
    writes: Sequence[Tensor]  # y_j ⊙ decay_(j+1) ⊙ … ⊙ decay_last, which writes to its last state
    across: Tensor  # the whole chunk's decay, [..., channels, 1]


def _pairs(x: Tensor) -> tuple[Tensor, ...]:
    """The earlier and the later of each pair of blocks in [..., blocks, rows, columns]."""
    return x.unflatten(-3, (x.shape[-3] // 2, 2)).unbind(-3)


def channel_scores(reads: Sequence[Tensor], writes: Sequence[Tensor], decay: Tensor) -> Decayed:
    """Σ x_t ⊙ decay_(j+1) ⊙ … ⊙ decay_(t−1) ⊙ y_j for j < t, for each x of `reads` and y of `writes`.

    All are [..., size, channels], where size is a power of two and `decay` is exp(g). The reads come before
    their own token's decay. For one that comes after it, pass x ⊙ decay; for one that also sees its own token's
    write, add x · y on the diagonal.
    """
    size = decay.shape[-2]
    x, y, across = torch.stack([*reads], -2), torch.stack([*writes], -2), decay[..., None, :]
    scores = x.new_zeros(*x.shape[:-1], len(writes))
    while across.shape[-3] > 1:
        (x0, x1), (y0, y1), (across0, across1), (scores0, scores1) = map(_pairs, (x, y, across, scores))
        upper, lower = torch.cat([scores0, torch.zeros_like(scores0)], -1), torch.cat([x1 @ y0.mT, scores1], -1)
        scores = torch.cat([upper, lower], -2)
        x, y, across = torch.cat([x0, x1 * across0], -2), torch.cat([y0 * across1, y1], -2), across0 * across1
    rows = scores.squeeze(-3).unflatten(-2, (size, len(reads))).unbind(-2)
    return Decayed(
        [list(row.unflatten(-1, (size, len(writes))).unbind(-1)) for row in rows],
        x.squeeze(-3).unflatten(-2, (size, len(reads))).unbind(-2),
        y.squeeze(-3).unflatten(-2, (size, len(writes))).unbind(-2),
        across.squeeze(-3).mT,
    )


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
