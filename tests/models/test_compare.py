import copy

import pytest
import torch
from torch import nn

import popcorn
from models.tiny import DEVICE, build, calls, tokens
from popcorn._models import mlps


def padded():
    mask = (torch.arange(11) < torch.tensor([[11], [4]])).to(DEVICE)
    return {"input_ids": tokens(), "attention_mask": mask.long(), "labels": tokens().where(mask, -100)}


@pytest.mark.parametrize("is_patched", [False, True])
def test_each_side_runs_its_own_code_and_the_patch_stays_as_it_was(is_patched):
    model, ops = build("phi3", resid_pdrop=0.3).train(), []
    expected = copy.deepcopy(model).eval()(**padded()).loss.item()
    if is_patched:
        popcorn.patch(model, skip=["swiglu"])

    def loss(model, batch):
        with calls() as seen:
            found = model(**batch).loss
        ops.append(set(seen))
        return found

    comparison = popcorn.compare(model, padded(), loss=loss, steps=1)
    stock, patched = ops[: len(ops) // 2], ops[len(ops) // 2 :]
    assert not any(stock)
    assert all("attn_varlen" in ran and ("swiglu" in ran) != is_patched for ran in patched)
    assert [comparison.stock.loss, comparison.patched.loss] == pytest.approx([expected] * 2, rel=1e-5)
    assert comparison.gradient_error < 1e-4
    assert (comparison.patched.peak_bytes is None) == (DEVICE == "cpu")
    assert comparison.patched.profile[0][0][:80] in str(comparison)
    loss(model, padded())
    assert ops[-1] == (patched[0] if is_patched else set())


def test_a_wrong_op_shows(monkeypatch):
    model = build()
    popcorn.patch(model)
    monkeypatch.setattr(mlps, "project_gated", lambda op, a, b, down: down(a * b))
    comparison = popcorn.compare(model, padded(), steps=1)
    assert comparison.gradient_error > 0.1
    assert comparison.patched.loss != pytest.approx(comparison.stock.loss, rel=1e-4)


def test_nothing_of_the_model_changes():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.RMSNorm(8).eval()).to(DEVICE)
    x = torch.randn(4, 8, device=DEVICE)
    model[0].weight.grad = gradient = torch.ones_like(model[0].weight)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    comparison = popcorn.compare(model, x, loss=lambda model, x: model(x).sin().sum(), steps=1)
    assert comparison.gradient_error < 1e-4
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model[0].weight.grad is gradient
    assert gradient.eq(1).all()
    assert model[0].bias.grad is None
    assert [module.training for module in model] == [True, True, True, False]
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_have_their_gradients_compared(reentrant):
    model = build().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert popcorn.compare(model, padded(), steps=1).gradient_error < 1e-4


def test_without_gradients_only_the_loss_is_compared():
    with torch.no_grad():
        comparison = popcorn.compare(build(), padded(), steps=1)
    assert comparison.gradient_error is None
    assert "gradients" not in str(comparison)


def test_a_side_that_does_not_fit_leaves_the_other():
    def loss(model, batch):
        with calls() as seen:
            found = model(**batch).loss
        if not seen:
            raise torch.OutOfMemoryError
        return found

    comparison = popcorn.compare(build(), padded(), loss=loss, steps=1)
    assert (comparison.stock, comparison.gradient_error) == (None, None)
    assert "out of memory" in str(comparison)
    assert f"{comparison.patched.loss:.6g}" in str(comparison)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="got NoneType; put labels in the batch"):
        popcorn.compare(build(), tokens())
    with pytest.raises(ValueError, match=r"got a tensor of \(2, 8\)"):
        popcorn.compare(nn.RMSNorm(8), (torch.ones(2, 8),))
    with pytest.raises(ValueError, match="steps must be at least 1, got 0"):
        popcorn.compare(build(), padded(), steps=0)
    with pytest.raises(TypeError, match=r"compare: model must be a torch\.nn\.Module"):
        popcorn.compare("llama", padded())
