"""Rotary position embeddings.

TE takes angles and finds their cosines itself. A table entry is an angle and a length, which YaRN for one makes
greater than 1, so the adapters rotate by the first and then scale by the second.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_te._backend import TE
from popcorn_te._library import extension

_BATCH = Rule("needs at most 65535 batch entries", lambda batch: batch <= 65535)
_HEAD = Rule(
    "holds a token's angles in shared memory, so needs head_dim of at most 4096", lambda head_dim: head_dim <= 4096
)
_COUNTED = Rule(
    "needs fewer than 2³¹ elements",
    lambda batch, seq, q_heads, kv_heads, head_dim: batch * seq * max(q_heads, kv_heads) * head_dim < 2**31,
)


def _launch(kernel: Any, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    with device_of(x):
        return kernel(dense(x), angles, None, extension().NVTE_QKV_Format.NVTE_BSHD, interleaved, None, 1, 0)


def _forward(needs: Sequence[bool], x: Tensor, angles: Tensor, interleaved: bool) -> Any:
    return _launch(extension().fused_rope_forward, x, angles, interleaved), (angles,)


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    return (_launch(extension().fused_rope_backward, grads[0], saved[0], constants[-1]),)


_turn = differentiable(_forward, _backward)


def _polar(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Angles of [positions, 1, 1, channels] and lengths of [positions, 1, channels], from tables of two axes."""
    cos, sin = cos.detach().float(), sin.detach().float()
    return dense(sin.atan2(cos))[:, None, None], sin.hypot(cos)[:, None]


def _rotated(x: Tensor, angles: Tensor, lengths: Tensor, interleaved: bool) -> Tensor:
    return _turn(x, angles, interleaved) * lengths.to(x.dtype)


@TE.implements("rope", _BATCH, _HEAD, _COUNTED)
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    (batch, _, seq, head_dim), dtype = q.shape, torch.promote_types(q.dtype, torch.promote_types(cos.dtype, sin.dtype))
    angles, lengths = _polar(*(table.reshape(-1, head_dim) for table in torch.broadcast_tensors(cos, sin)))

    def rotated(x: Tensor) -> Tensor:
        # With a table for each batch entry, they become one long sequence.
        tokens = x.to(dtype).transpose(1, 2).reshape(-1, len(angles), x.shape[1], head_dim)
        return _rotated(tokens, angles, lengths, False).view(batch, seq, -1, head_dim).transpose(1, 2)

    return rotated(q), rotated(k)


@TE.implements(
    "rotary_embedding",
    _BATCH,
    _HEAD,
    Rule("needs fewer than 2³¹ elements", lambda batch, seq, heads, head_dim: batch * seq * heads * head_dim < 2**31),
)
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    angles, lengths = _polar(*(t.repeat_interleave(2, 1) if interleaved else t.repeat(1, 2) for t in (cos, sin)))
    lengths = torch.nn.functional.pad(lengths, (0, x.shape[3] - lengths.shape[2]), value=1.0)
    return _rotated(x, angles, lengths, bool(interleaved))


@TE.implements("llama4_rope", _BATCH, _HEAD, _COUNTED)
def llama4_rope(q: Tensor, k: Tensor, freqs: Tensor) -> tuple[Tensor, Tensor]:
    dtype, tables = torch.promote_types(q.dtype, freqs.dtype), _polar(*freqs.repeat_interleave(2, 1).unbind(2))
    return _rotated(q.to(dtype), *tables, True), _rotated(k.to(dtype), *tables, True)
