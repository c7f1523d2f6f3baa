"""Policy gradients: per-token objectives for reinforcement learning. 16-bit inputs give float32 results."""

import math
from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor

from popcorn._ops._common import LOGITS, NORMAL, positive, wide
from popcorn._ops._diagnostics import without_gradient
from popcorn._ops._needed import tokens_kept
from popcorn._ops._shapes import Shape
from popcorn.spec import Bool, Float, Int, MixedFloat, Rule, Tries, Values, constant, indices_into
from popcorn.spec._contract import declare

IDS = replace(
    indices_into("vocab"),
    about="holds classes below vocab, also where it is masked",
    hazards={"masked": lambda z, vocab: torch.full_like(z, vocab - 1)},
)
# A hundredfold scale would put e^(ref_logp − ℓ) beyond every floating type.
POLICY = Values(LOGITS.about, NORMAL.draw, {**LOGITS.hazards, "large": lambda z: 3 * z})
SAMPLED = Values("holds finite log-probabilities", lambda z, vocab: -math.log(vocab) - z.abs())
KEPT = Values("holds 0 and 1", lambda z: z > -1)

Policy = Float[Tensor, "batch response+1 vocab", POLICY]
Ids = Int[Tensor, "batch response", IDS]
LogProbabilities = MixedFloat[Tensor, "batch response", SAMPLED, constant]
Advantages = MixedFloat[Tensor, "batch", NORMAL, constant]
CompletionMask = MixedFloat[Tensor, "batch response", KEPT, constant]
Temperature = Annotated[float, Tries(1.0, 2.0)]
Beta = Annotated[float, Tries(0.5, apart=(0.0,))]

SHAPES: list[Shape] = [
    {"vocab": vocab, "batch": batch, "response": response}
    for vocab in (4096, 32000, 151936)
    for batch, response in [(1, 1), (2, 32), (4, 128), (4, 512), (8, 1024)]
    if batch * response * vocab <= 2**29
]


def _scored(batch: int, response: int, mask: object) -> float:
    """The share of the logits that count: not the last position's, nor those of masked tokens."""
    return response / (response + 1) * (tokens_kept(batch * response) if mask else 1)


def _chosen_logp(logits: Tensor, ids: Tensor, temperature: float = 1.0) -> Tensor:
    log_p = (wide(logits[:, :-1]) / temperature).log_softmax(-1)
    return log_p.gather(-1, ids.long()[..., None])[..., 0]


def _kl_estimate(logp: Tensor, ref_logp: Tensor) -> Tensor:
    gap = ref_logp.detach().to(logp.dtype) - logp
    return gap.expm1() - gap


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask.detach().to(x.dtype)


@declare(
    requires=[positive("vocab"), positive("temperature")],
    shapes=SHAPES,
    needed={"logits": _scored},
)
def selective_log_softmax(
    logits: Float[Tensor, "batch response+1 vocab", LOGITS],
    input_ids: Ids,
    temperature: Temperature = 0.9,
    mask: Bool[Tensor, "batch response"] | None = None,
) -> Tensor:
    """The log-probability of each sampled token.

        y_t = log_softmax(logits_t / temperature)[input_ids_t]

    The ids are not shifted, and the last position of `logits` is not read. Where `mask` is false, y and its
    gradient are zero. The result is [batch, response]. Note that the default temperature is not 1.

    Source: DeepSeekMath, https://arxiv.org/abs/2402.03300
    """
    logp = _chosen_logp(logits, input_ids, temperature)
    return logp if mask is None else torch.where(mask, logp, 0)


@declare(
    requires=[positive("vocab")],
    shapes=SHAPES,
    options=[{"ref_logp": torch.float32}],
    needed={"logits": lambda batch, response, completion_mask: _scored(batch, response, completion_mask)},
)
def grpo(
    logits: Policy,
    ref_logp: LogProbabilities,
    input_ids: Int[Tensor, "batch response+1", IDS],
    advantages: Advantages,
    beta: Beta = 0.1,
    completion_mask: CompletionMask | None = None,
) -> Tensor:
    """Each token's GRPO loss, for samples from the policy that is being trained.

        ℓ_t = log_softmax(logits_t)[input_ids_(t+1)]        δ = ref_logp − ℓ        ρ = e^(ℓ − stop_gradient(ℓ))
        L = completion_mask · (β · (e^δ − 1 − δ) − ρ · advantages)

    ρ is always 1 but has derivative 1, so the gradient is not that of L's value. The last position of `logits`
    and the first of `input_ids` are not read. The result is [batch, response].

    Source: DeepSeekMath, https://arxiv.org/abs/2402.03300
    """
    logp = _chosen_logp(logits, input_ids[:, 1:])
    gain = (logp - logp.detach()).exp() * advantages.detach().to(logp.dtype)[:, None]
    return _masked(beta * _kl_estimate(logp, ref_logp) - gain if beta else -gain, completion_mask)


@declare(
    requires=[
        positive("vocab"),
        positive("temperature"),
        Rule("eps_low and eps_high must not be negative", lambda eps_low, eps_high: eps_low >= 0 and eps_high >= 0),
    ],
    shapes=SHAPES,
    options=[{"old_logp": torch.float32, "ref_logp": torch.float32}],
    needed={"logits": lambda batch, response, completion_mask: _scored(batch, response, completion_mask)},
)
def grpo_offpolicy(
    logits: Policy,
    old_logp: LogProbabilities,
    ref_logp: LogProbabilities,
    completion_ids: Ids,
    advantages: Advantages,
    completion_mask: CompletionMask | None = None,
    temperature: Temperature = 0.9,
    beta: Beta = 0.04,
    eps_low: Annotated[float, Tries(0.6)] = 0.2,
    eps_high: Annotated[float, Tries(0.05)] = 0.4,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Each token's clipped GRPO loss, for samples from an earlier policy.

        ℓ_t = log_softmax(logits_t / temperature)[completion_ids_t]        r = e^(ℓ − old_logp)
        δ = ref_logp − ℓ        K = e^δ − 1 − δ        A = advantages
        L = β · K − min(r · A, clip(r, 1 − eps_low, 1 + eps_high) · A)

    The ids are not shifted, and the last position of `logits` is not read. Returns (L, K, C), each
    [batch, response] and multiplied by `completion_mask`. C is 1 where the clipped term is the strictly
    smaller one, and otherwise 0. K and C pass no gradient. With β = 0, K is None and `ref_logp` is not read.

    Source: DeepSeekMath, https://arxiv.org/abs/2402.03300, and Proximal Policy Optimization Algorithms,
    https://arxiv.org/abs/1707.06347
    """
    logp = _chosen_logp(logits, completion_ids, temperature)
    ratio, advantage = (logp - old_logp.detach().to(logp.dtype)).exp(), advantages.detach().to(logp.dtype)[:, None]
    low, high = 1 - eps_low, 1 + eps_high
    clipped = ((ratio < low) & (advantage < 0)) | ((ratio > high) & (advantage > 0))
    loss = -torch.where(clipped, ratio.clamp(low, high), ratio) * advantage
    kl = _kl_estimate(logp, ref_logp) if beta else None
    loss = _masked(loss if kl is None else loss + beta * kl, completion_mask)

    def report(x: Tensor) -> Tensor:
        return without_gradient(_masked(x.to(loss.dtype), completion_mask), loss)

    return loss, None if kl is None else report(kl), report(clipped)
