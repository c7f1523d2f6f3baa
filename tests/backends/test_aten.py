"""The `aten` adapters, as far as a CPU can run them."""

from dataclasses import replace

import pytest
import torch

from backends.limits import refusal, spec_of
from popcorn._registry import IMPLEMENTATIONS
from popcorn.bench._examiner import Examiner
from popcorn.bench._grid import template
from popcorn.bench._probes import probes
from popcorn.impls._aten import _attention

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("op", "name", "fitting", "excess"),
    [
        ("attn", "aten:flash", {"head_dim": 64, "value_dim": 64}, {"batch": 65536}),
        ("attn", "aten:efficient", {"head_dim": 64, "value_dim": 32}, {"value_dim": 36}),
    ],
)
def test_limits_refuse_what_a_kernel_cannot_launch(op, name, fitting, excess):
    assert refusal(op, name, **fitting) is None
    assert refusal(op, name, **fitting | excess)


@pytest.mark.parametrize("op", ["rms_norm", "add_rms_norm", "layer_norm", "softmax", "cross_entropy"])
def test_aten_passes_every_probe(op):
    spec = spec_of(op)
    case = template(spec, spec.options[0], torch.float32).resized(rows=37, hidden=203, tokens=37, vocab=203)
    outcomes = Examiner(spec, IMPLEMENTATIONS[op]["aten"], CPU).hazards(replace(case, grad=True))
    assert len(outcomes) > 10
    assert [outcome.detail for outcome in outcomes if outcome.status != "pass"] == []


@pytest.mark.parametrize(("seq", "kv_seq"), [(1, 9), (4, 9), (9, 9), (9, 4)])
@pytest.mark.parametrize("options", [{}, {"window": 3}, {"mask": torch.bool}, {"mask": True, "window": 3}], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_aten_attention_masks_as_the_reference_does(causal, options, seq, kv_seq):
    spec = spec_of("attn")
    case = template(spec, {"causal": causal, **options}, torch.float32)
    case = case.resized(batch=2, seq=seq, kv_seq=kv_seq, q_heads=4, kv_heads=2, head_dim=8, value_dim=8)
    case = replace(case, grad=options.get("mask") is not True)
    examiner = Examiner(spec, IMPLEMENTATIONS["attn"]["aten:flash_cpu"], CPU)
    assert examiner.accepts(case)
    for probe in probes(spec, case, CPU):
        if probe.name.startswith(("plain", "hidden rows", "leading axes")):
            outcome = examiner.outcome(probe.run, probe.name)
            assert outcome.status == "pass", outcome.detail


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("form", ["flash", "efficient", "cudnn"])
def test_aten_cuda_calls_fit_this_pytorch(form, window):
    """On the meta device PyTorch checks the arguments and follows its backward formula, without a kernel."""
    shapes = [(2, 5, 4, 16), (2, 13, 2, 16), (2, 13, 2, 16)]
    q, k, v = (torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    mask = {} if form == "flash" else {"mask": torch.empty(13, device="meta", dtype=torch.bool)}
    y = getattr(_attention, form)(q, k, v, causal=True, softmax_scale=None, window=window, **mask)
    assert y.shape == q.shape
    assert [grad.shape for grad in torch.autograd.grad(y.sum(), (q, k, v))] == shapes
