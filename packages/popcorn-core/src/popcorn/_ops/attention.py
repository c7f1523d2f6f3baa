"""Softmax attention. Query head h reads key head ⌊h / (q_heads / kv_heads)⌋."""

from itertools import accumulate, pairwise
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._lengths import between, zeroed_outside
from popcorn._ops._common import (
    MODERATE,
    NORMAL,
    Scale,
    Softcap,
    default_scale,
    packed_lengths,
    positive,
    share_heads,
    wide,
)
from popcorn._ops._needed import unpadded
from popcorn._ops._padding import ends_in, padded, starts_in
from popcorn._ops._shapes import Shape
from popcorn.spec import Float, Int, Mask, MixedFloat, Rule, Size, Tries, Values, offsets_into
from popcorn.spec._contract import declare


def _mask(z: Tensor, into: torch.dtype, hidden: Tensor) -> Tensor:
    return ~hidden if into == torch.bool else z.masked_fill(hidden, -torch.inf)


MASK = Values(
    "is true where a key is visible, or is added to the scores",
    lambda z, into: _mask(z, into, z < -0.5),
    {"hidden rows": lambda z, into: _mask(z, into, (z < -0.5) | (z[..., :1] < 0))},
)
# Opposite means put the scores near −110 at any head size, which overflows kernels that pad keys with zeros.
QUERIES = Values("", MODERATE.draw, {**MODERATE.hazards, "negative scores": lambda z: z + 20 / z.shape[-1] ** 0.25})
KEYS = Values("", MODERATE.draw, {**MODERATE.hazards, "negative scores": lambda z: z - 5.5 / z.shape[-1] ** 0.25})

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


def log_denominator(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """The logarithm of what `attend` divides by. A row of −∞ gives −∞ and no gradient."""
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)


def _keys_read(batch: int, seq: int, kv_seq: int, window: int | None, kv_starts: object, kv_ends: object) -> float:
    return min(unpadded(batch, kv_starts, kv_ends), (seq + window - 1) / max(1, kv_seq) if window else 1)


def _scores_left(
    batch: int, causal: bool, q_starts: object, q_ends: object, kv_starts: object, kv_ends: object
) -> float:
    """Causal queries that outnumber their keys see none."""
    return unpadded(batch, q_starts, q_ends) * unpadded(batch, kv_starts, kv_ends) ** (1 + causal)


def _pads_after(ends: Tensor | None, size: int) -> Tensor | int:
    return 0 if ends is None else size - ends[:, None, None, None]


@declare(
    requires=[GROUPED_HEADS, positive("head_dim"), positive("window"), positive("softcap")],
    twins={"kv_seq": "seq", "value_dim": "head_dim"},
    shapes=SHAPES,
    options=[{"causal": True}, {}],
    flops=lambda batch, q_heads, seq, kv_seq, head_dim, value_dim: (
        2 * batch * q_heads * seq * kv_seq * (head_dim + value_dim)
    ),
    needed={
        "q": lambda batch, q_starts, q_ends: unpadded(batch, q_starts, q_ends),
        "k": _keys_read,
        "v": _keys_read,
        "flops": _scores_left,
    },
)
def attn(
    q: Float[Tensor, "batch seq q_heads head_dim", padded(QUERIES, "q_starts", "q_ends")],
    k: Float[Tensor, "batch kv_seq kv_heads head_dim", padded(KEYS, "kv_starts", "kv_ends")],
    v: Float[Tensor, "batch kv_seq kv_heads value_dim", padded(MODERATE, "kv_starts", "kv_ends")],
    causal: bool = False,
    softmax_scale: Scale = None,
    mask: Mask[Tensor, "#batch #q_heads #seq kv_seq", MASK] | None = None,
    window: Annotated[int | None, Size(256)] = None,
    softcap: Softcap = None,
    sinks: MixedFloat[Tensor, "q_heads", NORMAL] | None = None,
    kv_starts: Int[Tensor, "batch", starts_in("kv_seq")] | None = None,
    kv_ends: Int[Tensor, "batch", ends_in("kv_seq")] | None = None,
    q_starts: Int[Tensor, "batch", starts_in("seq")] | None = None,
    q_ends: Int[Tensor, "batch", ends_in("seq")] | None = None,
    return_lse: bool = False,
) -> Float[Tensor, "batch seq q_heads value_dim"] | tuple[Tensor, Tensor]:
    """Scaled dot-product attention with grouped heads.

        s_ij = softcap · tanh(c · ⟨q_i, k_j⟩ / softcap) + mask_ij,    c = softmax_scale or 1 / √head_dim
        y_i = Σ_j e^(s_ij) · v_j / (e^sinks + Σ_j e^(s_ij))           over the keys j that i sees

    Query i stands at position p = i + kv_seq − seq, as a KV cache needs. With `causal` it sees j ≤ p, and
    with `window` only |p − j| < window. A query that sees nothing gives zero. `softcap`, `mask` and `sinks` drop
    out when they are None. The result is [batch, seq, q_heads, value_dim] in q's dtype.

    In a padded batch or a preallocated cache, row b has only the keys kv_starts_b ≤ j < kv_ends_b and the queries
    q_starts_b ≤ i < q_ends_b. Its last query is level with its last key: p = i + kv_ends_b − q_ends_b. So give both
    ends for a batch that is padded on the right, and `kv_ends` alone for a cache. Padding may hold anything, NaN
    included. It sees nothing, is seen by nothing and gets a gradient of zero.

    With `return_lse` the result is (y, lse), where lse_i = log(e^sinks + Σ_j e^(s_ij)) is float32
    [batch, seq, q_heads] and differentiable. It is −∞ for an empty sum. Attentions over disjoint sets of keys merge
    as Σ_n softmax_n(lse_n) · y_n, with the sinks given to one of them.

    Source: Attention Is All You Need, https://arxiv.org/abs/1706.03762
    """
    is_padded = kv_starts is not None or kv_ends is not None or q_starts is not None or q_ends is not None
    if is_padded:
        q = zeroed_outside(q, q_starts, q_ends)
        k, v = zeroed_outside(k, kv_starts, kv_ends), zeroed_outside(v, kv_starts, kv_ends)
    queries, keys, values = (heads_first(x, q.shape[2]) for x in (q, k, v))
    scores = wide(queries @ keys.mT) * default_scale(softmax_scale, q)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    behind = distances(q.shape[1], k.shape[1], q.device)
    if is_padded:
        real = between(q, q_starts, q_ends)[:, None, :, None] & between(k, kv_starts, kv_ends)[:, None, None, :]
        scores = scores.masked_fill(~real, -torch.inf)
        behind = behind + _pads_after(q_ends, q.shape[1]) - _pads_after(kv_ends, k.shape[1])
    if causal:
        scores = scores.masked_fill(behind < 0, -torch.inf)
    if window is not None:
        scores = scores.masked_fill(behind.abs() >= window, -torch.inf)
    y = attend(scores.to(queries.dtype), values, sinks).transpose(1, 2).to(q.dtype).contiguous()
    return (y, log_denominator(scores.to(queries.dtype), sinks).mT.contiguous()) if return_lse else y


def segments(name: str, offsets: Tensor, total: int) -> list[slice]:
    bounds = accumulate(packed_lengths(offsets, total, f"attn_varlen: {name}"), initial=0)
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def paired_segments(q: Tensor, k: Tensor, cu_seqlens: Tensor, cu_seqlens_k: Tensor | None) -> list[tuple[slice, slice]]:
    """Each sequence's queries and keys."""
    queries = segments("cu_seqlens", cu_seqlens, len(q))
    keys = queries if cu_seqlens_k is None else segments("cu_seqlens_k", cu_seqlens_k, len(k))
    return list(zip(queries, keys, strict=True))


@declare(
    requires=[
        GROUPED_HEADS,
        *map(positive, ("head_dim", "window", "softcap")),
        Rule("cu_seqlens needs at least two entries", lambda boundaries: boundaries >= 2),
        Rule(
            "without cu_seqlens_k, k and v must be as long as q",
            lambda cu_seqlens_k, total, kv_total: cu_seqlens_k is not None or total == kv_total,
        ),
    ],
    twins={"kv_total": "total", "value_dim": "head_dim"},
    shapes=[
        {"q_heads": h, "kv_heads": g, "head_dim": d, "boundaries": count + 1, "total": t, "kv_total": s}
        for h, g, d in [(12, 12, 64), (32, 8, 64), (32, 8, 128)]
        for count, t, s in [(2, 64, 64), (8, 1024, 1024), (4, 4096, 4096), (64, 16384, 16384), (16, 64, 16384)]
    ],
    options=[{"causal": True}, {}, {"causal": True, "cu_seqlens_k": True}],
    flops=lambda q_heads, total, kv_total, boundaries, head_dim, value_dim: (
        2 * q_heads * total * kv_total * (head_dim + value_dim) / max(1, boundaries - 1)
    ),
)
def attn_varlen(
    q: Float[Tensor, "total q_heads head_dim", QUERIES],
    k: Float[Tensor, "kv_total kv_heads head_dim", KEYS],
    v: Float[Tensor, "kv_total kv_heads value_dim", MODERATE],
    cu_seqlens: Int[Tensor, "boundaries", offsets_into("total")],
    causal: bool = False,
    softmax_scale: Scale = None,
    cu_seqlens_k: Int[Tensor, "boundaries", offsets_into("kv_total")] | None = None,
    window: Annotated[int | None, Size(256)] = None,
    softcap: Softcap = None,
    sinks: MixedFloat[Tensor, "q_heads", NORMAL] | None = None,
    return_lse: bool = False,
) -> Float[Tensor, "total q_heads value_dim"] | tuple[Tensor, Tensor]:
    """`attn` on sequences of different lengths, laid end to end.

        y[a_n : a_(n+1)] = attn(q[a_n : a_(n+1)], k[b_n : b_(n+1)], v[b_n : b_(n+1)], ...)

    a is `cu_seqlens`, and b is `cu_seqlens_k`, or a without it. A sequence may have no queries or no keys.
    In each one the last query is level with the last key, which `causal` and `window` go by. The result
    has q's dtype. With `return_lse` it is (y, lse), and lse is float32 [total, q_heads].

    Source: FlashAttention, https://arxiv.org/abs/2205.14135
    """
    if return_lse:
        pairs = [
            attn(
                q[None, a], k[None, b], v[None, b], causal, softmax_scale, None, window, softcap, sinks, return_lse=True
            )
            for a, b in paired_segments(q, k, cu_seqlens, cu_seqlens_k)
        ]
        return torch.cat([y[0] for y, _ in pairs]), torch.cat([lse[0] for _, lse in pairs])
    outputs = [
        attn(q[None, own], k[None, seen], v[None, seen], causal, softmax_scale, None, window, softcap, sinks)[0]
        for own, seen in paired_segments(q, k, cu_seqlens, cu_seqlens_k)
    ]
    return torch.cat(outputs)


SCORES = Values("lies far above −1e9", lambda z: 2 * z, {"large": lambda z: 30 * z, "shifted": lambda z: z - 40})
FILTERS = Values("", lambda z: z / max(1, z.shape[1:].numel()) ** 0.5)


@declare(
    requires=[
        *map(positive, ("heads", "out_heads", "kernel_size")),
        Rule("padding must not be negative", lambda padding: padding >= 0),
        Rule(
            "the kernel must fit into the padded scores",
            lambda kernel_size, seq, padding: kernel_size <= seq + 2 * padding,
        ),
    ],
    shapes=[
        {"heads": heads, "out_heads": heads, "kernel_size": size, "batch": batch, "seq": seq}
        for heads, size in [(4, 3), (16, 5)]
        for batch, seq in [(1, 16), (2, 128), (4, 512), (1, 2048)]
    ],
    options=[{"bias": True, "padding": 2}, {}],
    flops=lambda batch, heads, out_heads, seq, kernel_size: 2 * batch * heads * out_heads * (seq * kernel_size) ** 2,
)
def multi_token_attention(
    scores: Float[Tensor, "batch heads seq seq", SCORES],
    weight: MixedFloat[Tensor, "out_heads heads kernel_size kernel_size", FILTERS],
    bias: MixedFloat[Tensor, "out_heads", NORMAL] | None = None,
    padding: Annotated[int, Tries(2, 1, 5, apart=(0,))] = 0,
    sparse: Literal[False] = False,
) -> Tensor:
    """Causal attention maps, mixed across heads and across nearby queries and keys by a convolution.

        P_a = softmax_j(scores_a, with −1e9 where j > i), and 0 outside the map
        y_oij = bias_o + Σ_a Σ_m Σ_n weight_oamn · P_a,(i + m − padding),(j + n − padding)    for j ≤ i, else 0

    P is rounded to the dtype of `scores`, which the result has too. The result is [batch, out_heads, n, n]
    with n = seq + 2 · padding − kernel_size + 1, and its rows are not normalized again. Row i reads the rows
    up to i + kernel_size − 1 − padding, so it ignores later queries only if padding ≥ kernel_size − 1.
    `sparse`, which would ask for sparsemax in place of softmax, can only be False.

    Source: Multi-Token Attention, https://arxiv.org/abs/2504.00927
    """
    z = wide(scores)
    maps = z.masked_fill(distances(z.shape[2], z.shape[3], z.device) < 0, -1e9).softmax(-1).to(scores.dtype)
    padded = F.pad(wide(maps), [padding] * 4)
    mixed = F.conv2d(padded, weight.to(z.dtype), None if bias is None else bias.to(z.dtype))
    return mixed.tril().to(scores.dtype).contiguous()
