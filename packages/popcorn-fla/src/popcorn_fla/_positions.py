"""Rotary position embeddings."""

from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import Rule, dense
from popcorn_fla._backend import FLA, at_most, on_grid_axis
from popcorn_fla._launch import Needs, Tensors, launcher

_LIMITS = (
    Rule("needs tables in the dtype of what they turn", lambda dtype, cos, sin: dtype == cos == sin),
    at_most(256, "head_dim"),
    on_grid_axis("batch"),
)


def _rotate(x: Tensor, tables: Tensors, inverse: bool) -> Tensor:
    from fla.modules.rotary.ops import rotary_embedding_fwdbwd

    tokens = dense(x.transpose(1, 2))
    # With a table for each batch entry, the batch becomes one long sequence.
    y = rotary_embedding_fwdbwd(tokens.view(-1, len(tables[0]), *tokens.shape[2:]), *tables, conjugate=inverse)
    return y.view(tokens.shape).transpose(1, 2)


def _rope_fwd(needs: Needs, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    half = q.shape[-1] // 2
    tables = [dense(table[..., :half]).view(-1, half) for table in torch.broadcast_tensors(cos, sin)]
    return (_rotate(q, tables, inverse=False), _rotate(k, tables, inverse=False)), tables


def _rope_bwd(needs: Needs, grads: Tensors, tables: Tensors, *_: Any) -> Any:
    return [_rotate(grad, tables, inverse=True) if need else None for grad, need in zip(grads, needs, strict=False)]


_rope = launcher(_rope_fwd, _rope_bwd, strided=True)


@FLA.implements("rope", *_LIMITS, on_grid_axis("q_heads"), on_grid_axis("kv_heads"))
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rope(q, k, cos.detach(), sin.detach())


def _rotary_fwd(needs: Needs, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Any:
    from fla.modules.rotary.ops import rotary_embedding_fwdbwd

    return rotary_embedding_fwdbwd(x, cos, sin, interleaved=interleaved), (cos, sin)


def _rotary_bwd(needs: Needs, grads: Tensors, tables: Tensors, *constants: Any) -> Any:
    from fla.modules.rotary.ops import rotary_embedding_fwdbwd

    return (rotary_embedding_fwdbwd(grads[0], *tables, interleaved=constants[-1], conjugate=True),)


_rotary = launcher(_rotary_fwd, _rotary_bwd)


@FLA.implements("rotary_embedding", *_LIMITS, on_grid_axis("heads"))
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return _rotary(x, cos.detach(), sin.detach(), interleaved)
