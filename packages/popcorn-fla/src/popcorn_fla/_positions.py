"""Rotary position embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_fla._backend import FLA, GRID_AXIS


def _rotate(x: Tensor, tables: Sequence[Tensor], inverse: bool) -> Tensor:
    from fla.modules.rotary.ops import rotary_embedding_fwdbwd

    tokens = dense(x.transpose(1, 2))
    # With a table for each batch entry, the batch becomes one long sequence.
    y = rotary_embedding_fwdbwd(tokens.view(-1, len(tables[0]), *tokens.shape[2:]), *tables, conjugate=inverse)
    return y.view(tokens.shape).transpose(1, 2)


def _rope_fwd(needs: Sequence[bool], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    half = q.shape[-1] // 2
    tables = [dense(table[..., :half]).view(-1, half) for table in torch.broadcast_tensors(cos, sin)]
    with device_of(q):
        return (_rotate(q, tables, inverse=False), _rotate(k, tables, inverse=False)), tables


def _rope_bwd(needs: Sequence[bool], grads: Sequence[Tensor], tables: Sequence[Tensor], *_: Any) -> Any:
    return [_rotate(grad, tables, inverse=True) if need else None for grad, need in zip(grads, needs, strict=False)]


_rope = differentiable(_rope_fwd, _rope_bwd)


@FLA.implements(
    "rope",
    Rule("needs tables in the dtype of q", lambda dtype, cos, sin: dtype == cos == sin),
    Rule("needs head_dim of at most 256", lambda head_dim: head_dim <= 256),
    Rule(
        f"needs at most {GRID_AXIS} batch entries and heads",
        lambda batch, q_heads, kv_heads: max(batch, q_heads, kv_heads) <= GRID_AXIS,
    ),
)
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rope(q, k, cos.detach(), sin.detach())
