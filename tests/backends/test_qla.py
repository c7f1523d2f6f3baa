"""The `qla` adapters: through FlashQLA's host code up to each launch, or with the reference as its kernels."""

import functools
import importlib
import itertools
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from backends import interpreter, rehearsal
from backends.limits import spec_of
from popcorn import _registry
from popcorn.bench._cases.grid import template
from popcorn.bench._cases.inputs import draw


def patch():
    """Each kernel is traced, which takes a second where compiling takes a minute, and checks its arguments' types."""
    from tilelang.contrib import nvcc
    from tilelang.jit import JITImpl

    def traced(kernel, *args, **kwargs):
        function = kernel.get_tir(*args, **kwargs)

        def check(*arguments):
            for parameter, x in zip(function.params, arguments, strict=True):
                if x is not None and (buffer := function.buffer_map.get(parameter)) is not None:
                    assert (x.is_contiguous(), x.data_ptr() % 16) == (True, 0), buffer.name
                    assert str(x.dtype) == f"torch.{buffer.dtype}", buffer.name
                    for size, wanted in zip(x.shape, buffer.shape, strict=True):
                        assert size == getattr(wanted, "value", size), buffer.name

        return check

    JITImpl.compile, nvcc.get_target_compute_version = traced, lambda target=None: "9.0"
    rehearsal.describe_an_h100()


HEADS = {"key_dim": 128, "value_dim": 128, "heads": 1, "v_heads": 2}
STAGE = rehearsal.Stage("qla", "flash_qla", patch, {"gated_delta_rule": HEADS, "delta_rule": HEADS})


def test_flash_qla_accepts_every_call():
    interpreter.check(STAGE, __file__)


@pytest.fixture
def adapters(monkeypatch):
    """The adapters' module, whether or not its package is installed."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "packages/popcorn-qla/src")
    return importlib.import_module("popcorn_qla._delta_rule")


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_empty_sequences_keep_their_states_and_never_reach_the_library(seed, stateful, adapters, monkeypatch):
    def scan(q, k, v, g, beta, first, context):
        offsets = context.cu_seqlens
        assert offsets is not arguments["cu_seqlens"]
        assert offsets.diff().min() > 0
        return spec.reference(q, k, v, g, beta, None, first, first is not None, offsets)

    library = SimpleNamespace(FlashQLACPContext=SimpleNamespace, prepare_varlen_metadata=lambda offsets, _: offsets)
    monkeypatch.setattr(adapters, "library", lambda module: library)
    monkeypatch.setattr(adapters, "_scan", scan)
    spec, lengths = spec_of("gated_delta_rule"), random.Random(seed).sample([0, 0, 0, 1, 2, 4], 6)
    options = {"cu_seqlens": True, "initial_state": stateful, "output_final_state": True, "softmax_scale": seed / 4}
    case = template(spec, options, torch.float32).resized(seq=7, boundaries=7, key_dim=4, value_dim=4)
    arguments = draw(spec, case, torch.device("cpu"))
    arguments["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)])
    leaves = [arguments[name].requires_grad_() for name in ("v", "initial_state")[: 1 + stateful]]

    def results(function):
        o, last = function(**arguments)
        return o, last, *torch.autograd.grad(o.sum() + last.square().sum(), leaves)

    torch.testing.assert_close(results(adapters.gated_delta_rule), results(spec.reference))


def test_the_backend_says_how_to_get_nvcc(adapters, monkeypatch):
    declarations = sys.modules["popcorn_qla._backend"]
    monkeypatch.setattr(declarations, "_has_nvcc", lambda: False)
    assert "pip install 'tilelang[nvcc]'" in adapters.QLA.unavailable("cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_large_early_state_survives_a_long_sequence():
    """FlashQLA's own split would start the later pieces without it."""
    interpreter.require(interpreter.Suite("qla", "flash_qla"))
    if reason := _registry.unavailable(_registry.BACKENDS["qla"], "cuda"):
        pytest.skip(f"qla {reason}")
    from popcorn.kernels import gated_delta_rule

    spec = spec_of("gated_delta_rule")
    case = template(spec, spec.options[1], torch.bfloat16).resized(**HEADS | {"seq": 4096, "heads": 16, "v_heads": 32})
    arguments = draw(spec, case, torch.device("cuda"))
    arguments["g"].fill_(-15 / 1024)
    arguments["beta"].mul_(1e-3)
    arguments["initial_state"].mul_(1e6)
    run = functools.partial(gated_delta_rule, **arguments)
    got, expected = (run(backend=backend)[0][:, 1024:1088].float() for backend in ("qla", "chunked"))
    assert (got - expected).norm() < 0.02 * expected.norm()


if __name__ == "__main__":
    rehearsal.main(STAGE)
