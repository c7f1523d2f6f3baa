"""Using the `fla` backend leaves the process as it was. Run as a script, this reports on a first use."""

import importlib
import json
import os
import re
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import popcorn
from backends.interpreter import results_of


def pretend_blackwell():
    """The GPU on which importing FLA changes most."""
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 100, 32)))
    torch.cuda.get_device_name, torch.cuda.get_device_capability = lambda *_: "NVIDIA B200", lambda *_: (10, 0)


def settings():
    import triton
    from triton.runtime import _allocation

    return {
        "environment": dict(os.environ),
        "autotuner": dict(vars(triton.runtime.Autotuner)),
        "autotune": triton.autotune,
        "allocator": _allocation._allocator.get(),
        "validation": torch.distributions.Distribution._validate_args,
        "tf32": (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32),
        "random state": torch.get_rng_state().tolist(),
        "transformers": "transformers" in sys.modules,
    }


def report(way):
    import torch._dynamo  # noqa: F401  what PyTorch's own compiler sets up when imported is not FLA's doing
    import triton

    from popcorn_fla import _importing

    warnings.simplefilter("ignore")
    pretend_blackwell()
    triton.set_allocator(lambda size, alignment, stream: None)
    before = settings()
    _importing.import_fla() if way == "backend" else importlib.import_module("fla.ops")
    sources = "".join(path.read_text() for path in Path(_importing.__file__).parent.glob("*.py"))
    for module in set(re.findall(r"from (fla\.[\w.]+) import", sources)) if way == "backend" else ():
        importlib.import_module(module)
    tuners = [kernel for kernel in _importing._kernels() if isinstance(kernel, triton.runtime.Autotuner)]
    changed = [name for name, value in settings().items() if value != before[name]]
    return {"changed": changed, "tuners": len(tuners), "locked": sum("run" in vars(tuner) for tuner in tuners)}


def first_use(way):
    if not (importlib.util.find_spec("fla") and "fla" in popcorn.KERNELS["softmax"].backends()):
        pytest.skip("the fla backend is not installed")
    return results_of(__file__, way)[0]


def test_the_backend_changes_nothing_and_fla_keeps_its_lock():
    found = first_use("backend")
    assert found["changed"] == []
    assert found["locked"] == found["tuners"] > 100


def test_a_plain_import_makes_the_changes_that_the_backend_takes_back():
    assert first_use("plain")["changed"] == ["autotuner", "allocator", "validation"]


if __name__ == "__main__":
    print(json.dumps(report(sys.argv[1])))
