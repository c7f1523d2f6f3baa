"""`jsd` in Triton."""

from torch import Tensor

from popcorn.impls._divergence_tl import divergence, jsd_kind


def jsd(log_p: Tensor, log_q: Tensor, beta: float = 0.5) -> Tensor:
    return divergence(log_p, log_q, jsd_kind(beta), float(beta), "batchmean")
