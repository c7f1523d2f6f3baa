"""Divergences: how far a student's distribution is from a teacher's. The teacher gets no gradient."""

import math
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import EPS, MODERATE, WEIGHT, positive, wide
from popcorn._ops._shapes import VOCABULARIES, Shape, rows_by
from popcorn.spec import Float, MixedFloat, Rule, Tries, Values, constant
from popcorn.spec._contract import declare


def _distribution(logits: Tensor, log: bool) -> Tensor:
    return logits.log_softmax(-1) if log else logits.softmax(-1)


def _sparse(z: Tensor) -> Tensor:
    """Probabilities with exact zeros, like those of a teacher that keeps only its likeliest classes."""
    return z.masked_fill(z < z.mean(-1, keepdim=True), -torch.inf).softmax(-1)


LOG_PROBABILITIES = Values(
    "holds finite log-probabilities",
    lambda z: (2 * z).log_softmax(-1),
    {"peaked": lambda z: (30 * z).log_softmax(-1)},
)
PROBABILITIES = Values(
    "holds probabilities", lambda z: (2 * z).softmax(-1), {"peaked": lambda z: (30 * z).softmax(-1), "sparse": _sparse}
)
TARGETS = Values(
    "holds probabilities, or finite log-probabilities with log_target",
    lambda z, log_target: _distribution(2 * z, log_target),
    {
        "peaked": lambda z, log_target: _distribution(30 * z, log_target),
        "sparse": lambda z, log_target: _sparse(z).log().clamp_min(-1e4) if log_target else _sparse(z),
    },
)
Reduction = Literal["mean", "sum", "batchmean", "none"]
Beta = Annotated[float, Tries(0.1, 0.9, apart=(0.0, 1.0))]

BETA = Rule("beta must lie in [0, 1]", lambda beta: 0 <= beta <= 1)
SHAPES = rows_by("vocab", VOCABULARIES, rows="tokens", most=2**28)


def _distillation_shapes(teacher_hidden: str) -> list[Shape]:
    return [
        {"hidden": 128, teacher_hidden: 256, "vocab": 4096, "tokens": (1, 64, 256, 16384)},
        {"hidden": 576, teacher_hidden: 2048, "vocab": 49152, "tokens": (1, 256, 2048, 4096)},
        {"hidden": 2048, teacher_hidden: 2048, "vocab": 128256, "tokens": (1, 256, 2048)},
    ]


def _reduce(terms: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return terms
    return terms.sum() / {"sum": 1, "batchmean": terms.shape[0], "mean": terms.numel()}[reduction]


def _log_probabilities(x: Tensor, weight: Tensor, temperature: float = 1.0) -> Tensor:
    h = wide(x)
    return (wide(F.linear(h, weight.to(h.dtype))) / temperature).log_softmax(-1)


@declare(
    requires=[EPS],
    shapes=SHAPES,
    options=[{"reduction": "batchmean"}, {}],
    backward_elements=lambda tokens, vocab: 2 * tokens * vocab,
)
def kl_div(
    x: Float[Tensor, "tokens vocab", LOG_PROBABILITIES],
    target: Float[Tensor, "tokens vocab", TARGETS, constant],
    reduction: Reduction = "mean",
    log_target: bool = False,
    eps: Annotated[float, Tries(1e-2)] = 1e-10,
) -> Tensor:
    """The Kullback–Leibler divergence KL(target ‖ e^x).

        D = target · (ln max(target, eps) − x),    or with `log_target`    D = e^target · (target − x)

    A target of zero gives zero. A `reduction` of "none" returns D as [tokens, vocab], and "sum" its sum;
    "batchmean" divides that by tokens, and "mean" by tokens · vocab. The result has x's dtype.

    Source: Distilling the Knowledge in a Neural Network, https://arxiv.org/abs/1503.02531
    """
    t = wide(target.detach())
    p, log_p = (t.exp(), t) if log_target else (t, t.clamp_min(eps).log().masked_fill(t == 0, 0))
    return _reduce(p * (log_p - wide(x)), reduction).to(x.dtype)


@declare(
    requires=[positive("vocab")],
    twins={"target_hidden": "hidden"},
    shapes=_distillation_shapes("target_hidden"),
    flops=lambda tokens, vocab, hidden, target_hidden: 2 * tokens * vocab * (hidden + target_hidden),
)
def linear_kl_div(
    x: Float[Tensor, "tokens hidden", MODERATE],
    target_x: Float[Tensor, "tokens target_hidden", MODERATE, constant],
    weight: MixedFloat[Tensor, "vocab hidden", WEIGHT],
    target_weight: MixedFloat[Tensor, "vocab target_hidden", WEIGHT, constant],
    reduction: Literal["batchmean"] = "batchmean",
) -> Tensor:
    """Two output projections and `kl_div` as one op, so that kernels need not hold all the logits.

        a = log_softmax(x · weightᵀ)        b = log_softmax(target_x · target_weightᵀ)
        L = Σ e^b · (b − a) / tokens

    The result is a number, in float32 for 16-bit inputs.

    Source: Liger Kernel, https://arxiv.org/abs/2410.10989
    """
    return kl_div(_log_probabilities(x, weight), _log_probabilities(target_x, target_weight), reduction, True)


@declare(requires=[BETA], shapes=SHAPES)
def jsd(
    log_p: Float[Tensor, "tokens vocab", LOG_PROBABILITIES],
    log_q: Float[Tensor, "tokens vocab", LOG_PROBABILITIES, constant],
    beta: Beta = 0.5,
) -> Tensor:
    """The generalized Jensen–Shannon divergence of a student P = e^log_p and a teacher Q = e^log_q.

        M = β · Q + (1 − β) · P        L = (β · KL(Q ‖ M) + (1 − β) · KL(P ‖ M)) / tokens

    That would vanish at the ends, so β = 0 stands for KL(Q ‖ P) and β = 1 for KL(P ‖ Q). KL sums over all
    entries. The result is a number in the dtype of `log_p`.

    Source: On-Policy Distillation of Language Models, https://arxiv.org/abs/2306.13649
    """
    a, b = wide(log_p), wide(log_q.detach())
    if beta == 0:
        terms = b.exp() * (b - a)
    elif beta == 1:
        terms = a.exp() * (a - b)
    else:
        log_m = torch.logaddexp(b + math.log(beta), a + math.log1p(-beta))
        terms = beta * b.exp() * (b - log_m) + (1 - beta) * a.exp() * (a - log_m)
    return _reduce(terms, "batchmean").to(log_p.dtype)


@declare(
    requires=[BETA, positive("temperature"), positive("vocab")],
    twins={"teacher_hidden": "hidden"},
    shapes=_distillation_shapes("teacher_hidden"),
    flops=lambda tokens, vocab, hidden, teacher_hidden: 2 * tokens * vocab * (hidden + teacher_hidden),
)
def linear_jsd(
    student: Float[Tensor, "tokens hidden", MODERATE],
    teacher: Float[Tensor, "tokens teacher_hidden", MODERATE, constant],
    student_weight: MixedFloat[Tensor, "vocab hidden", WEIGHT],
    teacher_weight: MixedFloat[Tensor, "vocab teacher_hidden", WEIGHT, constant],
    beta: Beta = 0.5,
    temperature: Annotated[float, Tries(2.0, 0.7)] = 1.0,
) -> Tensor:
    """Two output projections and `jsd` as one op, so that kernels need not hold all the logits.

        L = jsd(log_softmax(student · student_weightᵀ / τ), log_softmax(teacher · teacher_weightᵀ / τ), β)

    τ is `temperature`; L is not multiplied by τ². The result is a number, in float32 for 16-bit inputs.

    Source: Liger Kernel, https://arxiv.org/abs/2410.10989
    """
    log_p = _log_probabilities(student, student_weight, temperature)
    return jsd(log_p, _log_probabilities(teacher, teacher_weight, temperature), beta)


@declare(shapes=SHAPES, options=[{"reduction": "batchmean"}, {}])
def tvd(
    p: Float[Tensor, "tokens vocab", PROBABILITIES],
    q: Float[Tensor, "tokens vocab", PROBABILITIES, constant],
    reduction: Reduction = "mean",
) -> Tensor:
    """The total variation distance.

        D = |p − q| / 2

    The gradient is zero where p = q. "none" returns D as [tokens, vocab] in p's dtype. The other reductions
    are as in `kl_div`, but give float32 for 16-bit inputs.

    Source: f-Divergence Minimization for Sequence-Level Knowledge Distillation, https://arxiv.org/abs/2307.15190
    """
    terms = (wide(p) - wide(q.detach())).abs() / 2
    return terms.to(p.dtype) if reduction == "none" else _reduce(terms, reduction)
