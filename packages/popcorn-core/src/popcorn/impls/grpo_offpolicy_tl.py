"""`grpo_offpolicy` in Triton."""

from torch import Tensor

from popcorn.impls._policy_tl import policy


def grpo_offpolicy(
    logits: Tensor,
    old_logp: Tensor,
    ref_logp: Tensor,
    completion_ids: Tensor,
    advantages: Tensor,
    completion_mask: Tensor | None = None,
    temperature: float = 0.9,
    beta: float = 0.04,
    eps_low: float = 0.2,
    eps_high: float = 0.4,
) -> tuple[Tensor, Tensor | None, Tensor]:
    tensors = logits, completion_ids, completion_mask, advantages, old_logp, ref_logp if beta else None
    return policy(*tensors, 1 / temperature, float(beta), 1.0 - eps_low, 1.0 + eps_high)
