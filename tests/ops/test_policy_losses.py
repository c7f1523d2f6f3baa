import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ops.agreement import assert_agree, normal, with_gradients
from popcorn.kernels import grpo, grpo_offpolicy, selective_log_softmax

LOGITS, NOISE = normal((2, 7, 5), (2, 6))
IDS = torch.randint(5, (2, 7), generator=torch.Generator().manual_seed(0))
REF_LOGP, MASK, ADVANTAGES = -1 - NOISE.abs(), NOISE > -0.5, torch.tensor([1.5, -0.7], dtype=torch.float64)


def logp(logits):
    return -F.cross_entropy(logits[:, :-1].mT, IDS[:, 1:], reduction="none")


def test_selective_log_softmax_matches_pytorch():
    assert_agree(
        lambda logits: selective_log_softmax.reference(logits, IDS[:, 1:], mask=MASK),
        lambda logits: logp(logits / 0.9) * MASK,
        LOGITS,
    )


def test_grpo_is_the_off_policy_loss_at_the_sampling_policy():
    def off_policy(logits):
        return grpo_offpolicy.reference(logits, logp(logits), REF_LOGP, IDS[:, 1:], ADVANTAGES, MASK.double(), 1, 0.1)[
            0
        ]

    assert_agree(lambda z: grpo.reference(z, REF_LOGP, IDS, ADVANTAGES, 0.1, MASK.double()), off_policy, LOGITS)


def test_grpo_has_the_policy_gradient():
    loss, grad = with_gradients(lambda logits: grpo.reference(logits, REF_LOGP, IDS, ADVANTAGES, beta=0.0), LOGITS)
    assert_close(loss, -ADVANTAGES[:, None].expand(2, 6))
    assert_close(grad, with_gradients(lambda logits: -ADVANTAGES[:, None] * logp(logits), LOGITS)[1])


@pytest.mark.parametrize(("ratio", "clipped"), [(0.5, [0, 1]), (1.1, [0, 0]), (2.0, [1, 0])])
def test_only_moves_in_the_rewarded_direction_are_clipped(ratio, clipped):
    logits, old_logp = LOGITS.clone().requires_grad_(), (logp(LOGITS).exp() / ratio).log()
    loss, kl, flags = grpo_offpolicy.reference(logits, old_logp, REF_LOGP, IDS[:, 1:], ADVANTAGES, None, 1.0, 0.0)
    assert kl is None
    assert flags[:, 0].tolist() == clipped
    assert_close(loss[:, 0], -torch.minimum(ratio * ADVANTAGES, min(max(ratio, 0.8), 1.4) * ADVANTAGES))
    assert (torch.autograd.grad(loss.sum(), logits)[0] == 0).all((1, 2)).tolist() == clipped


def test_the_reported_terms_pass_no_gradient():
    def reported(logits):
        return grpo_offpolicy.reference(logits, REF_LOGP, REF_LOGP, IDS[:, 1:], ADVANTAGES, temperature=1.0)[1:]

    kl, _, grad = with_gradients(reported, LOGITS)
    gap = REF_LOGP - logp(LOGITS)
    assert_close(kl, gap.exp() - 1 - gap)
    assert not grad.any()
