"""Plugins arrive when `popcorn` is imported, so each test installs some in a folder and starts Python."""

import json
import os
import subprocess
import sys

HEAD = """
from popcorn.plugin import Backend, hookimpl

def softmax(x):
    return x.softmax(-1)

@hookimpl
def popcorn_backends():
"""
PLUGINS = {
    "sound": HEAD + "    backend = Backend('sound'); backend.add('softmax', softmax); return [backend]",
    "absent": HEAD + "    b = Backend('absent', library='no-such-kernels>=2'); b.add('softmax', softmax); return [b]",
    "dated": HEAD + "    b = Backend('dated', library='torch<1'); b.add('softmax', softmax); return [b]",
    "hollow": HEAD + "    backend = Backend('hollow'); backend.add('softmax', 'no_such_module:f'); return [backend]",
    "future": HEAD + "    return [Backend('future', api=99)]",
    "usurper": HEAD + "    return [Backend('torch')]",
    "twice": HEAD + "    return [Backend('twice'), Backend('twice')]",
    "raising": HEAD + "    raise RuntimeError('no licence')",
    "garbled": "def (",
    "silent": "",
}
PROGRAM = """
import contextlib, io, json, sys, warnings
import torch

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import popcorn
    x = torch.randn(3, 8)
    for rows in (1, 2, 3):
        torch.testing.assert_close(popcorn.kernels.softmax(x[:rows]), x[:rows].softmax(-1))
errors = {}
for name in sys.argv[1:]:
    try:
        popcorn.kernels.softmax(x, backend=name)
    except popcorn.DispatchError as error:
        errors[name] = str(error)
from popcorn._cli import main
with contextlib.redirect_stdout(io.StringIO()) as doctor:
    code = main(["doctor", "--json"])
states = {row["backend"]: row["state"] for row in json.loads(doctor.getvalue())["backends"]}
print(json.dumps([[str(w.message) for w in caught], errors, states, code]))
"""


def python(program, *arguments, path=None):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(path), *sys.path])} if path else None
    done = subprocess.run([sys.executable, "-c", program, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(names, site):
    for name in names:
        (site / f"plugin_{name}.py").write_text(PLUGINS[name])
        (info := site / f"plugin_{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin-{name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[popcorn.backends]\n{name} = plugin_{name}\n")
    return site


def test_a_plugin_may_be_imported_before_popcorn(tmp_path):
    program = "import plugin_sound, popcorn; print(*popcorn.kernels.softmax.available_backends())"
    assert "sound" in python(program, path=install(["sound"], tmp_path)).split()


def test_each_broken_plugin_costs_one_warning_and_the_rest_work(tmp_path):
    warned, errors, states, doctors_exit = json.loads(python(PROGRAM, *PLUGINS, path=install(PLUGINS, tmp_path)))
    broken = ["hollow", "future", "usurper", "twice", "raising", "garbled", "silent"]
    for name in PLUGINS:
        assert sum(name in message for message in warned) == (name in broken), (name, warned)
    assert {name for name, state in states.items() if state == "broken"} == set(broken)
    assert [states[name] for name in ("sound", "absent", "dated")] == ["ready", "unavailable", "unavailable"]
    assert doctors_exit == 1
    assert set(errors) == set(PLUGINS) - {"sound"}
    assert 'not installed; run `pip install "no-such-kernels>=2"`' in errors["absent"]
    assert "needs torch<1, found 2." in errors["dated"]
    assert "written for plugin API 99, and this Popcorn has 1" in errors["future"]
    assert "no licence" in errors["raising"]


def test_importing_loads_no_library_and_changes_no_variable():
    program = """
import os, sys, torch
before, environment = set(sys.modules), dict(os.environ)
import popcorn
assert dict(os.environ) == environment
print(*set(sys.modules) - before)
"""
    loaded = python(program).split()
    heavy = ("pyarrow", "triton", "fla", "liger_kernel", "huggingface_hub", "transformers", "tqdm", "sympy")
    assert [name for name in loaded if name.partition(".")[0] in heavy] == []
    assert [name for name in loaded if name.startswith(("popcorn.bench", "popcorn._cli", "torch._dynamo"))] == []


def test_the_core_runs_without_triton_or_a_compiler():
    program = """
import importlib.metadata as metadata, os, sys
sys.modules["triton"], os.environ["PATH"], version = None, "", metadata.version
os.environ.pop("CXX", None)
metadata.version = lambda name: version("not-installed" if name == "triton" else name)
import torch, popcorn
x = torch.randn(4, 8, requires_grad=True)
popcorn.kernels.rms_norm(x, torch.ones(8), bench=True).sum().backward()
try:
    popcorn.kernels.rms_norm(x, torch.ones(8), backend="popcorn")
except popcorn.DispatchError as error:
    print(error)
"""
    assert 'run `pip install "triton>=3.6"`' in python(program)
