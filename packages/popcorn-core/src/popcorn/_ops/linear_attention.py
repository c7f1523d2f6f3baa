"""Linear attention: causal mixers whose memory is a decayed sum of outer products."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import LOG_GATE, MODERATE, NORMAL, Scale, default_scale, positive, wide
from popcorn._ops._recurrence import PACKING, STATES, Offsets, outer, read, scan, starting_state
from popcorn._ops._sequences import (
    CHANNEL_SHAPES,
    HEAD_RULES,
    HEAD_SHAPES,
    HeadGates,
    HeadValues,
    KeyGates,
    Keys,
    Memory,
    Result,
    finish,
    memory_flops,
    normalized,
    training_and_decoding,
    with_ones,
)
from popcorn.spec import Float, MixedFloat, Rule, Tries, Values
from popcorn.spec._contract import declare

LINEAR_EPS = 1e-10


def _features(z: Tensor, normalize: bool) -> Tensor:
    return F.elu(z) + 1 if normalize else z


def _sums(z: Tensor, normalize: bool) -> Tensor:
    return torch.cat([_features(z[..., :1], normalize), z[..., 1:]], -1)


FEATURES = Values(
    "is positive when normalizing",
    _features,
    {
        "large": lambda z, normalize: 3 * _features(z, normalize),
        "tiny": lambda z, normalize: 0.05 * _features(z, normalize),
    },
)
SUMS = Values("has a first column that is not negative when normalizing", _sums)

COMMON = {"derived": STATES, "shapes": HEAD_SHAPES, "flops": memory_flops}


def decayed_memory(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, initial_state: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Decay by e^g, write, read, in the working precision. The last axis of g is key_dim or 1."""

    def step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None) -> tuple[Tensor, Tensor]:
        S = (S if g is None else g.exp()[..., None] * S) + outer(k, v)
        return S, read(S, q)

    v = wide(v)
    tokens = [x.to(v.dtype) for x in (q, k, v, g) if x is not None]
    o, state = scan(step, starting_state(initial_state, v, cu_seqlens, *k.shape[2:], v.shape[3]), tokens, cu_seqlens)
    return wide(o), state


def _head_indices(q: Tensor) -> Tensor:
    return torch.arange(q.shape[2], device=q.device, dtype=torch.promote_types(q.dtype, torch.float32))


def retention_gates(q: Tensor) -> Tensor:
    """log γ for each token and head."""
    return (1 - (-5 - _head_indices(q)).exp2()).log().expand(q.shape[:3])


def lightning_gates(q: Tensor, layer_idx: int, num_layers: int) -> Tensor:
    """−λ for each token and head."""
    return (-8 * (1 - layer_idx / num_layers) * _head_indices(q) / q.shape[2]).expand(q.shape[:3])


@declare(requires=HEAD_RULES, options=[*training_and_decoding(), {"normalize": False}], **COMMON)
def linear_attn(
    q: Float[Tensor, "batch seq heads key_dim", FEATURES],
    k: Float[Tensor, "batch seq heads key_dim", FEATURES],
    v: HeadValues,
    normalize: bool = True,
    softmax_scale: Scale = None,
    initial_state: MixedFloat[Tensor, "states heads key_dim normalize+value_dim", SUMS] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """Linear attention without decay.

        S_t = S_(t−1) + k_t v_tᵀ        z_t = z_(t−1) + k_t        o_t = c · S_tᵀ q_t / (c · ⟨z_t, q_t⟩ + 10⁻¹⁰)

    c is `softmax_scale`, or 1 / √key_dim. Without `normalize` there is no denominator. The caller applies the
    feature map, which must be positive when normalizing. Returns o with the shape and dtype of v; with
    `output_final_state`, (o, state). The state is float32: S as [states, heads, key_dim, value_dim], and when
    normalizing z as one more column in front.

    Source: Transformers are RNNs, https://arxiv.org/abs/2006.16236
    """
    sums, state = decayed_memory(q, k, with_ones(v, normalize), None, initial_state, cu_seqlens)
    o = normalized(default_scale(softmax_scale, q) * sums, normalize, LINEAR_EPS)
    return finish(o, q, state, output_final_state)


@declare(requires=HEAD_RULES, options=training_and_decoding(), **COMMON)
def retention(
    q: Keys,
    k: Keys,
    v: HeadValues,
    softmax_scale: Scale = None,
    initial_state: Memory | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """Linear attention in which each head forgets at a fixed rate.

        S_t = γ_h · S_(t−1) + k_t v_tᵀ        o_t = c · S_tᵀ q_t        γ_h = 1 − 2^(−5−h),  h = 0, 1, …

    c is `softmax_scale`, or 1 / √key_dim. Rotation and normalization are the caller's. Returns o with the shape
    and dtype of v; with `output_final_state`, (o, S), where S is float32 [states, heads, key_dim, value_dim].

    Source: Retentive Network, https://arxiv.org/abs/2307.08621
    """
    return simple_gla(q, k, v, retention_gates(q), softmax_scale, initial_state, output_final_state, cu_seqlens)


@declare(
    requires=[
        positive("num_layers"),
        Rule("layer_idx must lie between 0 and num_layers", lambda layer_idx, num_layers: 0 <= layer_idx <= num_layers),
        *HEAD_RULES,
    ],
    options=training_and_decoding(),
    **COMMON,
)
def lightning_attn(
    q: Keys,
    k: Keys,
    v: HeadValues,
    layer_idx: Annotated[int, Tries(20, 0)],
    num_layers: Annotated[int, Tries(24, 2)],
    softmax_scale: Scale = None,
    initial_state: Memory | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """Linear attention with a fixed decay that depends on the head and the layer.

        S_t = e^(−λ_h) · S_(t−1) + k_t v_tᵀ        o_t = c · S_tᵀ q_t
        λ_h = 8h / heads · (1 − layer_idx / num_layers),  h = 0, 1, …

    c is `softmax_scale`, or 1 / √key_dim. Returns o with the shape and dtype of v; with `output_final_state`,
    (o, S), where S is float32 [states, heads, key_dim, value_dim].

    Source: Various Lengths, Constant Speed, https://arxiv.org/abs/2405.17381
    """
    g = lightning_gates(q, layer_idx, num_layers)
    return simple_gla(q, k, v, g, softmax_scale, initial_state, output_final_state, cu_seqlens)


@declare(requires=HEAD_RULES, options=training_and_decoding(), **COMMON)
def simple_gla(
    q: Keys,
    k: Keys,
    v: HeadValues,
    g: HeadGates,
    softmax_scale: Scale = None,
    initial_state: Memory | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """Linear attention with one decay for each token and head.

        S_t = e^(g_t) · S_(t−1) + k_t v_tᵀ        o_t = c · S_tᵀ q_t

    c is `softmax_scale`, or 1 / √key_dim. Returns o with the shape and dtype of v; with `output_final_state`,
    (o, S), where S is float32 [states, heads, key_dim, value_dim].

    Source: Gated Linear Attention Transformers, https://arxiv.org/abs/2312.06635
    """
    return gla(q, k, v, g[..., None], softmax_scale, initial_state, output_final_state, cu_seqlens)


@declare(requires=HEAD_RULES, options=training_and_decoding(), **COMMON)
def gla(
    q: Keys,
    k: Keys,
    v: HeadValues,
    g: KeyGates,
    softmax_scale: Scale = None,
    initial_state: Memory | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """Gated linear attention: one decay for each token and key channel.

        S_t = Diag(e^(g_t)) S_(t−1) + k_t v_tᵀ        o_t = c · S_tᵀ q_t

    c is `softmax_scale`, or 1 / √key_dim. Returns o with the shape and dtype of v; with `output_final_state`,
    (o, S), where S is float32 [states, heads, key_dim, value_dim].

    Source: Gated Linear Attention Transformers, https://arxiv.org/abs/2312.06635
    """
    o, state = decayed_memory(q, k, v, g, initial_state, cu_seqlens)
    return finish(default_scale(softmax_scale, q) * o, q, state, output_final_state)


@declare(requires=PACKING, derived=STATES, shapes=CHANNEL_SHAPES, options=training_and_decoding())
def hgrn(
    x: Float[Tensor, "batch seq hidden", MODERATE],
    g: MixedFloat[Tensor, "batch seq hidden", LOG_GATE],
    initial_state: MixedFloat[Tensor, "states hidden", NORMAL] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """A gated sum in each channel.

        y_t = e^(g_t) ⊙ y_(t−1) + x_t

    The paper's input gate is the caller's. Returns y with the shape and dtype of x; with `output_final_state`,
    (y, state), where the state is the last y in float32, [states, hidden].

    Source: Hierarchically Gated Recurrent Neural Network, https://arxiv.org/abs/2311.04823
    """

    def step(y: Tensor, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        y = g.exp() * y + x
        return y, y

    inputs = wide(x)
    state = starting_state(initial_state, inputs, cu_seqlens, x.shape[2])
    y, state = scan(step, state, [inputs, g.to(inputs.dtype)], cu_seqlens)
    return finish(y, x, state, output_final_state)
