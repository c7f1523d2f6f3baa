"""Mixtures of experts: each row meets only the weights that it is routed to."""

from collections.abc import Callable
from itertools import pairwise
from typing import Annotated

import torch
from torch import Tensor

from popcorn._ops._common import MODERATE, WEIGHT, packed_lengths, positive, wide
from popcorn._ops._needed import busy_groups, each, rows_used
from popcorn._ops._projection import INPUT_FIRST
from popcorn._ops._shapes import Shape, sequences
from popcorn._ops.activations import swiglu
from popcorn.spec import Float, Int, MixedFloat, Rule, Size, Values, indices_into, offsets_into
from popcorn.spec._contract import declare

Tokens = Float[Tensor, "tokens hidden", MODERATE]

# A small layer, then those of Granite 3 1B-A400M and OLMoE.
MODELS: list[Shape] = [
    {"experts": 8, "top_k": 2, "hidden": 256, "intermediate": 384},
    {"experts": 32, "top_k": 8, "hidden": 1024, "intermediate": 512},
    {"experts": 64, "top_k": 8, "hidden": 2048, "intermediate": 1024},
]
GPT_OSS: Shape = {"experts": 32, "top_k": 4, "hidden": 2880, "intermediate": 2880}  # the 20B model


def by_group(x: Tensor, weight: Tensor, sizes: list[int]) -> Tensor:
    """Consecutive runs of rows, each times its own matrix, in the dtype of x."""
    runs = list(zip(x.split(sizes), weight.unbind(), strict=True))
    # When decoding, most groups are empty. One must remain, to give the result its shape and its gradients.
    busy = [(rows, matrix) for rows, matrix in runs if len(rows)] or runs[:1]
    return torch.cat([rows @ matrix.to(x.dtype) for rows, matrix in busy]).to(x.dtype)


@declare(
    requires=[positive("groups")],
    shapes=[
        {"groups": 8, "inner": 256, "cols": 768, "tokens": (2, 128, 1024, 8192)},
        {"groups": 32, "inner": 1024, "cols": 1024, "tokens": (8, 512, 4096, 32768)},
        {"groups": 128, "inner": 768, "cols": 2048, "tokens": (8, 512, 8192, 65536)},
        {"groups": 8, "inner": 4096, "cols": 6400, "tokens": (2, 128, 2048, 16384)},
    ],
    flops=lambda tokens, inner, cols: 2 * tokens * inner * cols,
    needed={"weight": busy_groups},
)
def grouped_matmul(
    x: Float[Tensor, "tokens inner", MODERATE],
    weight: MixedFloat[Tensor, "groups inner cols", INPUT_FIRST],
    offsets: Int[Tensor, "groups+1", offsets_into("tokens")],
) -> Float[Tensor, "tokens cols"]:
    """One matrix product for each group of consecutive rows.

        y_t = x_t weight[g]        for offsets[g] ≤ t < offsets[g + 1]

    A group may be empty, and its matrix then has zero gradient. The result is [tokens, cols] with the dtype of x.

    Source: MegaBlocks, https://arxiv.org/abs/2211.15841
    """
    return by_group(x, weight, packed_lengths(offsets, len(x), "grouped_matmul: offsets"))


def mix_experts(
    x: Tensor, indices: Tensor, shares: Tensor, experts: int, run: Callable[[Tensor, list[int]], Tensor]
) -> Tensor:
    """Σ_k shares_k · expert(x), where `run` is given the rows sorted by expert and how many each one has."""
    chosen, order = indices.flatten().sort(stable=True)
    labels = torch.arange(experts + 2, dtype=chosen.dtype, device=x.device)
    *bounds, valid = torch.searchsorted(chosen, labels).tolist()
    if bounds[0] > 0 or valid < len(chosen):
        raise ValueError(f"moe: expert_indices must lie in [0, {experts}], got {chosen[0]} to {chosen[-1]}")
    order = order[: bounds[-1]]
    rows = run(x[order // indices.shape[1]], [end - start for start, end in pairwise(bounds)])
    # A sum over slots, as adding into the tokens would be in no fixed order on a GPU.
    slots = rows.new_zeros(len(chosen), x.shape[1]).index_put((order,), rows).unflatten(0, indices.shape)
    return (wide(slots) * shares[..., None]).sum(1)


def _choices(z: Tensor, rng: torch.Generator, experts: int, skew: float = 0.0) -> Tensor:
    tokens, top_k = z.shape
    scores = torch.rand(tokens, max(experts, top_k), generator=rng, device=z.device)
    scores += skew * torch.arange(scores.shape[1], device=z.device)
    return scores.topk(top_k).indices.clamp_max(experts)


def _chosen_experts(tokens: int, top_k: int, experts: int) -> float:
    return rows_used(experts, tokens, top_k)


CHOICES = Values(
    "holds distinct experts for each token, or the number of experts in a slot that has none",
    lambda z, rng, experts: _choices(z, rng, experts),
    {
        "crowded": lambda z, rng, experts: _choices(z, rng, experts, skew=1.0),
        "unrouted": lambda z, rng, experts: (e := _choices(z, rng, experts)).masked_fill(e % 2 == 1, experts),
    },
    bounds=indices_into("experts", ignoring="experts").bounds,
)


@declare(
    requires=[positive("experts"), positive("top_k")],
    shapes=[{**model, "tokens": (1, 64, 256, 4096)} for model in MODELS],
    # Routers take their softmax in float32, and some leave it so.
    options=[{}, {"routing_weights": torch.float32}],
    flops=lambda tokens, top_k, hidden, intermediate: 6 * tokens * top_k * hidden * intermediate,
    needed=each(_chosen_experts, "gate_up_weight", "down_weight"),
)
def moe(
    x: Tokens,
    expert_indices: Int[Tensor, "tokens top_k", CHOICES],
    routing_weights: MixedFloat[Tensor, "tokens top_k", Values("", lambda z: z.sigmoid())],
    gate_up_weight: MixedFloat[Tensor, "experts 2*intermediate hidden", WEIGHT],
    down_weight: MixedFloat[Tensor, "experts hidden intermediate", WEIGHT],
) -> Tokens:
    """The SwiGLU experts of Mixtral and Qwen-MoE, for a routing that is given.

        (a, b) = the two halves of x_t gate_up_weight[e]ᵀ,    e = expert_indices[t, k]
        y_t = Σ_k routing_weights[t, k] · (silu(a) · b) down_weight[e]ᵀ

    The weights are laid out like `gate_up_proj` and `down_proj` in `transformers`. The routing weights are
    differentiable and need not sum to 1. An index equal to the number of experts adds nothing, which is how
    expert parallelism marks an expert that is on another rank. The experts run in the dtype of x and are summed
    in float32; the result has the shape and dtype of x.

    Source: Mixtral of Experts, https://arxiv.org/abs/2401.04088
    """

    def run(rows: Tensor, sizes: list[int]) -> Tensor:
        a, b = by_group(rows, gate_up_weight.mT, sizes).tensor_split(2, -1)
        return by_group(swiglu(a, b), down_weight.mT, sizes)

    return mix_experts(x, expert_indices, routing_weights, len(down_weight), run).to(x.dtype)


def _biased(x: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]) -> Tensor:
    runs = zip(by_group(x, weight, sizes).split(sizes), bias.to(x.dtype).unbind(), strict=True)
    return torch.cat([rows + shift for rows, shift in runs])


@declare(
    requires=[positive("experts"), positive("top_k"), Rule("limit must be positive", lambda limit: limit > 0)],
    shapes=[{**model, "tokens": (1, 64, 256, 4096)} for model in (*MODELS[:2], GPT_OSS)],
    options=[{}, {"routing_weights": torch.float32}],
    flops=lambda tokens, top_k, hidden, intermediate: 6 * tokens * top_k * hidden * intermediate,
    needed=each(_chosen_experts, "gate_up_weight", "gate_up_bias", "down_weight", "down_bias"),
)
def clamped_moe(
    x: Tokens,
    expert_indices: Int[Tensor, "tokens top_k", CHOICES],
    routing_weights: MixedFloat[Tensor, "tokens top_k", Values("", lambda z: z.sigmoid())],
    gate_up_weight: MixedFloat[Tensor, "experts hidden 2*intermediate", INPUT_FIRST],
    gate_up_bias: MixedFloat[Tensor, "experts 2*intermediate", MODERATE],
    down_weight: MixedFloat[Tensor, "experts intermediate hidden", INPUT_FIRST],
    down_bias: MixedFloat[Tensor, "experts hidden", MODERATE],
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tokens:
    """The experts of gpt-oss, for a routing that is given.

        (a, b) = the even and the odd columns of x_t gate_up_weight[e] + gate_up_bias[e],    e = expert_indices[t, k]
        a′ = min(a, limit),    b′ = clamp(b, −limit, limit)
        y_t = Σ_k routing_weights[t, k] · ((a′ · sigmoid(alpha · a′) · (b′ + 1)) down_weight[e] + down_bias[e])

    The weights are laid out like those of `GptOssExperts` in `transformers`. Indices and routing weights are as in
    `moe`. The result has the shape and dtype of x.

    Source: gpt-oss, https://arxiv.org/abs/2508.10925
    """

    def run(rows: Tensor, sizes: list[int]) -> Tensor:
        a, b = (
            wide(_biased(rows, gate_up_weight, gate_up_bias, sizes)).unflatten(1, (down_weight.shape[1], 2)).unbind(2)
        )
        a, b = a.clamp(max=limit), b.clamp(-limit, limit)
        return _biased((a * torch.sigmoid(alpha * a) * (b + 1)).to(x.dtype), down_weight, down_bias, sizes)

    return mix_experts(x, expert_indices, routing_weights, len(down_weight), run).to(x.dtype)


def _spread(z: Tensor) -> Tensor:
    """Logits in the order of z, far enough apart that bfloat16 keeps those of 256 experts distinct."""
    return z + (z.argsort().argsort() - z.shape[-1] / 2) / 16


UNTIED = Values("", _spread, {"large": lambda z: 16 * _spread(z), "crowded": lambda z: _spread(z.sort().values)})


@declare(
    requires=[Rule("top_k must lie between 1 and experts", lambda top_k, experts: 1 <= top_k <= experts)],
    shapes=sequences(*MODELS, lengths=[(1, 1), (64, 1), (1, 256), (2, 2048)]),
    flops=lambda batch, seq, top_k, hidden, intermediate: 6 * batch * seq * top_k * hidden * intermediate,
    needed=each(
        lambda batch, seq, top_k, experts: rows_used(experts, batch * seq, top_k),
        "gate_weight",
        "up_weight",
        "down_weight",
    ),
)
def momoe(
    x: Float[Tensor, "batch seq hidden", MODERATE],
    gate_weight: MixedFloat[Tensor, "experts hidden intermediate", INPUT_FIRST],
    up_weight: MixedFloat[Tensor, "experts hidden intermediate", INPUT_FIRST],
    down_weight: MixedFloat[Tensor, "experts intermediate hidden", INPUT_FIRST],
    router_logits: MixedFloat[Tensor, "batch seq experts", UNTIED],
    top_k: Annotated[int, Size(2)] = 2,
) -> Float[Tensor, "batch seq hidden"]:
    """SwiGLU experts together with their routing, and with weights laid out as [input, output].

        π = softmax of the top_k largest router_logits
        y = Σ_e π_e · (silu(x gate_weight[e]) · (x up_weight[e])) down_weight[e]        over those experts

    Gradients flow through π, but not through the choice of experts. Where logits tie for the last place, an
    implementation may take any of them. Evaluated in float32; the result has the shape and dtype of x.

    Source: MoMoE, https://github.com/tilde-research/momoe-release
    """

    def run(rows: Tensor, sizes: list[int]) -> Tensor:
        h = swiglu(by_group(rows, gate_weight, sizes), by_group(rows, up_weight, sizes))
        return by_group(h, down_weight, sizes)

    logits, indices = wide(router_logits).flatten(0, 1).topk(top_k)
    y = mix_experts(wide(x).flatten(0, 1), indices, logits.softmax(-1), len(down_weight), run)
    return y.reshape(x.shape).to(x.dtype)
