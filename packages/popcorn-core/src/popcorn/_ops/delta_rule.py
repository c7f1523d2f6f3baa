"""Delta rules: causal mixers whose write depends on what the memory already holds."""

import torch
from torch import Tensor

from popcorn._ops._common import LOG_GATE, MODERATE, RATE, UNIT, Scale, default_scale, positive, share_heads, wide
from popcorn._ops._recurrence import PACKING, STATES, MatrixState, Offsets, outer, read, scan, starting_state
from popcorn._ops._shapes import sequences
from popcorn.spec import Float, MixedFloat, Rule
from popcorn.spec._contract import declare

Queries = Float[Tensor, "batch seq heads key_dim", MODERATE]
UnitKeys = Float[Tensor, "batch seq heads key_dim", UNIT]
Values = Float[Tensor, "batch seq v_heads value_dim", MODERATE]
Rates = MixedFloat[Tensor, "batch seq v_heads", RATE]

RULES = [
    Rule("v_heads must be a multiple of heads", lambda heads, v_heads: heads > 0 and v_heads % heads == 0),
    positive("key_dim"),
    *PACKING,
]
SHAPES = sequences(
    {"heads": 4, "key_dim": 64, "value_dim": 64},
    {"heads": 16, "v_heads": 32, "key_dim": 128, "value_dim": 128},
    {"heads": 4, "key_dim": 256, "value_dim": 256},
    lengths=[(1, 1), (64, 1), (2, 64), (4, 512), (1, 4096)],
)


@declare(
    requires=RULES,
    derived=STATES,
    twins={"v_heads": "heads"},
    shapes=SHAPES,
    # Models compute the gate in float32, and decode from a float32 state.
    options=[{"g": torch.float32}, {"g": torch.float32, "initial_state": torch.float32, "output_final_state": True}],
    flops=lambda batch, seq, v_heads, key_dim, value_dim: 6 * batch * seq * v_heads * key_dim * value_dim,
)
def gated_delta_rule(
    q: Queries,
    k: UnitKeys,
    v: Values,
    g: MixedFloat[Tensor, "batch seq v_heads", LOG_GATE],
    beta: Rates,
    softmax_scale: Scale = None,
    initial_state: MatrixState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The delta rule with one decay for each token and head.

        S′ = e^(g_t) · S_(t−1)        S_t = S′ + β_t · k_t (v_t − S′ᵀ k_t)ᵀ        o_t = c · S_tᵀ q_t

    c is `softmax_scale`, or 1 / √key_dim. Consecutive value heads share a key head. Returns o with the shape
    and dtype of v; with `output_final_state`, (o, S), where S is float32 [states, v_heads, key_dim, value_dim].

    Source: Gated Delta Networks, https://arxiv.org/abs/2412.06464
    """

    def step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        S = g.exp()[..., None, None] * S
        S = S + outer(k, beta[..., None] * (v - read(S, k)))
        return S, read(S, q)

    values = wide(v)
    heads = v.shape[2]
    tokens = [share_heads(x.to(values.dtype), heads) for x in (q, k, values, g, beta)]
    state = starting_state(initial_state, values, cu_seqlens, heads, k.shape[3], v.shape[3])
    o, state = scan(step, state, tokens, cu_seqlens)
    o = (default_scale(softmax_scale, q) * o).to(q.dtype)
    return (o, state) if output_final_state else o
