"""Distillation losses with both output projections, a chunk of tokens at a time."""

import math

import torch
from torch import Tensor

from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._products import multiply, operand_dtype
from popcorn.impls.chunked._projection import total_loss


def _divergence(a: Tensor, b: Tensor, beta: float, differentiate: bool) -> tuple[Tensor, Tensor | None]:
    """Each row's `jsd` and its derivative by the student's logits. Overwrites the log-probabilities a and b."""
    if beta == 0:
        q = b.exp()
        return b.sub_(a).mul_(q).sum(-1), a.exp_().sub_(q) if differentiate else None
    p = a.exp()
    if beta == 1:
        terms = a.sub_(b).mul_(p)
        losses = own = terms.sum(-1)
    else:
        log_m = torch.logaddexp(b + math.log(beta), a + math.log1p(-beta))
        terms = a.sub_(log_m).mul_(p).mul_(1 - beta)
        own = terms.sum(-1)
        losses = own - beta * log_m.sub_(b).mul_(b.exp_()).sum(-1)
    # The student's terms are also the derivative by a, up to a multiple of p, which the softmax cancels.
    return losses, terms.addcmul_(p, own[:, None], value=-1) if differentiate else None


@CHUNKED.implements("linear_jsd")
def linear_jsd(
    student: Tensor,
    teacher: Tensor,
    student_weight: Tensor,
    teacher_weight: Tensor,
    beta: float = 0.5,
    temperature: float = 1.0,
) -> Tensor:
    dtype = operand_dtype(student)
    teacher, teacher_weight = teacher.detach().to(dtype), teacher_weight.detach().to(dtype)

    def cooled(x: Tensor) -> Tensor:
        return x if temperature == 1 else x.div_(temperature)

    def objective(z: Tensor, rows: slice, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        z = cooled(z).log_softmax(-1)
        log_q = cooled(multiply(teacher[rows], teacher_weight.T)).log_softmax(-1)
        losses, slopes = _divergence(z, log_q, beta, differentiate)
        return losses, None if slopes is None else cooled(slopes)

    total = total_loss(objective, student, student_weight)
    return total / len(student) if len(student) else total + torch.nan


@CHUNKED.implements("linear_kl_div")
def linear_kl_div(
    x: Tensor, target_x: Tensor, weight: Tensor, target_weight: Tensor, reduction: str = "batchmean"
) -> Tensor:
    return linear_jsd(x, target_x, weight, target_weight, beta=0.0)
