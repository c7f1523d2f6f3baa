from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ops.agreement import assert_agree, normal
from popcorn.kernels import jsd, kl_div, linear_jsd, linear_kl_div, tvd

LOG_P, LOG_Q = (z.log_softmax(-1) for z in normal((5, 9), (5, 9)))
pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")


def kl(log_from, log_to):
    return F.kl_div(log_to, log_from, reduction="batchmean", log_target=True)


def models(tokens, vocab):
    return normal((tokens, 4), (tokens, 3), (vocab, 4), (vocab, 3))


@pytest.mark.parametrize("reduction", ["mean", "sum", "batchmean", "none"])
@pytest.mark.parametrize("log_target", [False, True])
def test_kl_div_matches_pytorch(reduction, log_target):
    target = LOG_Q if log_target else LOG_Q.exp() * (LOG_Q > -2.5)
    options = {"target": target, "reduction": reduction, "log_target": log_target}
    assert_agree(partial(kl_div.reference, **options), partial(F.kl_div, **options), LOG_P)


@pytest.mark.parametrize("eps", [1e-10, 0.0])
def test_a_zero_target_gives_zero_in_float16(eps):
    assert not kl_div.reference(LOG_P.half(), torch.zeros_like(LOG_P).half(), "none", eps=eps).any()


def test_jsd_weights_the_teacher_by_beta():
    def theirs(log_p):
        log_m = (0.2 * LOG_Q.exp() + 0.8 * log_p.exp()).log()
        return 0.2 * kl(LOG_Q, log_m) + 0.8 * kl(log_p, log_m)

    assert_agree(partial(jsd.reference, log_q=LOG_Q, beta=0.2), theirs, LOG_P)


def test_jsd_ends_are_the_two_kl_divergences():
    assert_agree(partial(jsd.reference, log_q=LOG_Q, beta=0.0), partial(kl, LOG_Q), LOG_P)
    assert_agree(partial(jsd.reference, log_q=LOG_Q, beta=1.0), partial(kl, log_to=LOG_Q), LOG_P)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_tvd_is_half_the_l1_loss(reduction):
    p, q = LOG_P.exp(), torch.cat([LOG_P[:1], LOG_Q[1:]]).exp()
    assert_agree(lambda p: tvd.reference(p, q, reduction), lambda p: F.l1_loss(p, q, reduction=reduction) / 2, p)


def test_linear_kl_div_matches_pytorch():
    def theirs(x, target_x, weight, target_weight):
        return kl(F.linear(target_x, target_weight).log_softmax(-1).detach(), F.linear(x, weight).log_softmax(-1))

    assert_agree(linear_kl_div.reference, theirs, *models(5, 9))


def test_linear_jsd_applies_the_temperature_to_both_models():
    student, teacher, *weights = models(5, 9)
    cooled = linear_jsd.reference(student, teacher, *weights, temperature=2.0)
    assert_close(cooled, linear_jsd.reference(student / 2, teacher / 2, *weights))


@pytest.mark.parametrize(("tokens", "vocab"), [(260, 11000), (1, 1), (0, 9)])
@pytest.mark.parametrize(
    "run",
    [linear_kl_div, *(partial(linear_jsd, beta=beta, temperature=1.7) for beta in (0.0, 0.3, 1.0))],
    ids=["kl", "forward", "mixed", "reverse"],
)
def test_chunked(run, tokens, vocab):
    ours, theirs = (partial(run, backend=name) for name in ("chunked", "torch"))
    assert_agree(ours, theirs, *models(tokens, vocab), atol=1e-12, rtol=1e-10, equal_nan=True)
