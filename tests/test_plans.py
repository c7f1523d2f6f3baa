import codecs
import copy
import gc
import json
import pickle
import random
import time
import warnings
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import popcorn
from popcorn.kernels import attn, gated_delta_rule
from support.toy import Spy, formula, make_op

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")

# As the first release wrote it. Every later one must read this, so add files for new versions and never edit it.
VERSION_1 = """{
  "format": "popcorn-plan",
  "version": 1,
  "objective": "time",
  "choices": [
    {
      "op": "attn",
      "backend": "chunked",
      "device_type": "cpu",
      "dims": {"batch": 1, "head_dim": 8, "kv_heads": 2, "kv_seq": 16, "q_heads": 2, "seq": 16, "value_dim": 8},
      "dtypes": {"k": "float32", "q": "float32", "v": "float32"},
      "options": {"causal": true},
      "grad": false,
      "traits": [],
      "calls": 4,
      "cost": {"ms": 0.5, "peak_bytes": 1024},
      "untuned": {"backend": "torch", "ms": 2.0, "peak_bytes": 4096},
      "reference": {"backend": "torch", "ms": 2.0, "peak_bytes": 4096},
      "stack": {"device": "An Old CPU", "arch": "x86_64", "torch": "2.0.0", "triton": ""},
      "code": {"fingerprint": "0123456789abcdef", "library": "", "contract": "0123456789abcdef"}
    }
  ]
}
"""


def inputs(rows=8, **options):
    return torch.randn(rows, 16, **options), torch.randn(16, **options)


def slow(*args):
    time.sleep(0.003)
    return formula(*args)


@pytest.fixture
def spy():
    spy = Spy(make_op())
    spy.add("fast")
    spy.add("slow", slow)
    return spy


@pytest.fixture
def saved(spy, tmp_path):
    with popcorn.record() as workload:
        spy.op(*inputs())
    popcorn.tune(workload).save(path := tmp_path / "plans" / "plan.json")
    return path


def edit(path, **fields):
    plan = json.loads(path.read_text())
    plan["choices"][0] |= fields
    path.write_text(json.dumps(plan))


def test_a_workload_counts_distinct_calls_and_keeps_no_tensors(spy):
    x, gain = inputs(requires_grad=True)
    spy.op(x, gain)  # warm calls count too
    with popcorn.record() as outer:
        spy.op(x, gain)
        with popcorn.record() as inner:
            spy.op(x, gain), spy.op(x.view(2, 4, 16), gain), spy.op(x[:3], gain, slope=0.5)
    spy.op(x[:1], gain)
    assert (len(outer), len(inner)) == (2, 2)
    assert [line.split()[0] for line in repr(outer).splitlines()] == ["calls", "3", "1"]
    alive = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert alive() is None


def test_a_workload_sees_recomputed_and_compiled_calls(spy):
    x, gain = inputs(requires_grad=True)
    compiled = torch.compile(lambda q: attn(q, q, q), fullgraph=True, backend="eager")
    compiled(q := torch.randn(1, 4, 2, 8))
    with popcorn.record() as workload:
        checkpoint(spy.op, x, gain, use_reentrant=False).sum().backward()
        compiled(q)
    assert [line.split()[:2] for line in repr(workload).splitlines()[1:]] == [["2", "scaled_tanh"], ["1", "attn"]]


def test_tuning_measures_the_calls_as_they_were_made(spy):
    seen = set()

    def watched(x, gain, *rest):
        seen.add((x.shape, x.stride(), x.requires_grad, gain.requires_grad, torch.is_autocast_enabled("cpu")))
        return formula(x, gain, *rest)

    spy.add("watched", watched)
    x = torch.randn(2, 3, 32)[..., 16:].requires_grad_()
    with popcorn.record() as workload, torch.autocast("cpu"):
        spy.op(x, torch.randn(16))
    with torch.inference_mode():
        plan = popcorn.tune(workload)
    assert (x.shape, x.stride(), True, False, True) in seen
    assert "grad,autocast,frozen,strided" in repr(plan)


def test_a_plan_prints_its_gain_and_survives_saving(spy, saved):
    plan = popcorn.Plan.load(saved)
    assert repr(plan).splitlines()[1].split()[:3] == ["scaled_tanh", "1", "fast"]
    assert "against untuned dispatch, these calls take" in repr(plan)
    assert plan.differences() == []
    assert plan == copy.deepcopy(plan) == pickle.loads(pickle.dumps(plan))
    plan.save(again := saved.with_name("again.json"))
    assert again.read_bytes() == saved.read_bytes()


def test_packed_calls_of_a_real_op_can_be_tuned():
    q, gates = torch.randn(1, 24, 2, 8), torch.rand(1, 24, 2)
    with popcorn.record() as workload:
        gated_delta_rule(q, q, q, -gates, gates, cu_seqlens=torch.tensor([0, 5, 24]))
    with popcorn.config(plan=popcorn.tune(workload)):
        found = gated_delta_rule.explain(q, q, q, -gates, gates, cu_seqlens=torch.tensor([0, 9, 24]))
    assert "is the choice of the plan" in str(found)


def test_a_plan_pins_its_calls_only_and_yields_to_a_forced_backend(spy, saved, monkeypatch):
    edit(saved, backend="slow", code=None)
    with popcorn.config(plan=saved):
        assert (spy.ran(*inputs()), spy.ran(*inputs(9)), spy.ran(*inputs(), backend="fast")) == ("slow", "fast", "fast")
    assert spy.ran(*inputs()) == "fast"
    monkeypatch.setenv("POPCORN_PLAN", str(saved))
    spy.op._router.refresh()
    assert spy.ran(*inputs()) == "slow"
    with popcorn.config(plan=False):
        assert spy.ran(*inputs()) == "fast"


def test_on_a_machine_without_its_records_the_pinned_kernel_is_graded_first(spy, saved, tmp_path):
    with popcorn.config(plan=saved, cache_dir=tmp_path / "elsewhere"), warnings.catch_warnings():
        warnings.simplefilter("error")
        spy.calls.clear()
        spy.op(*inputs())
        assert spy.calls["fast"] > 1
        assert spy.ran(*inputs()) == "fast"


def test_a_pinned_kernel_whose_code_went_wrong_never_runs_unchecked(spy, saved):
    spy.add("fast", lambda *args: 1.01 * formula(*args))
    x, gain = inputs()
    with popcorn.config(plan=saved), pytest.warns(RuntimeWarning) as seen:
        assert torch.equal(spy.op(x, gain), formula(x, gain))
    said = "\n".join(str(warning.message) for warning in seen)
    assert "the plan does not fit: scaled_tanh: fast is not the code that was tuned" in said
    assert "the plan chose fast, which here failed on" in said


def test_a_version_1_plan_opens_says_what_differs_and_pins(tmp_path):
    (path := tmp_path / "plan.json").write_text(VERSION_1)
    plan = popcorn.Plan.load(path)
    assert "these calls take 2.00 ms in place of 8.00 ms (-75%)" in repr(plan)
    q = torch.randn(1, 16, 2, 8)
    with popcorn.config(plan=plan), pytest.warns(RuntimeWarning, match="was An Old CPU and is .*; torch was 2.0.0"):
        assert attn.explain(q, q, q, causal=True).winner == "chunked"


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ('"attn"', '"atn"', "unknown op 'atn'; did you mean 'attn'"),
        ('"chunked"', '"chunk"', "attn: unknown backend 'chunk'; did you mean 'chunked'"),
        ('"cpu"', '"tpu"', "it is for a tpu device, and this machine has none"),
        ('"kv_seq"', '"kvseq"', "attn: unknown dimension 'kvseq'"),
        ('"batch": 1, ', "", "attn: a choice lacks batch"),
        ('"q": "float32"', '"q": "float"', "attn: unknown dtype of q, 'float'"),
        ("causal", "casual", "attn: unknown option 'casual'"),
        ('"causal": true', '"softcap": "30"', "attn: softcap must be "),
        ('"causal": true', '"window": 8', 'attn: window is a size, so it belongs in "dims"'),
        ('"attn"', '"nsa"', "nsa: a choice lacks block_size"),
        ("[]", '["striped"]', "attn: unknown trait 'striped'"),
    ],
)
def test_names_that_this_release_lacks_are_differences_not_errors(tmp_path, old, new, difference):
    (path := tmp_path / "plan.json").write_text(VERSION_1.replace(old, new))
    assert any(found.startswith(difference) for found in popcorn.Plan.load(path).differences())


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"calls": 4', '"calls": 4.0, "note": "mine", "later": {"a": []}').encode(),
        lambda text: text.replace("float32", "fp32").encode(),
    ],
)
def test_hand_edited_files_mean_the_same(tmp_path, encode):
    (plain := tmp_path / "plain.json").write_text(VERSION_1)
    (edited := tmp_path / "edited.json").write_bytes(encode(VERSION_1))
    assert popcorn.Plan.load(edited) == popcorn.Plan.load(plain)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (VERSION_1, "", "not valid JSON"),
        (VERSION_1, "[1]", "not a plan"),
        ("false,", "false", "not valid JSON: .* line 14"),
        ('"version": 1', '"version": 2', "version 2, and this release reads up to 1; upgrade"),
        ('"seq": 16', '"seq": "16"', r'choices\[0\].dims.seq must be a whole number from 0 up, got "16"'),
        ('"ms": 0.5', '"ms": NaN', r"choices\[0\].cost.ms must be a number"),
        ('"backend": "chunked",', "", r"choices\[0\].backend is missing"),
        ('"op": "attn"', '"op": "attn", "op": "rope"', "'op' appears twice"),
        ('"causal": true', '"causal": {"is": true}', "options.causal must be a plain value"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, old, new, message):
    (path := tmp_path / "plan.json").write_text(VERSION_1.replace(old, new))
    with pytest.raises(ValueError, match=f"cannot load the plan .*plan.json: .*{message}"):
        popcorn.Plan.load(path)


def test_any_damage_to_a_plan_is_refused_or_harmless(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "plan.json", 0
    for _ in range(300):
        node = plan = json.loads(VERSION_1)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.1:
                break
            node = node[key]
        node[key] = rng.choice([None, True, -1, 0, 1.5, 1e400, 10**400, "", "x", [], [[]], {}, {"x": []}])
        path.write_text(json.dumps(plan))
        try:
            loaded = popcorn.Plan.load(path)
        except ValueError:
            refused += 1
            continue
        assert repr(loaded).startswith("op")
        loaded.save(path)
        assert popcorn.Plan.load(path) == loaded
    assert 100 < refused < 300


def test_misuse_gets_the_next_step(spy, monkeypatch, tmp_path):
    with popcorn.record() as nothing:
        pass
    with pytest.raises(ValueError, match="no calls; run a step inside"):
        popcorn.tune(nothing)
    with pytest.raises(TypeError, match=r"with popcorn\.record\(\) as workload"):
        popcorn.tune(torch.nn.Identity())
    with pytest.raises(TypeError, match="plan must be a Plan"), popcorn.config(plan={}):
        pass
    monkeypatch.setenv("POPCORN_PLAN", str(tmp_path / "absent.json"))
    with pytest.raises(ValueError, match=r"POPCORN_PLAN: .*absent\.json.*; correct the variable"):
        spy.op(*inputs())
