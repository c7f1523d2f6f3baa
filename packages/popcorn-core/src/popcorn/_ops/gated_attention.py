"""Gated attention: causal softmax attention in which the tokens between a key and a query change what it reads."""

from collections.abc import Callable
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import LOG_GATE, MODERATE, NORMAL, RATE, UNIT, Scale, default_scale, positive, wide
from popcorn._ops._shapes import sequences
from popcorn._ops.attention import GROUPED_HEADS, KEYS, QUERIES, attend, distances, heads_first
from popcorn.spec import Float, MixedFloat, Size, Values
from popcorn.spec._contract import declare

Queries = Float[Tensor, "batch seq q_heads head_dim", QUERIES]
Keys = Float[Tensor, "batch seq kv_heads head_dim", KEYS]
Contents = Float[Tensor, "batch seq kv_heads head_dim", MODERATE]
Gates = MixedFloat[Tensor, "batch seq q_heads", LOG_GATE]
Outputs = Float[Tensor, "batch seq q_heads head_dim"]

RULES = [GROUPED_HEADS, positive("head_dim")]
_LENGTHS = [(1, 1), (2, 64), (2, 256), (4, 1024), (1, 4096)]
# References that carry their keys keep seq² · head_dim / 2 numbers for each head until backward.
_CARRIED_LENGTHS = [(1, 1), (2, 64), (2, 256), (1, 1024)]


def self_attention_flops(batch: int, seq: int, q_heads: int, head_dim: int) -> int:
    return 4 * batch * q_heads * seq * seq * head_dim


_CAUSAL = {"flops": lambda: 1 / 2}
_REMEMBERED = 16  # keys; the gates that the harness draws leave about a twentieth of a weight after so many


def gate_sums(g: Tensor) -> Tensor:
    """g_(j+1) + … + g_i at (i, j), for g of [..., seq]. A difference of running sums would lose small gates."""
    return g[..., None].expand(*g.shape, g.shape[-1]).tril(-1).cumsum(-2)


def _attend_causally(scores: Tensor, v: Tensor, sinks: Tensor | None = None, window: int | None = None) -> Tensor:
    behind = distances(v.shape[1], v.shape[1], v.device)
    hidden = behind < 0 if window is None else (behind < 0) | (behind >= window)
    y = attend(scores.masked_fill(hidden, -torch.inf), heads_first(v, scores.shape[1]), sinks)
    return y.transpose(1, 2).to(v.dtype).contiguous()


def _carried_scores(q: Tensor, k: Tensor, carry: Callable[..., Tensor], *controls: Tensor) -> Tensor:
    """⟨q_i, k_j⟩ after `keys = carry(keys, *controls_t)` for t = j + 1 … i, and 0 where j > i.

    Everything is heads first. The controls reach `carry` with a sequence axis of size 1.
    """
    (batch, heads, seq, dim), kv_heads = q.shape, k.shape[1]
    if seq == 0:  # nothing to compute, but the result must depend on the inputs
        return (q.sum(-1) + carry(k, *controls).sum())[..., None][..., :0]
    keys, rows = k[:, :, :0], []
    for query, key, *control in zip(*(x.split(1, 2) for x in (q, k, *controls)), strict=True):
        keys = torch.cat([carry(keys, *control), key], 2)
        row = query.reshape(batch, kv_heads, heads // max(1, kv_heads), dim) @ keys.mT
        rows.append(F.pad(wide(row).flatten(1, 2), (0, seq - keys.shape[2])))
    return torch.stack(rows, 2)


@declare(
    requires=RULES,
    shapes=sequences(
        {"q_heads": 8, "kv_heads": 8, "head_dim": 64},
        {"q_heads": 24, "kv_heads": 24, "head_dim": 64},
        {"q_heads": 16, "kv_heads": 4, "head_dim": 128},
        lengths=_LENGTHS,
    ),
    options=[{"g": torch.float32}],
    flops=self_attention_flops,
    needed={"flops": lambda seq: min(1 / 2, _REMEMBERED / max(1, seq))},
)
def forgetting_attn(q: Queries, k: Keys, v: Contents, g: Gates, softmax_scale: Scale = None) -> Outputs:
    """Causal attention with a forget gate for each token and query head.

        s_ij = c · ⟨q_i, k_j⟩ + g_(j+1) + … + g_i        y_i = Σ_(j ≤ i) softmax_j(s_ij) · v_j

    c is `softmax_scale`, or 1 / √head_dim, and does not scale the gates. The result has q's dtype.

    Source: Forgetting Transformer, https://arxiv.org/abs/2503.02130
    """
    queries, keys = (heads_first(x, q.shape[2]) for x in (q, k))
    scores = wide(queries @ keys.mT) * default_scale(softmax_scale, q)
    return _attend_causally(scores + gate_sums(g.to(scores.dtype).mT), v)


@declare(
    requires=[*RULES, positive("window_size")],
    shapes=[
        *sequences({"q_heads": 8, "kv_heads": 8, "head_dim": 64}, lengths=[*_CARRIED_LENGTHS, (1, 2048)]),
        *sequences({"q_heads": 16, "kv_heads": 4, "head_dim": 128}, lengths=_CARRIED_LENGTHS),
    ],
    options=[{"g": torch.float32}],
    flops=self_attention_flops,
    needed=_CAUSAL,
)
def wall_attn(
    q: Queries,
    k: Keys,
    v: Contents,
    g: MixedFloat[Tensor, "batch seq q_heads head_dim", LOG_GATE],
    g_scalar: Gates | None = None,
    sink_bias: MixedFloat[Tensor, "q_heads", NORMAL] | None = None,
    softmax_scale: Scale = None,
    window_size: Annotated[int | None, Size(256)] = None,
) -> Outputs:
    """Causal attention in which each channel of a key fades at its own rate.

        s_ij = c · ⟨q_i, k_j ⊙ e^(g_(j+1) + … + g_i)⟩ + g_scalar_(j+1) + … + g_scalar_i
        y_i = Σ_j e^(s_ij) · v_j / (e^sink_bias + Σ_j e^(s_ij))        over 0 ≤ i − j < window_size

    c is `softmax_scale`, or 1 / √head_dim. An argument that is None drops its term or limit. The result has
    q's dtype.

    Source: Wall Attention, https://github.com/tilde-research/wall-attention-release
    """
    queries, keys = (heads_first(x, q.shape[2]) for x in (q, k))
    decays = g.to(keys.dtype).transpose(1, 2).exp()
    scores = _carried_scores(queries, keys, torch.mul, decays) * default_scale(softmax_scale, q)
    if g_scalar is not None:
        scores = scores + gate_sums(g_scalar.to(scores.dtype).mT)
    return _attend_causally(scores, v, sink_bias, window_size)


REFLECTION = Values(
    "lies in [0, 2]", lambda z: 2 * z.sigmoid(), {"full reflections": lambda z: torch.where(z < -1, 0.0, 2.0)}
)


@declare(
    requires=RULES,
    shapes=[
        *sequences({"q_heads": 8, "kv_heads": 8, "head_dim": 64}, lengths=[*_CARRIED_LENGTHS, (1, 2048)]),
        *sequences({"q_heads": 16, "kv_heads": 4, "head_dim": 128}, lengths=[*_CARRIED_LENGTHS, (1, 2048)]),
    ],
    options=[{"w": torch.float32, "beta": torch.float32}],
    flops=self_attention_flops,
    needed=_CAUSAL,
)
def path_attn(
    q: Queries,
    k: Keys,
    v: Contents,
    w: MixedFloat[Tensor, "batch seq kv_heads head_dim", UNIT],
    beta: MixedFloat[Tensor, "batch seq kv_heads", REFLECTION],
    g: Gates | None = None,
    softmax_scale: Scale = None,
) -> Outputs:
    """Causal attention in which every token reflects the keys before it, in place of a position encoding.

        H_t = I − β_t · w_t w_tᵀ        s_ij = c · (⟨q_i, H_i ⋯ H_(j+1) k_j⟩ + g_(j+1) + … + g_i)
        y_i = Σ_(j ≤ i) softmax_j(s_ij) · v_j

    c is `softmax_scale`, or 1 / √head_dim; unlike in `forgetting_attn`, it scales the gates too. `w` is not
    normalized here. The result has q's dtype.

    Source: PaTH Attention, https://arxiv.org/abs/2505.16381
    """

    def reflect(keys: Tensor, w: Tensor, beta: Tensor) -> Tensor:
        return keys - (keys @ w.mT) @ (beta * w)

    working = wide(q).dtype
    queries, keys, w, beta = (x.to(working).transpose(1, 2) for x in (q, k, w, beta[..., None]))
    scores = _carried_scores(queries, keys, reflect, w, beta)
    if g is not None:
        scores = scores + gate_sums(g.to(working).mT)
    return _attend_causally(scores * default_scale(softmax_scale, q), v)


@declare(
    requires=[positive("head_dim")],
    shapes=sequences({"heads": 8, "head_dim": 64}, {"heads": 16, "head_dim": 128}, lengths=_LENGTHS),
    options=[{"beta": True}],
    flops=lambda batch, seq, heads, head_dim: 2 * self_attention_flops(batch, seq, heads, head_dim),
    needed={"flops": lambda: 3 / 8},  # causal, and its two steps share their scores
)
def deltaformer(
    q: Float[Tensor, "batch seq heads head_dim", QUERIES],
    k: Float[Tensor, "batch seq heads head_dim", KEYS],
    v: Float[Tensor, "batch seq heads head_dim", MODERATE],
    beta: MixedFloat[Tensor, "batch seq heads", RATE] | None = None,
) -> Float[Tensor, "batch seq heads head_dim"]:
    """Causal attention over values from which a delta rule has taken what earlier tokens already hold.

        s_ij = ⟨q_i, k_j⟩ / √head_dim        A_ij = softmax of s_ij over j < i
        u_i = v_i − β_i · Σ_(j < i) A_ij · u_j,    that is    u = (I + diag(β) · A)⁻¹ v
        y_i = Σ_(j ≤ i) softmax_j(s_ij) · u_j

    Without `beta`, β is 1. The result has q's dtype.

    Source: Understanding Transformer from the Perspective of Associative Memory, https://arxiv.org/abs/2505.19488
    """
    queries, keys, values = (wide(x).transpose(1, 2) for x in (q, k, v))
    scores = wide(queries @ keys.mT) * default_scale(None, q)
    later = distances(q.shape[1], q.shape[1], q.device) <= 0
    later[:1] = False  # keeps the first row finite; the solve reads nothing on or above the diagonal
    earlier = scores.masked_fill(later, -torch.inf).softmax(-1)
    if beta is not None:
        earlier = beta.to(scores.dtype).mT[..., None] * earlier
    u = torch.linalg.solve_triangular(earlier, values, upper=False, unitriangular=True)
    return _attend_causally(scores, u.transpose(1, 2)).to(q.dtype)
