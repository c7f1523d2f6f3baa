"""The CUDA kernels of a decoding step, run as plain C++ and compiled for an H100."""

import shutil

import pytest
import torch

import popcorn
from first_party import cuda_on_cpu
from popcorn._registry import IMPLEMENTATIONS, runner
from popcorn._runtime import nvrtc
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.text import parse_case
from popcorn.bench._grading.probes import probes
from popcorn.impls.cuda import attention_update, row_product

CPU, HEADS = torch.device("cpu"), "q+k+v+k_cache+v_cache"
CASES = {
    "attn_update in a cluster": f"batch=2, kv_seq=700, q_heads=3, kv_heads=1, head_dim=64, rotary_dim=64, "
    f"{HEADS}+cos+sin=bf16, counts=int32, prefetch=True",
    "attn_update with every option": f"batch=3, kv_seq=150, q_heads=18, kv_heads=2, head_dim=128, rotary_dim=38, "
    f"{HEADS}+cos+sin+q_norm_weight+k_norm_weight=fp16, counts=int64, sinks=fp32, offset=1.0, softcap=2.0",
    "rms_norm_projections": "rows=1, hidden=2568, out_features=249, second_features=6, third_features=17, offset=1.0, "
    "x+norm_weight+weight+second_weight+third_weight+bias+third_bias=bf16, prefetch=True",
    "rms_norm_glu": "rows=1, hidden=1032, out_features=267, x+norm_weight+gate_weight+up_weight=fp16, gate=geglu",
    "linear_add": "rows=1, hidden=14344, out_features=3, x+weight+residual+bias=bf16",
}
LARGEST = [
    ("attn_update with every option", {"q_heads": 32}),
    ("attn_update with every option", {"q_heads": 16, "head_dim": 256}),
    ("rms_norm_glu", {"hidden": 28672}),
    ("rms_norm_glu", {"hidden": 6144, "out_features": 800}),
]
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")


def kernel(name, monkeypatch, launch=cuda_on_cpu.Launch):
    """The op's spec, its kernel and the case."""
    cuda_on_cpu.pretend(monkeypatch, "sm_90", launch)
    monkeypatch.setattr(attention_update, "multiprocessors", lambda device: 4)
    monkeypatch.setattr(row_product, "multiprocessors", lambda device: 132)
    spec = popcorn.KERNELS[name.split()[0]]._spec
    return spec, runner(spec, IMPLEMENTATIONS[spec.name]["popcorn_cuda"]), parse_case(spec, CASES[name])


@needs_compiler
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_passes_on_a_cpu(name, monkeypatch, capfd):
    spec, function, case = kernel(name, monkeypatch)
    for probe in probes(spec, case, CPU, ["values", "layouts"]):
        if probe.name.startswith(("plain", "large", "short", "q swapped", "k_cache", "x swapped")):
            assert probe.run(function) <= 1, probe.name
    assert capfd.readouterr().err == ""


@needs_compiler
def test_slots_that_no_token_has_filled_may_hold_nan(monkeypatch):
    spec, function, case = kernel("attn_update in a cluster", monkeypatch)
    given = draw(spec, case, CPU) | {"counts": torch.tensor([0, 261], dtype=torch.int32)}
    expected = spec.reference(**given)
    for row, count in enumerate(given["counts"]):
        given["k_cache"][row, count:] = given["v_cache"][row, count:] = torch.nan
    torch.testing.assert_close(function(*given.values()), expected, atol=2e-2, rtol=2e-2)


@needs_compiler
def test_no_rows_launch_nothing(monkeypatch):
    spec, function, case = kernel("linear_add", monkeypatch)
    assert function(*draw(spec, case.resized(rows=0), CPU).values()).shape == (0, 3)


def test_a_weight_that_had_to_be_copied_is_not_read_early(monkeypatch):
    class Noting(cuda_on_cpu.Launch):
        def __call__(self, blocks, tensors, scalars):
            early.append(scalars[4])

    (spec, function, case), early = kernel("rms_norm_projections", monkeypatch, Noting), []
    given = draw(spec, case, CPU)
    function(*given.values())
    function(*(given | {"weight": given["weight"].T.contiguous().T}).values())
    assert early == [True, False]


@pytest.mark.skipif(bool(nvrtc.unavailable([])), reason="NVRTC is not installed")
@pytest.mark.parametrize(("name", "sizes"), LARGEST)
def test_a_kernel_compiles_without_spills(name, sizes, monkeypatch, tmp_path):
    launch, stacks = cuda_on_cpu.compiling("sm_90", tmp_path)
    spec, function, case = kernel(name, monkeypatch, launch)
    function(*draw(spec, case.resized(**sizes), CPU).values())
    assert stacks == [0]
