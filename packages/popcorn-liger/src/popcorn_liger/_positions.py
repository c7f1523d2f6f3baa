"""Rotary position embeddings."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, differentiable
from popcorn_liger._backend import LIGER


def _tokens_first(x: Tensor, positions: int) -> Tensor:
    """[batch, heads, seq, dim] as [any, positions, heads, dim]: a view wherever the strides allow."""
    x = x.transpose(1, 2)
    if x.stride(3) != 1 or x.stride(2) * x.shape[2] >= 2**31:  # the kernel finds a head with 32-bit arithmetic
        x = x.contiguous()
    return x if x.shape[1] == positions else x.reshape(1, positions, *x.shape[2:])


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> tuple[Tensor, ...]:
    # Liger's better-known rope kernel works in place, and rounds every product to the tables' dtype.
    from liger_kernel.ops.rope import _rope_strided

    batch, _, seq, head_dim = q.shape
    with device_of(q):
        rotated = _rope_strided(_tokens_first(q, len(cos)), _tokens_first(k, len(cos)), cos, sin, head_dim, 1, inverse)
    return tuple(x.view(batch, seq, -1, head_dim).transpose(1, 2) for x in rotated)


def _rope_fwd(needs: Sequence[bool], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    if cos.shape != sin.shape:
        cos, sin = (table.expand(len(q), -1, -1) for table in (cos, sin))
    cos, sin = cos.flatten(0, -2), sin.flatten(0, -2)  # a table for each batch entry makes them one long sequence
    return _rotate(q, k, cos, sin, inverse=False), (cos, sin)


def _rope_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    return _rotate(grads[0], grads[1], saved[0], saved[1], inverse=True)


_rope = differentiable(_rope_fwd, _rope_bwd)


@LIGER.implements(
    "rope",
    Rule("needs tables in the dtype of q", lambda dtype, cos, sin: dtype == cos == sin),
    Rule("needs fewer than 2³¹ tokens", lambda batch, seq: batch * seq < 2**31),
    Rule(
        "holds all heads of a token in one block, so needs at most 65536 channels in them",
        lambda q_heads, kv_heads, head_dim: max(q_heads, kv_heads) * head_dim <= 65536,
    ),
)
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rope(q, k, cos.detach(), sin.detach())
