"""Using a backend leaves the rest of the process as it was. Each is tried in a process of its own."""

import contextlib
import importlib.util
import json
import logging
import os
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch

from backends import interpreter, rehearsal
from backends.limits import spec_of
from popcorn._registry import BACKENDS, runner

LIBRARIES = {
    "unsloth": "unsloth",
    "quack": "quack",
    "flash": "flash_attn",
    "cudnn": "cudnn",
    "qla": "tilelang",  # FlashQLA imports it, and then stops for lack of a GPU
    "transformer_engine": "transformer_engine",
}
WATCHED = ("torch", "triton", "transformers", "accelerate")


def state():
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    found = {f"${name}": value for name, value in os.environ.items()}
    for config in (dynamo, inductor, torch.compiler.config):
        found |= {f"{config.__name__}.{name}": repr(value) for name, value in config.get_config_copy().items()}
    found |= {"excepthook": sys.excepthook, "filters": [*warnings.filters], "handlers": [*logging.root.handlers]}
    importers = [x for x in sys.meta_path if x.__module__ != "tvm.script"]  # TVM's answers only for its own modules
    found |= {"path": [*sys.path], "importers": importers, "random": torch.get_rng_state().tolist()}
    found |= {"unsloth": [name for name in (*sys.modules, *torch.ops) if name.startswith("unsloth")]}
    for name, module in [*sys.modules.items()]:
        if name.partition(".")[0] in WATCHED and isinstance(module, types.ModuleType):
            for key, value in [*vars(module).items()]:
                if issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType):
                    found[f"{name}.{key}"] = id(value)
                if issubclass(type(value), type) and vars(value).get("__module__") == name:
                    found |= {
                        f"{name}.{key}.{a}": id(m) for a, m in vars(value).items() if type(m) is types.FunctionType
                    }
    return found


def changes(before):
    """A module that has been imported since is no change; a new environment variable is."""
    after = state()
    return [key for key in {*before, *(k for k in after if k[0] == "$")} if before.get(key) != after.get(key)]


def use(backend):
    """Every implementation, forward and backward. Without a GPU most end in an error, after their imports."""
    stage = importlib.import_module("backends.test_cudnn").STAGE  # its sizes suit every backend
    for impl in BACKENDS[backend]._implementations:
        spec = spec_of(impl.op)
        for _, *trial in [*rehearsal.trials(spec, impl, stage.sizes.get(impl.op, {}), thorough=False)][:1]:
            with contextlib.suppress(*[Exception] * (backend != "unsloth")):
                rehearsal.attempt(spec, runner(spec, impl), *trial)


@pytest.mark.parametrize("backend", LIBRARIES)
def test_the_process_is_unchanged(backend):
    interpreter.require(interpreter.Suite(backend, LIBRARIES[backend]))
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "backends.test_process", backend]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout.splitlines()[-1]) == {"changed": [], "imported": backend != "unsloth"}


def test_changes_are_noticed(monkeypatch):
    before = state()
    monkeypatch.setenv("ADDED", "1")
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", lambda self, x: x)
    monkeypatch.setitem(sys.modules, "unsloth", types.ModuleType("unsloth"))
    assert sorted(changes(before)) == ["$ADDED", "torch.nn.modules.normalization.LayerNorm.forward", "unsloth"]


def main(backend):
    import triton

    if backend == "unsloth":  # what it would patch, and kernels that launch nothing
        for victim in ("transformers.models.llama.modeling_llama", "transformers.loss.loss_utils", "accelerate"):
            if importlib.util.find_spec(victim.partition(".")[0]):
                importlib.import_module(victim)
        triton.JITFunction.run = lambda self, *args, **kwargs: None
    # PyTorch patches itself when anything is first wrapped for compiling, and its lazy imports set variables.
    torch.compile(use)
    state()
    before = state()
    use(backend)
    print(json.dumps({"changed": changes(before), "imported": LIBRARIES[backend] in sys.modules}))


if __name__ == "__main__":
    main(sys.argv[1])
