"""`selective_log_softmax` in Triton."""

from torch import Tensor

from popcorn.impls._policy_tl import policy


def selective_log_softmax(
    logits: Tensor, input_ids: Tensor, temperature: float = 0.9, mask: Tensor | None = None
) -> Tensor:
    return policy(logits, input_ids, mask, None, None, None, 1 / temperature, 0.0, 1.0, 1.0)
