"""A decoding step: products of a few rows with their neighbours fused in, updates of caches in place, and sampling."""

from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import (
    EPS,
    GAIN,
    LOGITS,
    MODERATE,
    NORMAL,
    WEIGHT,
    Eps,
    Scale,
    Softcap,
    positive,
    wide,
)
from popcorn._ops._needed import each
from popcorn._ops._projection import Projected, project, projection_flops
from popcorn._ops._shapes import Shape
from popcorn._ops.activations import geglu, swiglu
from popcorn._ops.attention import GROUPED_HEADS, attn
from popcorn._ops.delta_rule import RULES as DELTA_RULES
from popcorn._ops.delta_rule import gated_delta_rule
from popcorn._ops.norms import Gain, Rows, l2_norm, rms_norm, rms_norm_gated
from popcorn._ops.positions import rotate_halves
from popcorn._ops.state_space import Activation, causal_conv1d
from popcorn.spec import Bool, Float, Int, MixedFloat, Rule, Tries, Values, constant
from popcorn.spec._contract import declare

Weight = Float[Tensor, "out_features hidden", WEIGHT]
Bias = Float[Tensor, "out_features", NORMAL]
Offset = Annotated[float, Tries(1.0)]
Active = Bool[Tensor, "batch", Values("", lambda z: z > -0.5, {"none active": lambda z: z.isnan()})]

_FEW = (1, 8, 64)
# The hidden, query, key and MLP widths of SmolLM2 135M, Llama 3.2 1B and Llama 3 8B.
_WIDTHS = ((576, 576, 192, 1536), (2048, 2048, 512, 8192), (4096, 4096, 1024, 14336))
_QKV = {"second_weight": True, "third_weight": True}
_EARLY = {"prefetch": True}


def _products(hidden: int, out_features: int, **others: int) -> Shape:
    return {"rows": _FEW, "hidden": hidden, "out_features": out_features, **others}


@declare(
    requires=[
        EPS,
        Rule("third_weight needs second_weight", lambda second_weight, third_weight: second_weight or not third_weight),
        Rule("second_bias needs second_weight", lambda second_weight, second_bias: second_weight or not second_bias),
        Rule("third_bias needs third_weight", lambda third_weight, third_bias: third_weight or not third_bias),
    ],
    shapes=[_products(hidden, q, second_features=kv, third_features=kv) for hidden, q, kv, _ in _WIDTHS],
    options=[
        _QKV,
        {**_QKV, **_EARLY},
        {**_QKV, "bias": True, "second_bias": True, "third_bias": True},
        {"second_weight": True},
        {},
    ],
    flops=projection_flops,
)
def rms_norm_projections(
    x: Rows,
    norm_weight: Gain,
    weight: Weight,
    second_weight: Float[Tensor, "second_features hidden", WEIGHT] | None = None,
    third_weight: Float[Tensor, "third_features hidden", WEIGHT] | None = None,
    bias: Bias | None = None,
    second_bias: Float[Tensor, "second_features", NORMAL] | None = None,
    third_bias: Float[Tensor, "third_features", NORMAL] | None = None,
    eps: Eps = 1e-6,
    offset: Offset = 0.0,
    prefetch: bool = False,
) -> tuple[Projected, Tensor | None, Tensor | None]:
    """`rms_norm` and up to three linear layers that read it, such as those of queries, keys and values.

        h = rms_norm(x, norm_weight, None, eps, offset)        y = h weightᵀ + bias

    Returns y, and likewise the results of `second_weight` with `second_bias` and of `third_weight` with `third_bias`,
    or None for an absent weight. All have the dtype of x. `prefetch` promises that no kernel still under way writes to
    a weight or a bias, so that they may be read early.

    Source: Root Mean Square Layer Normalization, https://arxiv.org/abs/1910.07467
    """
    h = rms_norm(x, norm_weight, None, eps, offset)
    second = None if second_weight is None else project(h, second_weight, second_bias)
    third = None if third_weight is None else project(h, third_weight, third_bias)
    return project(h, weight, bias), second, third


@declare(
    requires=[EPS],
    shapes=[_products(hidden, inner) for hidden, *_, inner in _WIDTHS],
    options=[{}, _EARLY],
    flops=lambda rows, hidden, out_features: 4 * rows * hidden * out_features,
)
def rms_norm_glu(
    x: Rows,
    norm_weight: Gain,
    gate_weight: Weight,
    up_weight: Weight,
    gate: Literal["swiglu", "geglu"] = "swiglu",
    eps: Eps = 1e-6,
    offset: Offset = 0.0,
    prefetch: bool = False,
) -> Projected:
    """`rms_norm` and the first half of a gated MLP.

        h = rms_norm(x, norm_weight, None, eps, offset)        y = gate(h gate_weightᵀ, h up_weightᵀ)

    `gate` is the op `swiglu` or `geglu`. The result is [..., out_features] with the dtype of x. `prefetch` is as in
    `rms_norm_projections`.

    Source: GLU Variants Improve Transformer, https://arxiv.org/abs/2002.05202
    """
    h = rms_norm(x, norm_weight, None, eps, offset)
    return (swiglu if gate == "swiglu" else geglu)(project(h, gate_weight), project(h, up_weight))


@declare(
    shapes=[_products(inner, hidden) for hidden, q, _, mlp in _WIDTHS for inner in (q, mlp)],
    options=[{}, _EARLY],
    flops=projection_flops,
)
def linear_add(
    x: Float[Tensor, "... hidden", MODERATE],
    weight: Weight,
    residual: Float[Tensor, "... out_features", MODERATE],
    bias: Bias | None = None,
    prefetch: bool = False,
) -> Projected:
    """A linear layer and the residual addition after it.

        y = residual + x weightᵀ + bias

    The result has the shape and dtype of `residual`. `prefetch` is as in `rms_norm_projections`.

    Source: Deep Residual Learning for Image Recognition, https://arxiv.org/abs/1512.03385
    """
    return residual + project(x, weight, bias)


NewKeys = Float[Tensor, "batch kv_heads head_dim", constant]
Cache = Float[Tensor, "batch kv_seq kv_heads head_dim", NORMAL, constant]
Table = Float[Tensor, "batch rotary_dim", Values("", lambda z: (3 * z).cos()), constant]
HeadGain = MixedFloat[Tensor, "head_dim", GAIN, constant]
_ROTARY = {"cos": True, "sin": True}


_CACHE_RULES = [
    EPS,
    positive("kv_seq"),
    Rule("cos and sin go together", lambda cos, sin: (cos is None) == (sin is None)),
    Rule.about("rotary_dim", "must be even", lambda size: size is None or size % 2 == 0),
    Rule("rotary_dim must not exceed head_dim", lambda rotary_dim, head_dim: (rotary_dim or 0) <= head_dim),
]


@declare(
    requires=_CACHE_RULES,
    twins={"rotary_dim": "head_dim"},
    shapes=[
        {"q_heads": q, "kv_heads": kv, "head_dim": width, "batch": batch, "kv_seq": slots}
        for q, kv, width in ((32, 8, 64), (32, 8, 128), (8, 2, 256))
        for batch, slots in ((1, 128), (1, 16384), (64, 512))
    ],
    options=[_ROTARY, {**_ROTARY, "q_norm_weight": True, "k_norm_weight": True}, {}],
    updates=["k_cache", "v_cache"],
    needed=each(lambda kv_seq: 1 / kv_seq, "k_cache", "v_cache"),
)
def rope_cache_update(
    q: Float[Tensor, "batch q_heads head_dim", constant],
    k: NewKeys,
    v: NewKeys,
    k_cache: Cache,
    v_cache: Cache,
    slots: Int[Tensor, "batch", Values("", lambda z, kv_seq: (z * kv_seq).round())],
    cos: Table | None = None,
    sin: Table | None = None,
    q_norm_weight: HeadGain | None = None,
    k_norm_weight: HeadGain | None = None,
    eps: Eps = 1e-6,
    offset: Offset = 0.0,
) -> Float[Tensor, "batch q_heads head_dim"]:
    """Rotates one token's queries and keys, and writes its keys and values into a cache, in place.

        k_cache[b, slots_b mod kv_seq] ← rope(k_b)        v_cache[b, slots_b mod kv_seq] ← v_b

    With `q_norm_weight` or `k_norm_weight`, each head first goes through `rms_norm`. `cos` and `sin` turn the first
    rotary_dim channels as `rope` does; without them nothing is turned. Any slot is valid, as the cache is a ring, so
    one of a window's size holds that window. Returns the rotated q. It has no gradient.

    Source: RoFormer, https://arxiv.org/abs/2104.09864
    """

    def rotated(x: Tensor, gain: Tensor | None) -> Tensor:
        x = x.detach() if gain is None else rms_norm(x.detach(), gain.detach(), None, eps, offset)
        if cos is None or sin is None:
            return x.clone()
        turned = rotate_halves(wide(x[..., : cos.shape[1]]), cos.detach()[:, None], sin.detach()[:, None])
        return torch.cat([turned.to(x.dtype), x[..., cos.shape[1] :]], -1)

    place = torch.arange(q.shape[0], device=q.device), slots.long() % k_cache.shape[1]
    k_cache.detach().index_put_(place, rotated(k, k_norm_weight))
    v_cache.detach().index_put_(place, v.detach())
    return rotated(q, q_norm_weight)


_COUNTS = Values("", lambda z, kv_seq: (z.sigmoid() * 1.5 * kv_seq).floor(), {"short rows": lambda z: z.round()})


@declare(
    requires=[*_CACHE_RULES, GROUPED_HEADS, positive("head_dim"), positive("softcap")],
    twins={"rotary_dim": "head_dim"},
    shapes=[
        {"q_heads": q, "kv_heads": kv, "head_dim": width, "batch": batch, "kv_seq": slots}
        for q, kv, width in ((32, 4, 64), (32, 8, 128), (8, 2, 256))
        for batch, slots in ((1, 128), (1, 4096), (32, 512))
    ],
    options=[
        {**_ROTARY, **_EARLY},
        {**_ROTARY, "q_norm_weight": True, "k_norm_weight": True, **_EARLY},
    ],
    updates=["k_cache", "v_cache"],
)
def attn_update(
    q: Float[Tensor, "batch q_heads head_dim", MODERATE, constant],
    k: Float[Tensor, "batch kv_heads head_dim", MODERATE, constant],
    v: Float[Tensor, "batch kv_heads head_dim", MODERATE, constant],
    k_cache: Cache,
    v_cache: Cache,
    counts: Int[Tensor, "batch", _COUNTS],
    cos: Table | None = None,
    sin: Table | None = None,
    q_norm_weight: HeadGain | None = None,
    k_norm_weight: HeadGain | None = None,
    eps: Eps = 1e-6,
    offset: Offset = 0.0,
    softmax_scale: Scale = None,
    softcap: Softcap = None,
    sinks: MixedFloat[Tensor, "q_heads", NORMAL, constant] | None = None,
    prefetch: bool = False,
) -> Float[Tensor, "batch q_heads head_dim"]:
    """One token's attention: `rope_cache_update`, which writes to the caches in place, and then `attn` against them.

        q′ = rope_cache_update(q, k, v, k_cache, v_cache, counts, …)
        y = attn(q′, k_cache, v_cache, kv_ends = min(counts + 1, kv_seq), …)

    `counts` are the tokens that each row has seen before this one; a negative one stands for 0. Slots that no token
    has filled may hold anything. `prefetch` promises that no kernel still under way writes to the caches, the counts
    or the weights, so that they may be read early. `eps` and `offset` are those of `rms_norm`. Returns y with the
    shape and dtype of q. It has no gradient.

    Source: Fast Transformer Decoding, https://arxiv.org/abs/1911.02150
    """
    counts = counts.clamp_min(0)
    q = rope_cache_update(q, k, v, k_cache, v_cache, counts, cos, sin, q_norm_weight, k_norm_weight, eps, offset)
    ends = counts.clamp_max(k_cache.shape[1] - 1) + 1
    y = attn(q[:, None], k_cache, v_cache, False, softmax_scale, None, None, softcap, sinks, None, ends)
    return y[:, 0].detach()  # type: ignore[call-overload]


def _update(state: Tensor, new: Tensor, active: Tensor | None) -> None:
    state, new = state.detach(), new.detach().to(state.dtype)
    state.copy_(new if active is None else new.where(active[(..., *[None] * (new.ndim - 1))], state))


@declare(
    requires=[positive("kernel_size")],
    shapes=[{"hidden": hidden, "kernel_size": 4, "batch": (1, 64)} for hidden in (1536, 8192)],
    options=[{"activation": "silu", "active": True}, {"activation": "silu"}],
    updates=["state"],
)
def causal_conv1d_update(
    x: Float[Tensor, "batch hidden", MODERATE, constant],
    state: Float[Tensor, "batch hidden kernel_size", MODERATE, constant],
    weight: MixedFloat[Tensor, "hidden kernel_size", WEIGHT, constant],
    bias: MixedFloat[Tensor, "hidden", NORMAL, constant] | None = None,
    activation: Activation = None,
    active: Active | None = None,
) -> Float[Tensor, "batch hidden"]:
    """One token of `causal_conv1d`, which moves its state on in place.

        state ← (state without its oldest token, x)        y = activation(bias + Σ_i weight[:, i] ⊙ state[:, :, i])

    The state holds the latest kernel_size tokens along its last axis, as in `transformers`. A row that is not `active`
    keeps its state, and has the same y. Returns y with the shape and dtype of x. It has no gradient.

    Source: Mamba, https://arxiv.org/abs/2312.00752
    """
    y = causal_conv1d(x[:, None], weight, bias, activation, state[..., 1:].mT)
    _update(state, torch.cat([state[..., 1:], x[..., None]], -1), active)
    return y[:, 0].detach()  # type: ignore[call-overload]


DeltaKeys = Float[Tensor, "batch heads key_dim", Values("", lambda z: z / max(1, z.shape[-1]) ** 0.5), constant]
PerHead = MixedFloat[Tensor, "v_heads", NORMAL, constant]
_GATE = Values("is at most 0, unless A_log is given", lambda z, A_log: 3 * z if A_log else F.logsigmoid(2 * z + 3))
_LAYER = {"state": torch.float32, "normalize": True, "A_log": True, "dt_bias": True, "active": True}
_RATE = Values("lies in (0, 1), unless A_log is given", lambda z, A_log: 3 * z if A_log else z.sigmoid())


@declare(
    requires=[
        *DELTA_RULES[:2],
        Rule("A_log and dt_bias go together", lambda A_log, dt_bias: (A_log is None) == (dt_bias is None)),
        Rule("gate and norm_weight go together", lambda gate, norm_weight: (gate is None) == (norm_weight is None)),
        EPS,
    ],
    twins={"v_heads": "heads"},
    shapes=[
        {"heads": heads, "v_heads": v_heads, "key_dim": width, "value_dim": width, "batch": (1, 64)}
        for heads, v_heads, width in ((4, 4, 64), (16, 16, 128), (16, 32, 128))
    ],
    options=[
        _LAYER,
        {**_LAYER, "gate": True, "norm_weight": True, **_EARLY},
        {"state": torch.float32, "g": torch.float32, "normalize": True},
    ],
    updates=["state"],
    needed={"state": lambda active: 1 if active else 2},  # read, and written back where a row is active
)
def gated_delta_rule_update(
    q: DeltaKeys,
    k: DeltaKeys,
    v: Float[Tensor, "batch v_heads value_dim", MODERATE, constant],
    g: MixedFloat[Tensor, "batch v_heads", _GATE, constant],
    beta: MixedFloat[Tensor, "batch v_heads", _RATE, constant],
    state: MixedFloat[Tensor, "batch v_heads key_dim value_dim", MODERATE, constant],
    softmax_scale: Scale = None,
    normalize: bool = False,
    A_log: PerHead | None = None,
    dt_bias: PerHead | None = None,
    active: Active | None = None,
    gate: Float[Tensor, "batch v_heads value_dim", MODERATE, constant] | None = None,
    norm_weight: MixedFloat[Tensor, "value_dim", GAIN, constant] | None = None,
    eps: Eps = 1e-6,
    prefetch: bool = False,
) -> Float[Tensor, "batch v_heads value_dim"]:
    """One token of `gated_delta_rule`, which moves its state on in place.

        S′ = e^g · state        state ← S′ + β · k (v − S′ᵀ k)ᵀ        o = c · stateᵀ q

    With `normalize`, q and k first go through `l2_norm`. With `A_log` and `dt_bias`, the gates are given as a layer's
    projections make them: g stands for −e^A_log · softplus(g + dt_bias), and beta for sigmoid(beta). A row that is not
    `active` keeps its state, and has the same o. With `gate` and `norm_weight`, o goes through `rms_norm_gated`.
    `prefetch` promises that no kernel still under way writes to the state, so that it may be read early. Returns o
    with the shape and dtype of v. It has no gradient.

    Source: Gated Delta Networks, https://arxiv.org/abs/2412.06464
    """
    if normalize:
        q, k = l2_norm(q), l2_norm(k)
    if A_log is not None and dt_bias is not None:
        g, beta = -wide(A_log).exp() * F.softplus(wide(g) + dt_bias, threshold=40), wide(beta).sigmoid()
    o, new = gated_delta_rule(q[:, None], k[:, None], v[:, None], g[:, None], beta[:, None], softmax_scale, state, True)
    _update(state, new, active)
    if gate is not None and norm_weight is not None:
        o = rms_norm_gated(o, gate[:, None], norm_weight, None, "swish", eps)
    return o[:, 0].detach()


_SCORES = Values(
    "may hold −∞",
    lambda z: 2 * z,
    {name: LOGITS.hazards[name] for name in ("large", "tiny", "shifted", "masked")} | {"tied": lambda z: z.round()},
)
_WAITS = Values("is positive", lambda z: -torch.special.log_ndtr(z).clamp_max(-1e-4))


@declare(
    requires=[
        positive("vocab"),
        positive("temperature"),
        Rule("top_k must not be negative", lambda top_k: top_k >= 0),
        Rule("top_p and min_p must lie in [0, 1]", lambda top_p, min_p: 0 <= top_p <= 1 and 0 <= min_p <= 1),
    ],
    shapes=[{"vocab": vocab, "rows": (1, 32, 256)} for vocab in (32000, 151936, 262144)],
    options=[{"noise": torch.float32, "temperature": 0.7, "top_k": 50, "top_p": 0.87}],
)
def sample(
    logits: Float[Tensor, "... vocab", _SCORES, constant],
    noise: MixedFloat[Tensor, "... vocab", _WAITS, constant],
    temperature: Annotated[float, Tries(0.7, 1.6, 0.2)] = 1.0,
    top_k: Annotated[int, Tries(50, 1, 9000, 5)] = 0,
    top_p: Annotated[float, Tries(0.87, 0.31, 0.0)] = 1.0,
    min_p: Annotated[float, Tries(0.07)] = 0.0,
) -> Tensor:
    """Draws a token from each row of logits, by a race.

        p = softmax(logits / temperature)        token = argmax over the kept i of p_i / noise_i

    Draw `noise` with `exponential_()`, as `torch.multinomial` does. Three filters apply in turn, and the likeliest
    token passes them all. `top_k` keeps that many and whatever ties with the last, or all if it is 0. `top_p` keeps a
    token if those ahead of it hold less than that share of what is left; of equal tokens, the later is ahead. `min_p`
    keeps those with at least that share of the highest p. The result is int64 with the leading axes of `logits`. It is
    −1 for a row that holds NaN or +∞, or nothing but −∞.

    Source: The Curious Case of Neural Text Degeneration, https://arxiv.org/abs/1904.09751
    """
    scores, order = wide(logits.detach()).sort(stable=True)
    p = ((scores - scores[..., -1:]) / temperature).exp()
    is_valid = p.sum(-1).isfinite()
    if top_k:
        p = p * (scores >= scores[..., -min(top_k, scores.shape[-1]), None])
    if top_p < 1:
        ahead = F.pad(p.flip(-1).cumsum(-1), (1, 0)).flip(-1)
        p = p * ((ahead[..., 1:] < top_p * ahead[..., :1]) | (ahead[..., 1:] == 0))
    p = torch.empty_like(p).scatter(-1, order, p * (p >= min_p))
    return (p / noise.detach()).where(p > 0, 0).argmax(-1).where(is_valid, -1)
