"""Delta rules: causal mixers whose write depends on what the memory already holds."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from popcorn._ops._common import LOG_GATE, MODERATE, RATE, UNIT, Scale, default_scale, positive, share_heads, wide
from popcorn._ops._recurrence import PACKING, STATES, MatrixState, Offsets, Step, outer, read, scan, starting_state
from popcorn._ops._shapes import sequences
from popcorn.spec import Float, MixedFloat, Rule, Size
from popcorn.spec._contract import declare

Queries = Float[Tensor, "batch seq heads key_dim", MODERATE]
UnitKeys = Float[Tensor, "batch seq heads key_dim", UNIT]
Values = Float[Tensor, "batch seq v_heads value_dim", MODERATE]
Rates = MixedFloat[Tensor, "batch seq v_heads", RATE]
Gates = MixedFloat[Tensor, "batch seq v_heads", LOG_GATE]
ChannelGates = MixedFloat[Tensor, "batch seq v_heads key_dim", LOG_GATE]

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


def delta_spec(**usual: Any) -> dict[str, Any]:
    """What the delta rules' declarations share. Models pass `usual`, and decode from a float32 state."""
    return {
        "requires": RULES,
        "derived": STATES,
        "twins": {"v_heads": "heads"},
        "shapes": SHAPES,
        "options": [usual, {**usual, "initial_state": torch.float32, "output_final_state": True}],
        "flops": lambda batch, seq, v_heads, key_dim, value_dim: 6 * batch * seq * v_heads * key_dim * value_dim,
    }


@declare(**delta_spec(g=torch.float32))
def gated_delta_rule(
    q: Queries,
    k: UnitKeys,
    v: Values,
    g: Gates,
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


def scan_memory(
    step: Step, tokens: Sequence[Tensor], scale: float, initial_state: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`scan` over a key_dim × value_dim state in working precision, with scaled outputs. Tokens start with q, k, v."""
    q, k, v, *others = tokens
    values, heads = wide(v), v.shape[2]
    state = starting_state(initial_state, values, cu_seqlens, heads, q.shape[-1], v.shape[-1])
    o, state = scan(step, state, [share_heads(x.to(values.dtype), heads) for x in (q, k, values, *others)], cu_seqlens)
    return (scale * o).to(v.dtype), state


def delta_write(S: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> Tensor:
    """S + β · k (v − Sᵀk)ᵀ"""
    return S + outer(k, beta[..., None] * (v - read(S, k)))


@declare(**delta_spec())
def delta_rule(
    q: Queries,
    k: UnitKeys,
    v: Values,
    beta: Rates,
    softmax_scale: Scale = None,
    initial_state: MatrixState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Linear attention that moves what is stored under a key towards the new value.

        S_t = S_(t−1) + β_t · k_t (v_t − S_(t−1)ᵀ k_t)ᵀ        o_t = c · S_tᵀ q_t

    Keys are not normalised here, and the state can grow without bound where β · ‖k‖² is above 2. The scale c, the
    sharing of heads and the results are those of `gated_delta_rule`.

    Source: Linear Transformers Are Secretly Fast Weight Programmers, https://arxiv.org/abs/2102.11174
    """

    def step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        S = delta_write(S, k, v, beta)
        return S, read(S, q)

    o, state = scan_memory(step, [q, k, v, beta], default_scale(softmax_scale, q), initial_state, cu_seqlens)
    return (o, state) if output_final_state else o


@declare(
    **delta_spec(g=torch.float32, num_householder=2)
    | {
        "requires": [*RULES, positive("num_householder")],
        "shapes": sequences(
            {"heads": 4, "key_dim": 64, "value_dim": 64, "num_householder": 2},
            {"heads": 8, "key_dim": 128, "value_dim": 128, "num_householder": (1, 2, 3)},
            lengths=[(1, 1), (64, 1), (2, 64), (4, 512), (1, 4096)],
        ),
        "flops": lambda batch, seq, v_heads, key_dim, value_dim, num_householder: (
            (2 + 4 * num_householder) * batch * seq * v_heads * key_dim * value_dim
        ),
    }
)
def gated_delta_product(
    q: Queries,
    k: Float[Tensor, "batch seq*num_householder heads key_dim", UNIT],
    v: Float[Tensor, "batch seq*num_householder v_heads value_dim", MODERATE],
    g: Gates,
    beta: MixedFloat[Tensor, "batch seq*num_householder v_heads", RATE],
    num_householder: Annotated[int, Size(2)] = 1,
    softmax_scale: Scale = None,
    initial_state: MatrixState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The gated delta rule with several writes for each token.

        S ← e^(g_t) · S
        S ← S + β_i · k_i (v_i − Sᵀ k_i)ᵀ        for i = t·n, …, t·n + n − 1 in turn
        o_t = c · Sᵀ q_t

    n is `num_householder`, so k, v and β have n consecutive entries for each token; `cu_seqlens` counts tokens.
    Returns o as [batch, seq, v_heads, value_dim]. Everything else is as in `gated_delta_rule`, which is n = 1.

    Source: DeltaProduct, https://arxiv.org/abs/2502.10297
    """

    def step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        S = g.exp()[..., None, None] * S
        for write in zip(k.unbind(2), v.unbind(2), beta.unbind(2), strict=True):
            S = delta_write(S, *write)
        return S, read(S, q)

    k, v, beta = (x.unflatten(1, (q.shape[1], num_householder)).transpose(2, 3) for x in (k, v, beta))
    o, state = scan_memory(step, [q, k, v, g, beta], default_scale(softmax_scale, q), initial_state, cu_seqlens)
    return (o, state) if output_final_state else o


@declare(**delta_spec(gv=torch.float32))
def gated_oja_rule(
    q: Queries,
    k: UnitKeys,
    v: Float[Tensor, "batch seq v_heads value_dim", UNIT],
    gv: MixedFloat[Tensor, "batch seq v_heads value_dim", LOG_GATE],
    beta: Rates,
    softmax_scale: Scale = None,
    initial_state: MatrixState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Oja's rule: the memory learns to recall the key from the value, and each value channel has its own decay.

        S′ = S_(t−1) Diag(e^(gv_t))        S_t = S′ + β_t · (k_t − S′ v_t) v_tᵀ        o_t = c · S_tᵀ q_t

    Here it is the values that need unit length to keep the state bounded. The scale c, the sharing of heads and
    the results are those of `gated_delta_rule`.

    Source: Simplified neuron model as a principal component analyzer, https://doi.org/10.1007/BF00275687
    """

    def step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, gv: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        S = S * gv.exp()[..., None, :]
        S = S + outer(beta[..., None] * (k - read(S.mT, v)), v)
        return S, read(S, q)

    o, state = scan_memory(step, [q, k, v, gv, beta], default_scale(softmax_scale, q), initial_state, cu_seqlens)
    return (o, state) if output_final_state else o


@declare(**delta_spec(g=torch.float32))
def comba(
    q: Queries,
    k: UnitKeys,
    v: Values,
    p: UnitKeys,
    g: Gates,
    beta: Rates,
    softmax_scale: Scale = None,
    initial_state: MatrixState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """A gated delta rule that measures its error with a second key, and before the decay.

        S_t = e^(g_t) · S_(t−1) + β_t · k_t (v_t − S_(t−1)ᵀ p_t)ᵀ        o_t = c · S_tᵀ q_t

    p may be shorter than 1, and p = e^g · k gives `gated_delta_rule`, whose scale c, sharing of heads and results
    this op has too. The caller applies the paper's correction to q.

    Source: Comba, https://arxiv.org/abs/2506.02475
    """

    def step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, p: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        S = g.exp()[..., None, None] * S + outer(k, beta[..., None] * (v - read(S, p)))
        return S, read(S, q)

    o, state = scan_memory(step, [q, k, v, p, g, beta], default_scale(softmax_scale, q), initial_state, cu_seqlens)
    return (o, state) if output_final_state else o
