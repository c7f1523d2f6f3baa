"""Softmax attention. Query head h reads key head ⌊h / (q_heads / kv_heads)⌋."""

from typing import Annotated

import torch
from torch import Tensor

from popcorn._ops._common import MODERATE, NORMAL, Scale, Softcap, default_scale, positive, share_heads, wide
from popcorn._ops._shapes import Shape
from popcorn.spec import Float, Mask, MixedFloat, Rule, Size, Values
from popcorn.spec._contract import declare


def _mask(z: Tensor, into: torch.dtype, hidden: Tensor) -> Tensor:
    return ~hidden if into == torch.bool else z.masked_fill(hidden, -torch.inf)


MASK = Values(
    "is true where a key is visible, or is added to the scores",
    lambda z, into: _mask(z, into, z < -0.5),
    {"hidden rows": lambda z, into: _mask(z, into, (z < -0.5) | (z[..., :1] < 0))},
)
# Opposite means make every score very negative, which overflows kernels that pad keys with zeros.
QUERIES = Values("", MODERATE.draw, {**MODERATE.hazards, "negative scores": lambda z: z + 4})
KEYS = Values("", MODERATE.draw, {**MODERATE.hazards, "negative scores": lambda z: z - 4})

GROUPED_HEADS = Rule(
    "q_heads must be a multiple of kv_heads", lambda q_heads, kv_heads: kv_heads > 0 and q_heads % kv_heads == 0
)
_MODELS = [(12, 12, 64), (32, 8, 64), (32, 8, 128), (8, 4, 256), (64, 8, 128)]
_LENGTHS = [(1, 1, 1024), (64, 1, 1024), (1, 1, 32768), (8, 128, 128), (4, 1024, 1024), (1, 4096, 4096)]
SHAPES: list[Shape] = [
    {"q_heads": h, "kv_heads": g, "head_dim": d, "batch": b, "seq": t, "kv_seq": s}
    for h, g, d in _MODELS
    for b, t, s in [*_LENGTHS, *[(1, 8192, 8192)] * (h <= 12)]
]


def heads_first(x: Tensor, heads: int) -> Tensor:
    """[batch, seq, some heads, dim] as wide [batch, heads, seq, dim]."""
    return share_heads(wide(x), heads).transpose(1, 2)


def distances(seq: int, kv_seq: int, device: torch.device) -> Tensor:
    """How far each key lies behind each query, with the last query level with the last key."""
    return torch.arange(kv_seq - seq, kv_seq, device=device)[:, None] - torch.arange(kv_seq, device=device)


def attend(scores: Tensor, values: Tensor, sinks: Tensor | None = None) -> Tensor:
    """softmax(scores) · values, heads first. A row of −∞ gives zero; a sink takes weight and has no value."""
    if sinks is not None:
        column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([scores, column], -1).softmax(-1)[..., :-1] @ values
    blind = scores.isneginf().all(-1, keepdim=True)
    return (scores.masked_fill(blind, 0).softmax(-1) @ values).masked_fill(blind, 0)


@declare(
    requires=[GROUPED_HEADS, positive("head_dim"), positive("window"), positive("softcap")],
    twins={"kv_seq": "seq", "value_dim": "head_dim"},
    shapes=SHAPES,
    options=[{"causal": True}, {}],
    flops=lambda batch, q_heads, seq, kv_seq, head_dim, value_dim: (
        2 * batch * q_heads * seq * kv_seq * (head_dim + value_dim)
    ),
)
def attn(
    q: Float[Tensor, "batch seq q_heads head_dim", QUERIES],
    k: Float[Tensor, "batch kv_seq kv_heads head_dim", KEYS],
    v: Float[Tensor, "batch kv_seq kv_heads value_dim", MODERATE],
    causal: bool = False,
    softmax_scale: Scale = None,
    mask: Mask[Tensor, "#batch #q_heads #seq kv_seq", MASK] | None = None,
    window: Annotated[int | None, Size(256)] = None,
    softcap: Softcap = None,
    sinks: MixedFloat[Tensor, "q_heads", NORMAL] | None = None,
) -> Float[Tensor, "batch seq q_heads value_dim"]:
    """Scaled dot-product attention with grouped heads.

        s_ij = softcap · tanh(c · ⟨q_i, k_j⟩ / softcap) + mask_ij,    c = softmax_scale or 1 / √head_dim
        y_i = Σ_j e^(s_ij) · v_j / (e^sink + Σ_j e^(s_ij))            over the keys j that i sees

    Query i stands at position p = i + kv_seq − seq, as a KV cache needs. With `causal` it sees j ≤ p, and
    with `window` only |p − j| < window. A query that sees nothing gives zero. The result has q's dtype.

    Source: Attention Is All You Need, https://arxiv.org/abs/1706.03762
    """
    queries, keys, values = (heads_first(x, q.shape[2]) for x in (q, k, v))
    scores = wide(queries @ keys.mT) * default_scale(softmax_scale, q)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    behind = distances(q.shape[1], k.shape[1], q.device)
    if causal:
        scores = scores.masked_fill(behind < 0, -torch.inf)
    if window is not None:
        scores = scores.masked_fill(behind.abs() >= window, -torch.inf)
    return attend(scores.to(queries.dtype), values, sinks).transpose(1, 2).to(q.dtype).contiguous()
