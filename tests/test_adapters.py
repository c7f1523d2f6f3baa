"""The `liger`, `fla` and `aten` adapters, as far as a CPU can run them."""

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import popcorn
from popcorn._records.record import Stack
from popcorn._registry import BACKENDS, IMPLEMENTATIONS, limit_facts, load_failure, unsupported
from popcorn.bench._examiner import Examiner
from popcorn.bench._grid import template
from popcorn.bench._probes import probes
from popcorn.impls._aten import _attention

CPU = torch.device("cpu")
H100 = Stack("cuda", "NVIDIA H100", "sm_90", "2.11.0", "3.6.0")
LIBRARIES = {"liger": "liger_kernel", "fla": "fla"}
ADAPTERS = [impl for name in (*LIBRARIES, "aten") if name in BACKENDS for impl in BACKENDS[name]._implementations]


def spec_of(op):
    return popcorn.KERNELS[op]._spec


def refusal(op, name, grad=True, options=None, **dims):
    spec = spec_of(op)
    case = replace(template(spec, options or spec.options[0], torch.bfloat16).resized(**dims), grad=grad)
    return unsupported(spec, IMPLEMENTATIONS[op][name], limit_facts(spec.facts(case), H100))


@pytest.mark.parametrize("impl", ADAPTERS, ids=lambda impl: f"{impl.op}-{impl.name}")
def test_signature_and_limits_fit_the_op(impl):
    spec = spec_of(impl.op)
    assert load_failure(spec, impl) is None
    assert set(impl.signature.parameters) <= {param.name for param in spec.params}
    # A limit that names an unknown fact would be skipped, and so never hold anything back.
    known = {*spec.dims, *limit_facts(spec.facts(template(spec, {}, torch.bfloat16)), H100)}
    assert {name for rule in (*impl.backend.limits, *impl.limits) for name in rule.facts} <= known


@pytest.mark.parametrize("backend", LIBRARIES)
def test_kernels_match_the_reference_in_the_interpreter(backend):
    if backend not in BACKENDS or not importlib.util.find_spec(LIBRARIES[backend]):
        pytest.skip(f"popcorn-{backend} is not installed")
    command = [sys.executable, Path(__file__).with_name("interpret_adapters.py"), backend]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    results = [json.loads(line) for line in run.stdout.splitlines()]
    assert [fault for result in results for fault in result["faults"]] == []
    tried = {(result["op"], result["name"]) for result in results if result["trials"]}
    assert tried == {(impl.op, impl.name) for impl in BACKENDS[backend]._implementations}


@pytest.mark.parametrize(
    ("op", "name", "fitting", "excess"),
    [
        ("rms_norm", "liger", {"hidden": 65536}, {"hidden": 65537}),
        ("layer_norm", "fla", {"hidden": 32768}, {"hidden": 32769}),
        ("attn", "fla", {"batch": 10922, "q_heads": 6}, {"batch": 10923}),
        ("attn", "fla", {"seq": 8, "kv_seq": 8}, {"kv_seq": 9}),
        ("attn", "aten:flash", {"head_dim": 64, "value_dim": 64}, {"batch": 65536}),
        ("attn", "aten:efficient", {"head_dim": 64, "value_dim": 32}, {"value_dim": 36}),
        ("gated_delta_rule", "fla:chunk", {"key_dim": 64, "value_dim": 64, "v_heads": 6}, {"batch": 10923}),
        ("gated_delta_rule", "fla:recurrent", {"grad": False}, {"grad": True}),
    ],
)
def test_limits_refuse_what_a_kernel_cannot_launch(op, name, fitting, excess):
    if name not in IMPLEMENTATIONS[op]:
        pytest.skip(f"{name} is not installed")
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
