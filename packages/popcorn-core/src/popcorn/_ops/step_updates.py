"""A decoding step's updates: one token of attention or of a recurrence, which writes its cache in place."""

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import (
    EPS,
    GAIN,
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
from popcorn._ops.attention import GROUPED_HEADS, attn
from popcorn._ops.delta_rule import RULES as DELTA_RULES
from popcorn._ops.delta_rule import gated_delta_rule
from popcorn._ops.norms import l2_norm, rms_norm, rms_norm_gated
from popcorn._ops.positions import rotate_halves
from popcorn._ops.state_space import Activation, causal_conv1d
from popcorn._ops.step_products import Offset
from popcorn.spec import Bool, Float, Int, MixedFloat, Rule, Values, constant
from popcorn.spec._contract import declare

_EARLY = {"prefetch": True}
Active = Bool[Tensor, "batch", Values("", lambda z: z > -0.5, {"none active": lambda z: z.isnan()})]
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
