"""DeltaFormer in one pass over the scores, solving its triangular system block by block.

With m_i = Σ_(j < i) A_ij · u_j, the values are u = v − β · m, and the output lies between m_i and u_i by the
weight that a token's own key has beside the earlier ones. So only m and A's normalizer need all the scores.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn._autograd import differentiable
from popcorn._ops._common import default_scale
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._chunks import without_autocast
from popcorn.impls.chunked._products import multiply, operand_dtype
from popcorn.impls.chunked._softmax import queries_per_block


def _row_blocks(q: Tensor) -> list[slice]:
    """The first token reads nothing and is in no block."""
    lanes, seq, _ = q.shape
    step = min(256, queries_per_block(lanes, seq, q.device))  # a solve is slow next to a product
    return [slice(max(1, start), min(seq, start + step)) for start in range(0, seq * (seq > 1), step)]


def _scores(q: Tensor, k: Tensor, rows: slice) -> Tensor:
    scores = multiply(q[:, rows], k[:, : rows.stop].mT).mul_(default_scale(None, q))
    own = scores[..., rows]
    own.masked_fill_(torch.ones(own.shape[1:], dtype=torch.bool, device=q.device).triu_(), -torch.inf)
    return scores


def _fwd(
    needs: Sequence[bool], q: Tensor, k: Tensor, v: Tensor, beta: Tensor, dtype: torch.dtype
) -> tuple[tuple[Tensor, Tensor], list[Tensor]]:
    """m and ln Σ_(j < i) e^(s_ij), for wide tensors of [lanes, seq, ...]."""
    q, k, u = q.to(dtype), k.to(dtype), v.to(dtype, copy=True)
    m, lse = torch.zeros_like(v), torch.full_like(beta, -torch.inf)
    with without_autocast(q.device):
        for rows in _row_blocks(q):
            scores = _scores(q, k, rows)
            weights = scores.softmax(-1)
            lse[:, rows] = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
            # The block's own rows of u still hold v; the solve accounts for their correction.
            read, own = multiply(weights.to(dtype), u[:, : rows.stop]), weights[..., rows] * beta[:, rows].mT
            m[:, rows] = torch.linalg.solve_triangular(own, read, upper=False, unitriangular=True)
            u[:, rows] = v[:, rows] - beta[:, rows] * m[:, rows]
    return (m, lse), [q, k, beta, u, m]


def _bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Any], *_: Any) -> list[Tensor]:
    """The whole gradient of m solves the transposed system, from the last block to the first."""
    (q, k, beta, u, m), (upstream, dlse) = saved, grads
    dq, dk, dv = (torch.zeros_like(m) for _ in range(3))
    with without_autocast(q.device):
        for rows in reversed(_row_blocks(q)):
            weights, seen = _scores(q, k, rows).softmax(-1), slice(rows.stop)
            given, own = upstream[:, rows] - beta[:, rows] * dv[:, rows], weights[..., rows] * beta[:, rows].mT
            dm = torch.linalg.solve_triangular(own.mT, given, upper=True, unitriangular=True).to(q.dtype)
            dv[:, seen] += multiply(weights.to(q.dtype).mT, dm)
            shares = multiply(dm, u[:, seen].mT).mul_(weights)
            dscores = shares.addcmul_(weights, dlse[:, rows] - shares.sum(-1, keepdim=True)).to(q.dtype)
            dq[:, rows] = multiply(dscores, k[:, seen])
            dk[:, seen] += multiply(dscores.mT, q[:, rows])
    scale = default_scale(None, q)
    return [dq.mul_(scale), dk.mul_(scale), dv, -(dv * m).sum(-1, keepdim=True)]


_read_earlier = differentiable(_fwd, _bwd)


@CHUNKED.implements("deltaformer")
def deltaformer(q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None = None) -> Tensor:
    batch, seq, heads, _ = q.shape
    rates = q.new_ones(batch, seq, heads) if beta is None else beta
    working = torch.promote_types(q.dtype, torch.float32)
    queries, keys, values, rates = (x.transpose(1, 2).flatten(0, 1).to(working) for x in (q, k, v, rates[..., None]))
    m, lse = _read_earlier(queries, keys, values, rates, operand_dtype(q))
    own_weight = (default_scale(None, q) * (queries * keys).sum(-1, keepdim=True) - lse).sigmoid()
    y = torch.lerp(m, values - rates * m, own_weight)
    return y.unflatten(0, (batch, heads)).transpose(1, 2).to(q.dtype).contiguous()
