"""DeltaFormer: its triangular system is solved block by block, forwards for the values and backwards for gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn._autograd import differentiable
from popcorn._ops._common import default_scale, wide
from popcorn.impls._chunked._backend import CHUNKED
from popcorn.impls._chunked._chunks import without_autocast
from popcorn.impls._chunked._products import multiply, operand_dtype
from popcorn.impls._chunked._softmax import queries_per_block
from popcorn.impls._chunked.attention import attn


def _row_blocks(q: Tensor) -> list[slice]:
    """The first token reads nothing and is in no block."""
    lanes, seq, _ = q.shape
    step = min(256, queries_per_block(lanes, seq, q.device))  # a solve is slow next to a product
    return [slice(max(1, start), min(seq, start + step)) for start in range(0, seq * (seq > 1), step)]


def _weights(q: Tensor, k: Tensor, rows: slice) -> Tensor:
    """These rows of A, up to their last column."""
    scores = multiply(q[:, rows], k[:, : rows.stop].mT).mul_(default_scale(None, q))
    own = scores[..., rows]
    own.masked_fill_(torch.ones(own.shape[1:], dtype=torch.bool, device=q.device).triu_(), -torch.inf)
    return scores.softmax(-1)


def _fwd(needs: Sequence[bool], q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> tuple[Tensor, list[Tensor]]:
    """u = (I + diag(β) · A)⁻¹ v for [lanes, seq, ...]; q and k have the operands' dtype, and v and β are wide."""
    u, rounded = v.clone(), v.to(q.dtype, copy=True)
    with without_autocast(q.device):
        for rows in _row_blocks(q):
            weights = _weights(q, k, rows)
            rest = v[:, rows] - beta[:, rows] * multiply(
                weights[..., : rows.start].to(q.dtype), rounded[:, : rows.start]
            )
            own = beta[:, rows] * weights[..., rows]
            rounded[:, rows] = u[:, rows] = torch.linalg.solve_triangular(own, rest, upper=False, unitriangular=True)
    return u, [q, k, beta, rounded]


def _bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Any], *_: Any) -> list[Tensor]:
    """dv solves the transposed system, and the gradient of diag(β) · A is −dv · uᵀ."""
    q, k, beta, u = saved
    dv = grads[0].clone(memory_format=torch.contiguous_format)
    dq, dk, dbeta = torch.zeros_like(dv), torch.zeros_like(dv), torch.zeros_like(beta)
    with without_autocast(q.device):
        for rows in reversed(_row_blocks(q)):
            weights, seen = _weights(q, k, rows), slice(rows.stop)
            own = beta[:, rows] * weights[..., rows]
            dv[:, rows] = torch.linalg.solve_triangular(own.mT, dv[:, rows], upper=True, unitriangular=True)
            pull = dv[:, rows]
            earlier = weights[..., : rows.start].to(q.dtype)
            dv[:, : rows.start] -= multiply(earlier.mT, (beta[:, rows] * pull).to(q.dtype))
            shares = multiply((-pull).to(q.dtype), u[:, seen].mT).mul_(weights)
            dbeta[:, rows] = shares.sum(-1, keepdim=True)
            dscores = shares.addcmul_(weights, dbeta[:, rows], value=-1).mul_(beta[:, rows]).to(q.dtype)
            dq[:, rows] = multiply(dscores, k[:, seen])
            dk[:, seen] += multiply(dscores.mT, q[:, rows])
    scale = default_scale(None, q)
    return [dq.mul_(scale), dk.mul_(scale), dv, dbeta]


_corrected_values = differentiable(_fwd, _bwd)


@CHUNKED.implements("deltaformer")
def deltaformer(q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None = None) -> Tensor:
    batch, seq, heads, _ = q.shape
    dtype, values = operand_dtype(q), wide(v)
    rates = values.new_ones(batch, seq, heads, 1) if beta is None else beta.to(values.dtype)[..., None]
    lanes = (x.transpose(1, 2).flatten(0, 1) for x in (q.to(dtype), k.to(dtype), values, rates))
    return attn(q, k, _corrected_values(*lanes).unflatten(0, (batch, heads)).transpose(1, 2), causal=True)
