"""Rotary position embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_quack._backend import QUACK, aligned
from popcorn_quack._library import quack
from popcorn_quack._rows import matrix

_LIMITS = (
    *aligned("head_dim"),
    Rule("needs head_dim of at most 512", lambda head_dim: head_dim <= 512),
    Rule(
        "needs at most 65535 batch entries and 2¹⁹ tokens", lambda batch, seq: batch <= 65535 and batch * seq <= 2**19
    ),
)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool) -> Tensor:
    """x is [batch, seq, heads, head_dim], and stays where it is if its heads come first in memory."""
    x = dense(x.transpose(1, 2)).transpose(1, 2) if x.transpose(1, 2).is_contiguous() else dense(x)
    with device_of(x):
        return quack("rotary").apply_rotary(x, cos, sin, interleaved=interleaved, conjugate=inverse)


def _forward(needs: Sequence[bool], x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Any:
    return _rotate(x, cos, sin, interleaved, inverse=False), (cos, sin)


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    return (_rotate(grads[0], saved[0], saved[1], constants[-1], inverse=True),)


_rotary = differentiable(_forward, _backward)


def _tables(cos: Tensor, sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return matrix(cos.detach().to(dtype)), matrix(sin.detach().to(dtype))


@QUACK.implements("rotary_embedding", *_LIMITS, Rule("needs pairs divisible by 4", lambda pairs: pairs % 4 == 0))
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return _rotary(x, *_tables(cos, sin, torch.promote_types(cos.dtype, sin.dtype)), interleaved)


@QUACK.implements("rope", *_LIMITS)
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    (batch, _, seq, head_dim), dtype = q.shape, torch.promote_types(q.dtype, torch.promote_types(cos.dtype, sin.dtype))
    if cos.shape != sin.shape:
        cos, sin = torch.broadcast_tensors(cos, sin)
    cos, sin = (table[:, : head_dim // 2] for table in _tables(cos, sin, dtype))

    def rotated(x: Tensor) -> Tensor:
        # With a table for each batch entry, they become one long sequence.
        tokens = x.to(dtype).transpose(1, 2).reshape(-1, len(cos), x.shape[1], head_dim)
        return _rotary(tokens, cos, sin, False).view(batch, seq, -1, head_dim).transpose(1, 2)

    return rotated(q), rotated(k)


@QUACK.implements("llama4_rope", *_LIMITS)
def llama4_rope(q: Tensor, k: Tensor, freqs: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(q.dtype, freqs.dtype)
    tables = _tables(freqs[..., 0], freqs[..., 1], dtype)
    return _rotary(q.to(dtype), *tables, True), _rotary(k.to(dtype), *tables, True)
