"""Polynomial attention: causal attention whose weights are quadratic in the scores, so that moments sum up the past."""

from collections.abc import Callable
from typing import Annotated

import torch
from torch import Tensor

from popcorn._ops._common import EPS, Scale, default_scale, wide
from popcorn._ops._recurrence import STATES, Offsets, each_sequence
from popcorn._ops._sequences import (
    HEAD_RULES,
    HeadValues,
    Keys,
    Result,
    at_lengths,
    finish,
    normalized,
    training_and_decoding,
    with_ones,
)
from popcorn.spec import MixedFloat, Tries, Values
from popcorn.spec._contract import declare

BASED_EPS = 1e-6

Map = Callable[[Tensor], Tensor]


def taylor(x: Tensor) -> Tensor:
    return 1 + x + x.square() / 2


def square_features(x: Tensor) -> Tensor:
    """ψ with ⟨ψ(q), ψ(k)⟩ = ⟨q, k⟩²: each x_i · x_j with i ≤ j, times √2 where it also stands for x_j · x_i."""
    i, j = torch.triu_indices(x.shape[-1], x.shape[-1], device=x.device)
    return x[..., i] * x[..., j] * (1 + (i < j).to(x.dtype)).sqrt()


def taylor_features(x: Tensor) -> Tensor:
    """φ with ⟨φ(q), φ(k)⟩ = taylor(⟨q, k⟩)."""
    return torch.cat([torch.ones_like(x[..., :1]), x, square_features(x) / 2**0.5], -1)


def _moments(features: Map, z: Tensor, rng: torch.Generator, key_dim: int, normalize: bool) -> Tensor:
    """Draws a state. Its first column, the normalizer, is built from real keys so that denominators stay positive."""
    if normalize:
        keys = torch.randn(*z.shape[:2], 8, key_dim, generator=rng, device=z.device)
        z[..., 0] = features(keys).sum(2)
    return z


_ABOUT = "has, when normalizing, a first column that is a sum of the features of keys"
TAYLOR_MOMENTS = Values(_ABOUT, lambda z, rng, key_dim, use_norm: _moments(taylor_features, z, rng, key_dim, use_norm))
SQUARE_MOMENTS = Values(
    _ABOUT, lambda z, rng, key_dim, use_normalize: _moments(square_features, z, rng, key_dim, use_normalize)
)
TaylorState = MixedFloat[Tensor, "states heads (key_dim+1)*(key_dim+2)//2 use_norm+value_dim", TAYLOR_MOMENTS]
SquareState = MixedFloat[Tensor, "states heads key_dim*(key_dim+1)//2 use_normalize+value_dim", SQUARE_MOMENTS]

COMMON = {
    "derived": STATES,
    # The state grows with the square of key_dim, so models project queries and keys down to 16.
    "shapes": at_lengths(
        {"heads": 4, "key_dim": 16, "value_dim": 64},
        {"heads": 16, "key_dim": 16, "value_dim": 64},
        {"heads": 16, "key_dim": 16, "value_dim": 128},
    ),
    "options": training_and_decoding(),
    "flops": lambda batch, seq, heads, key_dim, value_dim: 2 * batch * seq * heads * key_dim**2 * value_dim,
}


def _weighted_sums(
    weight: Map,
    features: Map,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Σ_(j≤t) weight(⟨q_t, k_j⟩) v_j. Tokens of other calls take part through their `features`."""

    def run(state: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor | None]:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        sums = wide(weight(wide(q @ k.mT)).tril() @ v)
        if state is not None:
            sums = sums + features(q) @ state.to(v.dtype)
        if not output_final_state:
            return sums.transpose(1, 2), None
        moments = wide(features(k).mT @ v)
        return sums.transpose(1, 2), moments if state is None else state.to(v.dtype) + moments

    return each_sequence(run, initial_state, [q, wide(k), wide(v)], cu_seqlens)


@declare(requires=HEAD_RULES, **COMMON)
def based(
    q: Keys,
    k: Keys,
    v: HeadValues,
    use_norm: bool = True,
    softmax_scale: Scale = None,
    initial_state: TaylorState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """Causal attention with the exponential cut off after its quadratic term.

        x_tj = c · ⟨q_t, k_j⟩        a_tj = 1 + x_tj + x_tj² / 2        o_t = Σ_(j≤t) a_tj v_j / (Σ_(j≤t) a_tj + 10⁻⁶)

    c is `softmax_scale`, or 1 / √key_dim. Without `use_norm` there is no denominator. Returns o with the shape and
    dtype of v; with `output_final_state`, (o, state). The state is Σ_j φ(k_j) v_jᵀ with φ(k) = (1, k, ψ(k) / √2) and
    the ψ of `rebased`: float32 [states, heads, (key_dim + 1)(key_dim + 2) / 2, value_dim]. With `use_norm`,
    Σ_j φ(k_j) is one more column in front.

    Source: Simple linear attention language models balance the recall-throughput tradeoff,
    https://arxiv.org/abs/2402.18668
    """
    queries, values = default_scale(softmax_scale, q) * wide(q), with_ones(v, use_norm)
    sums, state = _weighted_sums(
        taylor, taylor_features, queries, k, values, initial_state, output_final_state, cu_seqlens
    )
    return finish(normalized(sums, use_norm, BASED_EPS), q, state, output_final_state)


@declare(requires=[EPS, *HEAD_RULES], **COMMON)
def rebased(
    q: Keys,
    k: Keys,
    v: HeadValues,
    eps: Annotated[float, Tries(0.1)] = 1e-5,
    use_scale: bool = True,
    use_normalize: bool = True,
    initial_state: SquareState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """Causal attention whose weights are the squared scores.

        a_tj = (c · ⟨q_t, k_j⟩)²        o_t = Σ_(j≤t) a_tj v_j / (Σ_(j≤t) a_tj + eps)

    c is 1 / √key_dim with `use_scale`, and otherwise 1. Without `use_normalize` there is no denominator. The paper's
    learned map of q and k is the caller's. Returns o with the shape and dtype of v; with `output_final_state`,
    (o, state). The state is Σ_j ψ(k_j) v_jᵀ, where ψ(k) is the upper triangle of k kᵀ, row by row, times √2 off the
    diagonal: float32 [states, heads, key_dim (key_dim + 1) / 2, value_dim]. With `use_normalize`, Σ_j ψ(k_j) is one
    more column in front.

    Source: Linear Transformers with Learnable Kernel Functions are Better In-Context Models,
    https://arxiv.org/abs/2402.10644
    """
    queries, values = default_scale(None if use_scale else 1.0, q) * wide(q), with_ones(v, use_normalize)
    sums, state = _weighted_sums(
        torch.square, square_features, queries, k, values, initial_state, output_final_state, cu_seqlens
    )
    return finish(normalized(sums, use_normalize, eps), q, state, output_final_state)
