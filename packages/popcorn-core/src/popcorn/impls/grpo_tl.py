"""`grpo` in Triton."""

from torch import Tensor

from popcorn.impls._policy_tl import policy


def grpo(
    logits: Tensor,
    ref_logp: Tensor,
    input_ids: Tensor,
    advantages: Tensor,
    beta: float = 0.1,
    completion_mask: Tensor | None = None,
) -> Tensor:
    ref = ref_logp if beta else None
    return policy(logits, input_ids, completion_mask, advantages, None, ref, 1.0, float(beta), 1.0, 1.0)
