"""Rotary position embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_liger._backend import LIGER
from popcorn_liger._tensors import scratch

TABLES_LIKE_DATA = Rule("needs tables in the dtype of q", lambda dtype, cos, sin: dtype == cos == sin)
_PROGRAM_FOR_EACH_POSITION = Rule("needs fewer than 2³¹ tokens", lambda batch, seq: batch * seq < 2**31)
_HEADS_IN_ONE_BLOCK = Rule(
    "holds all heads of a token in one block, so needs at most 65536 channels in them",
    lambda q_heads, kv_heads, head_dim: max(q_heads, kv_heads) * head_dim <= 65536,
)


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


@LIGER.implements("rope", TABLES_LIKE_DATA, _PROGRAM_FOR_EACH_POSITION, _HEADS_IN_ONE_BLOCK)
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rope(q, k, cos.detach(), sin.detach())


def tokens_first_copy(x: Tensor) -> Tensor:
    """A copy of [batch, heads, seq, dim] in the memory order that the in-place kernels would copy it into."""
    return scratch(x.transpose(1, 2)).transpose(1, 2)


def _mrope_fwd(needs: Sequence[bool], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: Sequence[int]) -> Any:
    from liger_kernel.ops.qwen2vl_mrope import qwen2vl_mrope_forward

    cos, sin = (table.expand(3, len(q), -1, -1) for table in (cos, sin))  # the kernel doesn't broadcast them
    with device_of(q):
        q, k, cos, sin = qwen2vl_mrope_forward(tokens_first_copy(q), tokens_first_copy(k), cos, sin, sections)
    return (q, k), (cos, sin)


def _mrope_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    from liger_kernel.ops.qwen2vl_mrope import qwen2vl_mrope_backward

    return qwen2vl_mrope_backward(*map(tokens_first_copy, grads), *saved, constants[-1])


_mrope = differentiable(_mrope_fwd, _mrope_bwd)


@LIGER.implements(
    "qwen2vl_mrope",
    TABLES_LIKE_DATA,
    _HEADS_IN_ONE_BLOCK,
    Rule(
        "finds a table with 32-bit arithmetic, so needs fewer than 2³¹ elements in each",
        lambda batch, seq, head_dim: batch * seq * head_dim < 2**31,
    ),
)
def qwen2vl_mrope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: list[int]) -> tuple[Tensor, Tensor]:
    return _mrope(q, k, cos.detach(), sin.detach(), tuple(mrope_section))


def _complex_fwd(needs: Sequence[bool], q: Tensor, k: Tensor, freqs: Tensor, dtypes: Sequence[torch.dtype]) -> Any:
    from liger_kernel.ops.llama4_rope import llama4_rope_forward

    freqs, result = dense(freqs), dtypes[1]
    with device_of(q):
        return llama4_rope_forward(scratch(q, result), scratch(k, result), freqs), (freqs,)


def _complex_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    from liger_kernel.ops.llama4_rope import llama4_rope_forward

    given = constants[-1][0]
    return [grad.to(given) for grad in llama4_rope_forward(*map(scratch, grads), saved[0], imag_sign=-1.0)]


_complex = differentiable(_complex_fwd, _complex_bwd)


@LIGER.implements(
    "llama4_rope",
    _PROGRAM_FOR_EACH_POSITION,
    Rule("needs at most 65535 heads", lambda q_heads, kv_heads: max(q_heads, kv_heads) <= 65535),
    Rule("takes no float64 table", lambda freqs: freqs != torch.float64),
)
def llama4_rope(q: Tensor, k: Tensor, freqs: Tensor) -> tuple[Tensor, Tensor]:
    return _complex(q, k, freqs.detach(), (q.dtype, torch.promote_types(q.dtype, freqs.dtype)))


def _turn_halves(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Tensor:
    from liger_kernel.ops.rope import _rope_strided

    if x.stride(2) * x.shape[2] >= 2**31:
        x = x.contiguous()
    with device_of(x):  # the kernel insists on keys, so it turns one head twice
        return _rope_strided(x, x[:, :, :1], cos, sin, 2 * cos.shape[1], 1, inverse)[0]


def _halves_fwd(needs: Sequence[bool], x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return _turn_halves(x, cos, sin, inverse=False), (cos, sin)


def _halves_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    return (_turn_halves(grads[0], saved[0], saved[1], inverse=True),)


_halves = differentiable(_halves_fwd, _halves_bwd)


@LIGER.implements(
    "rotary_embedding",
    _PROGRAM_FOR_EACH_POSITION,
    Rule(
        "holds all heads of a token in one block, so needs at most 65536 channels in them",
        lambda heads, head_dim: heads * head_dim <= 65536,
    ),
    Rule(
        "pairs neighbouring channels only over the whole head",
        lambda interleaved, head_dim, pairs: not interleaved or head_dim == 2 * pairs,
    ),
)
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if not interleaved:
        return _halves(x, cos.detach(), sin.detach())
    freqs = torch.stack([cos.detach().float(), sin.detach().float()], -1)
    return _complex(x, x.detach()[:, :, :0], freqs, (x.dtype, x.dtype))[0]
