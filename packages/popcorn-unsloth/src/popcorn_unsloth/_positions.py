"""Rotary position embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_unsloth._backend import UNSLOTH
from popcorn_unsloth._library import unsloth


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """Unsloth's autograd classes work in place. Their launcher takes outputs of its own, and any strides."""
    each_its_own = len(cos) != q.shape[2]
    positions = torch.arange(len(cos), dtype=torch.int32, device=q.device) if each_its_own else None
    outputs = torch.empty_like(q), torch.empty_like(k)
    with device_of(q):
        unsloth("rope_embedding", "_rope_qk")(q, k, *outputs, cos, sin, positions, each_its_own, inverse, lambda f: f)
    return outputs


def _forward(needs: Sequence[bool], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return _rotate(q, k, cos, sin, inverse=False), (cos, sin)


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    return _rotate(grads[0], grads[1], saved[0], saved[1], inverse=True)


_rope = differentiable(_forward, _backward)


@UNSLOTH.implements(
    "rope",
    Rule("needs fewer than 2³¹ tokens", lambda batch, seq: batch * seq < 2**31),
    Rule("needs at most 65535 heads in all", lambda q_heads, kv_heads: q_heads + kv_heads <= 65535),
)
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(q.dtype, torch.promote_types(cos.dtype, sin.dtype))
    if cos.shape != sin.shape:
        cos, sin = torch.broadcast_tensors(cos, sin)
    tables = (dense(table.detach().to(dtype)).view(-1, q.shape[3]) for table in (cos, sin))
    return _rope(q.to(dtype), k.to(dtype), *tables)
