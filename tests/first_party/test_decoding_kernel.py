import shutil

import pytest
import torch

from first_party import cuda_on_cpu
from first_party.without_gpu import run
from popcorn._registry import IMPLEMENTATIONS, runner
from popcorn._runtime import nvrtc
from popcorn._runtime.tuning import tunable
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.text import parse_case
from popcorn.bench._grading.probes import probes
from popcorn.impls.cuda import decoding
from popcorn.kernels import attn
from support.processes import run_python

CPU, SPEC = torch.device("cpu"), attn._spec
FORMS = pytest.mark.parametrize("form", ["popcorn:decoding", "popcorn_cuda:decoding"])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

HEADS = "q_heads=3, kv_heads=1, head_dim=24, value_dim=8"
# Rows are cut into shares in the first two, and read whole in the third, which has two tiles of queries.
CASES = [
    f"attn:decoding@batch=3, seq=1, kv_seq=900, {HEADS}, q+k+v=fp16, kv_starts+kv_ends=int32, causal=True",
    f"attn:decoding@batch=2, seq=5, kv_seq=1100, window=800, {HEADS}, q+k+v+mask=fp16, sinks=fp32, "
    "kv_starts+kv_ends+q_starts+q_ends=int64, causal=True, softcap=2.0, return_lse=True",
    f"attn:decoding@batch=2, seq=7, kv_seq=5, window=3, {HEADS}, q+k+v=fp32, mask=bool, return_lse=True",
]


def test_it_passes_in_the_interpreter():
    run("interpret", "--hazards", *CASES)


def test_it_compiles_for_hopper():
    run("compile", CASES[1])


# With more shares than rows, with fewer, and with rows that are read whole.
CUDA_CASES = [
    "batch=2, seq=1, kv_seq=500, q_heads=4, kv_heads=2, head_dim=64, value_dim=64, q+k+v=bf16, kv_ends=int32",
    "batch=9, seq=3, kv_seq=300, window=230, q_heads=6, kv_heads=2, head_dim=64, value_dim=128, q+k+v+sinks=fp16, "
    "kv_starts+kv_ends=int64, causal=True, softcap=2.0, return_lse=True",
    "batch=2, seq=4, kv_seq=3, q_heads=1, kv_heads=1, head_dim=192, value_dim=64, q+k+v=bf16, causal=True",
]


def cuda_kernel(monkeypatch, launch):
    def prepare(kernel, device, variant, threads, shared=0, early=False):
        return launch(kernel, variant, threads, shared, 1, "sm_90")

    monkeypatch.setattr(cuda_on_cpu.Kernel, "__call__", prepare)
    monkeypatch.setattr(decoding, "multiprocessors", lambda device: 12)
    return runner(SPEC, IMPLEMENTATIONS["attn"]["popcorn_cuda:decoding"])


@pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
@pytest.mark.parametrize("text", CUDA_CASES, ids=["many shares", "few shares", "whole rows"])
def test_the_cuda_kernel_passes_on_a_cpu(text, monkeypatch, capfd):
    function = cuda_kernel(monkeypatch, cuda_on_cpu.Launch)
    monkeypatch.setattr(tunable, "override", lambda which, key: (1 + (key == (64, 64)), 2, 1))
    for probe in probes(SPEC, parse_case(SPEC, text), CPU, ["values", "layouts"]):
        if probe.name.startswith(("plain", "NaN", "empty", "q swapped")):
            assert probe.run(function) <= 1
    assert capfd.readouterr().err == ""


@pytest.mark.skipif(bool(nvrtc.unavailable([])), reason="NVRTC is not installed")
@pytest.mark.parametrize(("arch", "group", "width"), [("sm_90", 16, 128), ("sm_80", 4, 64)])
def test_the_cuda_kernel_compiles_without_spills(arch, group, width, monkeypatch, tmp_path):
    launch, stacks = cuda_on_cpu.compiling(arch, tmp_path)
    case = parse_case(SPEC, CUDA_CASES[0]).resized(kv_seq=1000, q_heads=2 * group, head_dim=width, value_dim=width)
    cuda_kernel(monkeypatch, launch)(*draw(SPEC, case, CPU).values())
    assert stacks == [0, 0]


@needs_gpu
@FORMS
def test_a_graph_follows_the_lengths_on_the_device(form):
    torch.manual_seed(0)
    q, k, v = (torch.randn(3, n, heads, 64, device="cuda").bfloat16() for n, heads in ((1, 8), (3000, 2), (3000, 2)))
    ends, graph = torch.ones(3, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    attn(q, k, v, kv_ends=ends, backend=form)
    with torch.cuda.graph(graph):
        y = attn(q, k, v, kv_ends=ends, backend=form)
    for lengths in ([3000, 1, 0], [129, 2999, 700]):
        ends.copy_(torch.tensor(lengths))
        graph.replay()
        torch.testing.assert_close(y, attn.reference(q, k, v, kv_ends=ends), atol=1e-2, rtol=2e-2)


PAST_THE_CACHE = """
import sys, torch
from popcorn.kernels import attn
q, k = (torch.ones(1, n, 2, 64, device="cuda").half() for n in (1, 9))
try:
    for end in (9, 9, 9, 10):
        attn(q, k, k, kv_ends=torch.tensor([end], device="cuda"), backend=sys.argv[1]).cpu()
except RuntimeError as error:
    print(end, error)
"""


@needs_gpu
@FORMS
def test_a_warm_call_asserts_that_lengths_fit(form):
    assert "10 CUDA error: device-side assert" in run_python("-c", PAST_THE_CACHE, form)
