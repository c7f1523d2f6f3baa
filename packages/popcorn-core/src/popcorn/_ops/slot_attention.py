"""Slot attention: softmax attention over a fixed number of slots that summarize the past."""

import torch
from torch import Tensor

from popcorn._ops._common import LOG_GATE, MODERATE, NORMAL, Scale, default_scale, positive, wide
from popcorn._ops._recurrence import STATES, Offsets, outer, scan, starting_state
from popcorn._ops._sequences import HEAD_RULES, HeadValues, Keys, Result, at_lengths, finish, training_and_decoding
from popcorn._ops.attention import GROUPED_HEADS
from popcorn.spec import Float, MixedFloat, Values
from popcorn.spec._contract import declare

# A slot that is first written with a low logit and later with a high one overflows a plain running sum.
SLOT_LOGITS = Values("", lambda z: z, {"large": lambda z: 40 * z, "shifted": lambda z: z - 120})
AVERAGES = Values(
    "has a count of tokens in its first column",
    lambda z: torch.cat([(9 * z[..., :1]).abs().round() + 1, z[..., 1:]], -1),
)

_MODELS = [(4, 64, 64), (4, 256, 64), (16, 128, 32)]


def read_slots(slots: Tensor, q: Tensor) -> Tensor:
    """Attention of scaled queries [..., queries, key_dim] over rows [..., slots, key_dim + value_dim]."""
    keys, values = slots.split([q.shape[-1], slots.shape[-1] - q.shape[-1]], -1)
    return wide(q @ keys.mT).softmax(-1) @ values


@declare(
    requires=[GROUPED_HEADS, positive("slots"), *HEAD_RULES],
    derived=STATES,
    shapes=at_lengths(
        *({"q_heads": h, "kv_heads": h, "key_dim": d, "value_dim": d, "slots": m} for h, d, m in _MODELS)
    ),
    options=training_and_decoding(),
    flops=lambda batch, seq, q_heads, slots, key_dim, value_dim: (
        4 * batch * seq * q_heads * slots * (key_dim + value_dim)
    ),
)
def gsa(
    q: Float[Tensor, "batch seq q_heads key_dim", MODERATE],
    k: Float[Tensor, "batch seq kv_heads key_dim", MODERATE],
    v: Float[Tensor, "batch seq kv_heads value_dim", MODERATE],
    s: Float[Tensor, "batch seq kv_heads slots", NORMAL],
    g: MixedFloat[Tensor, "batch seq kv_heads slots", LOG_GATE],
    softmax_scale: Scale = None,
    initial_state: MixedFloat[Tensor, "states kv_heads slots key_dim+value_dim", NORMAL] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """Gated slot attention: each slot holds a decayed sum of keys and of values.

        A_t = Diag(e^(g_t)) A_(t−1) + s_t k_tᵀ        B_t = Diag(e^(g_t)) B_(t−1) + s_t v_tᵀ
        o_t = B_tᵀ softmax(c · A_t q_t)

    c is `softmax_scale`, or 1 / √key_dim. The paper's s is 1 − e^g; here it is an input. Consecutive query heads
    share a key head. Returns o as [batch, seq, q_heads, value_dim] in the dtype of q; with `output_final_state`,
    (o, state), where the state is A and B side by side, float32 [states, kv_heads, slots, key_dim + value_dim].

    Source: Gated Slot Attention, https://arxiv.org/abs/2409.07146
    """

    def step(slots: Tensor, q: Tensor, kv: Tensor, s: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        slots = g.exp()[..., None] * slots + outer(s, kv)
        return slots, read_slots(slots, q)

    kv = wide(torch.cat([k, v], -1))
    queries = default_scale(softmax_scale, q) * wide(q).unflatten(2, (k.shape[2], q.shape[2] // k.shape[2]))
    state = starting_state(initial_state, kv, cu_seqlens, *s.shape[2:], kv.shape[3])
    o, state = scan(step, state, [queries, kv, wide(s), g.to(kv.dtype)], cu_seqlens)
    return finish(o.flatten(2, 3), q, state, output_final_state)


@declare(
    requires=[positive("slots"), *HEAD_RULES],
    derived=STATES,
    shapes=at_lengths(*({"heads": h, "key_dim": d, "value_dim": d, "slots": m} for h, d, m in _MODELS)),
    options=training_and_decoding(),
    flops=lambda batch, seq, heads, slots, key_dim, value_dim: 4 * batch * seq * heads * slots * (key_dim + value_dim),
)
def abc(
    q: Keys,
    k: Keys,
    v: HeadValues,
    s: Float[Tensor, "batch seq heads slots", SLOT_LOGITS],
    softmax_scale: Scale = None,
    initial_state: MixedFloat[Tensor, "states heads slots 2+key_dim+value_dim", AVERAGES] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """Attention with bounded-memory control: each slot holds a softmax-weighted mean of the keys and values so far.

        z_t = log Σ_(j≤t) e^(s_j)        A_t = Σ_(j≤t) e^(s_j − z_t) k_jᵀ        B_t = Σ_(j≤t) e^(s_j − z_t) v_jᵀ
        o_t = B_tᵀ softmax(c · A_t q_t)

    c is `softmax_scale`, or 1 / √key_dim. Returns o with the shape and dtype of v; with `output_final_state`,
    (o, state). The state is float32 [states, heads, slots, 2 + key_dim + value_dim]. A slot's row holds the number
    of tokens seen, z, and its rows of A and B. The count tells an empty slot apart, so that zeros are a fresh state.

    Source: ABC: Attention with Bounded-memory Control, https://arxiv.org/abs/2110.02488
    """

    def step(state: Tensor, q: Tensor, kv: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        count, z, slots = state.split([1, 1, kv.shape[-1]], -1)
        before = z.where(count > 0.5, -torch.inf)
        z = torch.logaddexp(before, s)
        # The two shares as sigmoids, because e^(s − z) would inherit the rounding of a large z.
        slots = (before - s).sigmoid() * slots + (s - before).sigmoid() * kv
        return torch.cat([count + 1, z, slots], -1), read_slots(slots, q)

    kv = wide(torch.cat([k, v], -1))
    queries = default_scale(softmax_scale, q) * wide(q)
    state = starting_state(initial_state, kv, cu_seqlens, *s.shape[2:], 2 + kv.shape[3])
    o, state = scan(step, state, [queries[:, :, :, None], kv[:, :, :, None], wide(s)[..., None]], cu_seqlens)
    return finish(o[:, :, :, 0], q, state, output_final_state)
