"""Every backend package of this repository, whether or not it or its library is installed."""

import runpy
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from backends.limits import H100, refusal, spec_of
from popcorn import _registry
from popcorn.bench._cases.grid import modes, real_cases, template

ROOT = Path(__file__).parents[2]
PACKAGES = ["cudnn", "fla", "flash", "liger", "qla", "quack", "te", "unsloth"]
OPTIONAL = ["qla", "quack", "cudnn", "transformer_engine", "unsloth", "flash", "flash2", "flash3"]


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


@pytest.fixture
def backends(monkeypatch):
    installed = dict(_registry.BACKENDS)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield {b.name: b for b in runpy.run_path(str(ROOT / "tools/known_issues.py"))["repository_backends"]()}
    _registry.BACKENDS.clear()
    _registry.BACKENDS.update(installed)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_is_complete_and_pins_what_it_declares(package, backends):
    folder = ROOT / "packages" / f"popcorn-{package}"
    source, metadata = folder / "src" / f"popcorn_{package}", project(folder)
    assert (folder / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert (source / "py.typed").is_file()
    own, *beside = project(ROOT)["optional-dependencies"][package]
    assert Requirement(own).name == metadata["name"]
    (name,) = metadata["entry-points"]["popcorn.backends"]
    declared = Requirement(backends[name].library)
    assert (declared.name, declared.specifier) in [
        (r.name, r.specifier) for r in map(Requirement, beside or metadata["dependencies"])
    ]
    assert bool(beside) == (str(declared.specifier).split(",")[0] in (backends[name].install or ""))
    assert backends[name].records.parts[-2:] == (source.name, "records")


@pytest.mark.parametrize("package", ["te", "unsloth"])
def test_a_library_that_would_disturb_torch_is_not_a_dependency(package):
    needs = project(ROOT / "packages" / f"popcorn-{package}")["dependencies"]
    assert [Requirement(text).name for text in needs] == ["popcorn-core"]


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ([], None),
        (["cu13", "torch"], None),
        (["cu13"], "lacks its PyTorch extension; run `pip install"),
        (
            ["cu12", "torch"],
            "is built for CUDA 12, and torch for CUDA 13; run `pip uninstall transformer-engine-cu12 &&",
        ),
    ],
)
def test_transformer_engine_says_if_its_build_does_not_fit(parts, reason, backends, monkeypatch):
    check = backends["transformer_engine"].unavailable
    monkeypatch.setitem(check.__globals__, "_CUDA", "13")
    monkeypatch.setitem(check.__globals__, "_is_installed", lambda name: name.rpartition("-")[2] in parts)
    assert check("cuda") is None if reason is None else check("cuda").startswith(reason)


def test_the_lock_names_only_pypi():
    lock = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    files = [file for package in lock for file in (*package.get("wheels", ()), package.get("sdist")) if file]
    assert {file["url"].split("/")[2] for file in files} == {"files.pythonhosted.org"}
    assert {package["source"].get("registry") for package in lock} == {None, "https://pypi.org/simple"}


@pytest.mark.parametrize("backend", OPTIONAL)
def test_declarations_fit_the_ops_and_admit_real_shapes(backend, backends):
    readme = (backends[backend].records.parents[2] / "README.md").read_text()
    for impl in backends[backend]._implementations:
        spec, where = spec_of(impl.op), f"{impl.name} for {impl.op}"
        assert _registry.load_failure(spec, impl) is None, where
        assert set(impl.signature.parameters) <= {param.name for param in spec.params}, where
        assert f"`{impl.op}`" in readme, where
        cases = (c for o in spec.options for c in real_cases(spec, template(spec, o, torch.bfloat16), "cuda"))
        real = [_registry.limit_facts(spec.facts(moded), H100) for case in cases for moded in modes(spec, case)]
        # A limit that names an unknown fact would be skipped, and so never hold anything back.
        assert {name for rule in (*impl.backend.limits, *impl.limits) for name in rule.facts} <= {*spec.dims, *real[0]}
        assert any(_registry.unsupported(spec, impl, facts) is None for facts in real), where


@pytest.mark.parametrize(
    ("op", "name", "fitting", "excess"),
    [
        ("rms_norm", "quack", {"hidden": 202}, {"hidden": 203}),
        ("add_rms_norm", "quack", {"hidden": 32768}, {"dtype": torch.float32}),
        ("softmax", "quack", {"hidden": 200}, {"hidden": 204}),
        ("linear_cross_entropy", "quack:chunked", {"hidden": 8, "vocab": 8}, {"options": {"reduction": "none"}}),
        ("linear_cross_entropy", "quack:fused", {"hidden": 8, "vocab": 128}, {"vocab": 136}),
        ("attn", "flash", {"head_dim": 64, "value_dim": 32}, {"q_heads": 2}),
        ("attn", "flash2", {"head_dim": 64, "value_dim": 64, "options": {"window": 3}}, {"seq": 2}),
        ("attn", "cudnn", {"head_dim": 64, "value_dim": 64, "seq": 2, "kv_seq": 2}, {"seq": 3}),
        ("gated_delta_rule", "cudnn", {"key_dim": 128, "value_dim": 128, "v_heads": 6}, {"batch": 10923}),
        ("gated_delta_rule", "qla", {"key_dim": 128, "value_dim": 128, "v_heads": 2}, {"v_heads": 3}),
        ("delta_rule", "qla", {"key_dim": 128, "value_dim": 128}, {"value_dim": 64}),
        ("softmax", "transformer_engine", {"rows": 4, "hidden": 136}, {"hidden": 128}),
        ("add_rms_norm", "unsloth", {"grad": False}, {"grad": True}),
    ],
)
def test_limits_refuse_what_a_kernel_cannot_launch(op, name, fitting, excess, backends):
    assert refusal(op, name, **fitting) is None
    assert refusal(op, name, **fitting | excess)


def test_transformer_engine_trains_attention_deterministically_on_hopper_only(backends):
    spec, impl = spec_of("attn"), _registry.IMPLEMENTATIONS["attn"]["transformer_engine"]
    case = template(spec, spec.options[0], torch.bfloat16).resized(head_dim=64, value_dim=64, seq=2, kv_seq=2)
    facts = {**_registry.limit_facts(spec.facts(case), H100), "grad": True, "deterministic": True}
    assert _registry.unsupported(spec, impl, facts) is None
    assert "deterministic" in _registry.unsupported(spec, impl, facts | {"arch": "sm_100"})
