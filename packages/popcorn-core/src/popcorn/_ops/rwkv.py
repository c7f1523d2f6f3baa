"""RWKV: the time mixing of versions 4 and 6, and the per-token pieces. Version 7's time mixing is `rwkv7`."""

import torch
from torch import Tensor

from popcorn._ops._common import MODERATE, NORMAL, RATE, Scale, default_scale, wide
from popcorn._ops._projection import INPUT_FIRST
from popcorn._ops._recurrence import PACKING, STATES, Offsets, each_sequence, outer, read, scan, starting_state
from popcorn._ops._sequences import (
    CHANNEL_SHAPES,
    HEAD_RULES,
    HeadValues,
    KeyGates,
    Keys,
    Memory,
    Result,
    at_lengths,
    finish,
    memory_flops,
    training_and_decoding,
)
from popcorn.spec import Float, MixedFloat, Values
from popcorn.spec._contract import declare
from popcorn.spec._values import LONG_MEMORY


def _running_sums(z: Tensor) -> Tensor:
    z[:, 1] = z[:, 1].exp()
    return z


def _no_history(z: Tensor, into: torch.dtype) -> Tensor:
    z[:, :2], z[:, 2] = 0, max(-1e30, torch.finfo(into).min)
    return z


LOG_RATE = Values(
    "is the logarithm of a decay rate",
    lambda z: z - 1,
    {"strong decay": lambda z: 3 * z + 2, "weak decay": lambda z: z - 8, LONG_MEMORY: lambda z: torch.full_like(z, -7)},
)
EXPONENTS = Values("", lambda z: z, {"large": lambda z: 40 * z, "shifted": lambda z: z - 120})
RUNNING_SUMS = Values("holds (n, d, m) with d > 0, or is empty", _running_sums, {"no history": _no_history})


Tokens = Float[Tensor, "batch seq hidden", MODERATE]
HeadTokens = Float[Tensor, "batch seq heads head_dim", MODERATE]
Mix = MixedFloat[Tensor, "1 1 hidden", NORMAL]


@declare(requires=PACKING, derived=STATES, shapes=CHANNEL_SHAPES)
def rwkv4(
    w: MixedFloat[Tensor, "hidden", LOG_RATE],
    u: MixedFloat[Tensor, "hidden", NORMAL],
    k: Float[Tensor, "batch seq hidden", EXPONENTS],
    v: Tokens,
    state: MixedFloat[Tensor, "states 3 1 hidden", RUNNING_SUMS],
    cu_seqlens: Offsets | None = None,
) -> tuple[Tensor, Tensor]:
    """RWKV-4's time mixing: in each channel, a mean of the values so far, weighted by e^k and decayed.

        o_t = (N + e^(u + k_t) v_t) / (D + e^(u + k_t))
        N ← e^(−e^w) N + e^(k_t) v_t        D ← e^(−e^w) D + e^(k_t)        m ← max(m − e^w, k_t)

    The state holds (n, d, m) with N = n · e^m and D = d · e^m, so that nothing overflows. A fresh one is
    (0, 0, −10³⁰). Returns (o, state), with the shapes of v and `state`, both in the dtype of k.

    Source: RWKV: Reinventing RNNs for the Transformer Era, https://arxiv.org/abs/2305.13048
    """

    def step(state: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        n, d, m = state.unbind(1)
        past, present, _ = shares(m, bonus + k)
        o = (past * n + present * v) / (past * d + present)
        past, present, m = shares(m - rate, k)
        return torch.stack([past * n + present * v, past * d + present, m], 1), o

    def shares(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        top = torch.maximum(a, b)
        return (a - top).exp(), (b - top).exp(), top

    keys = wide(k)
    rate, bonus = w.to(keys.dtype).exp(), u.to(keys.dtype)
    o, last = scan(step, state[:, :, 0].to(keys.dtype), [keys, wide(v)], cu_seqlens)
    return o.to(k.dtype), last[:, :, None].to(k.dtype).contiguous()


@declare(
    requires=HEAD_RULES,
    derived=STATES,
    shapes=at_lengths(*({"heads": h, "key_dim": 64, "value_dim": 64} for h in (4, 32, 64))),
    options=training_and_decoding(),
    flops=memory_flops,
)
def rwkv6(
    r: Keys,
    k: Keys,
    v: HeadValues,
    w: KeyGates,
    u: MixedFloat[Tensor, "heads key_dim", NORMAL],
    softmax_scale: Scale = None,
    initial_state: Memory | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """RWKV-6's time mixing: gated linear attention that reads before it writes, with a bonus for the current token.

        o_t = c · (S_(t−1)ᵀ r_t + ⟨r_t, u ⊙ k_t⟩ v_t)        S_t = Diag(e^(w_t)) S_(t−1) + k_t v_tᵀ

    c is `softmax_scale`, or 1 / √key_dim. Returns o with the shape and dtype of v; with `output_final_state`,
    (o, S), where S is float32 [states, heads, key_dim, value_dim].

    Source: Eagle and Finch, https://arxiv.org/abs/2404.05892
    """

    def step(S: Tensor, r: Tensor, k: Tensor, v: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        return w.exp()[..., None] * S + outer(k, v), read(S, r)

    values = wide(v)
    state = starting_state(initial_state, values, cu_seqlens, *k.shape[2:], v.shape[3])
    past, state = scan(step, state, [wide(r), wide(k), values, w.to(values.dtype)], cu_seqlens)
    o = past + current_token(r, k, u, values)
    return finish(default_scale(softmax_scale, r) * o, r, state, output_final_state)


def current_token(r: Tensor, k: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """⟨r, u ⊙ k⟩ v in the working precision."""
    v = wide(v)
    return (wide(r) * u.to(v.dtype) * wide(k)).sum(-1, keepdim=True) * v


def _previous(x: Tensor, first: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """The token before each one, starting with `first`, and each sequence's last token."""

    def run(first: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        joined = torch.cat([first[:, None], x], 1)
        return joined[:, :-1], joined[:, -1].clone(memory_format=torch.contiguous_format)

    return each_sequence(run, first, [x], cu_seqlens)


@declare(
    requires=PACKING,
    derived=STATES,
    shapes=CHANNEL_SHAPES,
    options=[{}, {"initial_state": True, "output_final_state": True}],
    backward_elements=lambda batch, seq, hidden: 2 * batch * seq * hidden,
)
def token_shift(
    x: Float[Tensor, "batch seq hidden"],
    initial_state: Float[Tensor, "states hidden"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """The step from each token back to the one before it.

        y_t = x_(t−1) − x_t

    Before the first token comes `initial_state`, or zero. Returns y with the shape and dtype of x; with
    `output_final_state`, (y, state), where the state is the last token, [states, hidden] in the dtype of x.

    Source: RWKV: Reinventing RNNs for the Transformer Era, https://arxiv.org/abs/2305.13048
    """
    previous, last = _previous(x, starting_state(initial_state, x, cu_seqlens, x.shape[2]), cu_seqlens)
    return finish(previous - x, x, last, output_final_state)


@declare(shapes=CHANNEL_SHAPES, options=[{"xg": True}, {}])
def rwkv7_addcmul(
    hidden_states: Tokens, delta: Tokens, xr: Mix, xw: Mix, xk: Mix, xv: Mix, xa: Mix, xg: Mix | None = None
) -> tuple[Tensor | None, ...]:
    """RWKV-7's six blends of each token with its `token_shift`.

        y_μ = hidden_states + delta ⊙ μ        for μ = xr, xw, xk, xv, xa, xg

    Returns the six in that order, each with the shape of `hidden_states` and the promoted dtype of its operands.
    The last is None without `xg`.

    Source: RWKV-7 "Goose", https://arxiv.org/abs/2503.14456
    """
    return tuple(None if mix is None else torch.addcmul(hidden_states, delta, mix) for mix in (xr, xw, xk, xv, xa, xg))


@declare(
    requires=PACKING,
    derived=STATES,
    shapes=at_lengths(*({"hidden": n, "intermediate": 4 * n} for n in (256, 2048, 4096))),
    flops=lambda batch, seq, hidden, intermediate: 4 * batch * seq * hidden * intermediate,
)
def rwkv7_channel_mixing(
    x: Tokens,
    x_prev: Float[Tensor, "states hidden", MODERATE],
    x_k: Float[Tensor, "hidden", RATE],
    key_weight: Float[Tensor, "hidden intermediate", INPUT_FIRST],
    value_weight: Float[Tensor, "intermediate hidden", INPUT_FIRST],
    cu_seqlens: Offsets | None = None,
) -> tuple[Tensor, Tensor]:
    """RWKV-7's feed-forward layer, on a blend of each token with the one before it.

        m_t = x_t + (x_(t−1) − x_t) ⊙ x_k        y_t = relu(m_t · key_weight)² · value_weight

    `x_prev` comes before the first token. Both weights are [input, output], and nothing is widened. Returns y,
    shaped like x, and the last token of each sequence, which is the next call's `x_prev`.

    Source: RWKV-7 "Goose", https://arxiv.org/abs/2503.14456
    """
    previous, last = _previous(x, x_prev, cu_seqlens)
    return ((x + (previous - x) * x_k) @ key_weight).relu().square() @ value_weight, last


@declare(shapes=at_lengths(*({"heads": h, "head_dim": 64} for h in (4, 32, 64))))
def rwkv7_gate_output(
    o: HeadTokens,
    r: HeadTokens,
    k: HeadTokens,
    r_k: MixedFloat[Tensor, "heads head_dim", NORMAL],
    v: HeadTokens,
    g: HeadTokens,
) -> HeadTokens:
    """RWKV-7's bonus for the current token, and its output gate.

        y = (o + ⟨r, r_k ⊙ k⟩ v) ⊙ g

    The inner product is over each head, and g has no activation. The result has the shape and dtype of o.

    Source: RWKV-7 "Goose", https://arxiv.org/abs/2503.14456
    """
    return ((wide(o) + current_token(r, k, r_k, v)) * wide(g)).to(o.dtype)


@declare(shapes=CHANNEL_SHAPES)
def rwkv7_k_update(k: Tokens, a: Tokens, ka: MixedFloat[Tensor, "hidden", NORMAL]) -> Tokens:
    """RWKV-7's replacement key, which moves from k towards k ⊙ a.

        y = k ⊙ (1 + (a − 1) ⊙ ka)

    The result has the shape and dtype of k.

    Source: RWKV-7 "Goose", https://arxiv.org/abs/2503.14456
    """
    return (wide(k) * (1 + (wide(a) - 1) * wide(ka))).to(k.dtype)
