"""The `popcorn_cuda` backend as far as a CPU can check it: compiling, the cache, and the kernels run as plain C++."""

import inspect
import json
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import popcorn
from backends.interpreter import REPEATING
from first_party import cuda_on_cpu
from first_party.without_gpu import each_choice
from popcorn import _registry
from popcorn._cli import inventory, main
from popcorn._loop import candidate
from popcorn._runtime import nvrtc, nvrtc_cache
from popcorn._runtime.tuning import tunable
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.text import parse_case
from popcorn.bench._grading.grader import Grader
from popcorn.bench._grading.probes import probes
from popcorn.bench._timing.timer import Step
from popcorn.impls.cuda import POPCORN_CUDA
from popcorn.impls.cuda.common.teams import capacity
from popcorn.spec._fingerprint import fingerprint

CPU = torch.device("cpu")
ALL_OPS = {impl.op for impl in POPCORN_CUDA._implementations}
SCALE = {
    "scale.cu": '#include "factor.cuh"\ntemplate <typename T> __global__ void scale(T* x) { *x *= FACTOR; }\n',
    "factor.cuh": "constexpr int FACTOR = 2;\n",
}
# Between them these take every dtype and option, and rows that are not aligned.
ODD = {
    "add_rms_norm": "rows=37, hidden=101, x+residual=fp16, weight=fp32, offset=1.0, grad",
    "cross_entropy": "tokens=5, vocab=4133, logits=bf16, labels=int64, softcap=2.0, label_smoothing=0.1, grad",
    "layer_norm": "rows=19, hidden=301, x+weight+bias=fp32, grad",
    "qwen2vl_mrope": "batch=2,seq=7,q_heads=5,kv_heads=2,head_dim=48,mrope_section=3:2:19,q+k+cos+sin=fp16,grad",
    "rms_norm": "rows=70, hidden=37, x+weight+bias=bf16, grad",
    "softmax": "rows=5, hidden=1003, x=fp16, grad",
    "swiglu": "rows=3, hidden=1037, a+b=bf16, grad",
}
WIDE = {
    "add_rms_norm": "rows=9, hidden=8192, x+residual+weight=fp32, grad",
    "cross_entropy": "tokens=3, vocab=128256, logits=fp32, labels=int32, reduction=none, z_loss=0.001, grad",
    "layer_norm": "rows=9, hidden=20480, x+weight+bias=bf16, grad",
    "qwen2vl_mrope": "batch=3,seq=9,q_heads=3,kv_heads=1,head_dim=128,mrope_section=16:24:24,q+k+cos+sin=fp32,grad",
    "rms_norm": "rows=19, hidden=40001, x+weight=bf16, grad",
    "softmax": "rows=2, hidden=300001, x=fp32, grad",
    "swiglu": "rows=2, hidden=14336, a+b=fp32, grad",
}
OPS = list(ODD)  # Hopper's own kernels have test files of their own

needs_nvrtc = pytest.mark.skipif(bool(nvrtc.unavailable([])), reason="NVRTC is not installed")
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")


@pytest.fixture
def examine(monkeypatch):
    """Gives an op's grader, on a CPU that passes for a GPU."""

    def grader(op, arch, launch=cuda_on_cpu.Launch):
        cuda_on_cpu.pretend(monkeypatch, arch, launch)
        found = Grader(popcorn.KERNELS[op]._spec, _registry.IMPLEMENTATIONS[op][POPCORN_CUDA.name], CPU)
        found.stack = replace(found.stack, arch=arch)
        return found

    monkeypatch.setattr(tunable, "override", None)
    yield grader
    capacity.cache_clear()


def faults(grader, text, hazards=False):
    case = parse_case(grader.spec, text)
    assert grader.accepts(case), grader.refusal(case)
    chosen = list(probes(grader.spec, case, CPU, accepts=grader.accepts))[: None if hazards else 1]
    outcomes = [grader.outcome(probe.run, probe.name) for probe in chosen if not probe.name.startswith(REPEATING)]
    return [outcome.detail for outcome in outcomes if outcome.status != "pass"]


def step(grader, text):
    case = parse_case(grader.spec, text)
    Step(grader.spec, _registry.runner(grader.spec, grader.impl), draw(grader.spec, case, CPU), case.grad)()


@needs_compiler
@pytest.mark.parametrize("op", OPS)
def test_kernels_pass_the_hazards_on_a_cpu(op, examine, capfd):
    assert faults(examine(op, "sm_90"), ODD[op], hazards=True) == []
    assert capfd.readouterr().err == ""


@needs_compiler
@pytest.mark.parametrize(("op", "arch"), [*((op, "sm_90") for op in OPS), ("softmax", "sm_86"), (OPS[0], "sm_86")])
def test_wide_rows_pass_on_a_cpu(op, arch, examine, capfd):
    assert faults(examine(op, arch), WIDE[op]) == []
    assert capfd.readouterr().err == ""


@needs_nvrtc
@pytest.mark.parametrize(("arch", "cases"), [("sm_90", WIDE), ("sm_80", ODD)])
@pytest.mark.parametrize("op", OPS)
def test_kernels_compile_without_spills(op, arch, cases, examine, tmp_path):
    launch, stacks = cuda_on_cpu.compiling(arch, tmp_path)
    step(examine(op, arch, launch), cases[op])
    assert len(stacks) >= 2
    assert set(stacks) == {0}


@pytest.mark.parametrize(("arch", "widest"), [("sm_86", 8192), ("sm_90", 262144), ("sm_120", 32768)])
def test_every_setting_holds_the_widest_rows_that_the_norms_take(arch, widest, examine):
    class Checking(cuda_on_cpu.Launch):
        def __call__(self, blocks, tensors, scalars):
            assert self.shared <= cuda_on_cpu.GPUS[arch].shared_memory_per_block_optin
            if self.kernel.name != "norm_sum_shares":
                width, lanes, _, packs, stages = self.variant[-5:]
                assert stages >= 1
                assert packs * lanes * self.cluster * 4 >= width + width % 4
                assert self.cluster <= capacity(-1).cluster

    grader, text = examine("add_rms_norm", arch, Checking), "rows=1, hidden={}, x+residual+weight=fp32, grad"
    for width in (widest, widest - 1, widest // 2 + 1):
        assert grader.accepts(parse_case(grader.spec, text.format(width)))
        for _ in each_choice(True):
            step(grader, text.format(width))
    assert "holds a row in shared memory" in grader.refusal(parse_case(grader.spec, text.format(widest + 1)))


@pytest.mark.parametrize("arch", ["sm_75", "gfx942"])
def test_other_gpus_are_refused(arch, examine):
    grader = examine("rms_norm", arch)
    assert "from Ampere on" in grader.refusal(parse_case(grader.spec, ODD["rms_norm"]))


@pytest.fixture
def compiles(monkeypatch):
    """The kernels that NVRTC was asked for."""
    asked, compile_kernel = [], nvrtc.compile_kernel
    monkeypatch.setattr(nvrtc, "compile_kernel", lambda *args: asked.append(args[1]) or compile_kernel(*args))
    return asked


def build(folder, sources=SCALE, kernel="scale<float>", arch="sm_90"):
    return nvrtc_cache.build(folder, sources, kernel, arch)


@needs_nvrtc
def test_the_cache_compiles_once_for_each_key(tmp_path, compiles, monkeypatch):
    first = build(tmp_path)
    assert first.cubin.startswith(b"\x7fELF")
    assert first.symbol.encode() in first.cubin
    assert build(tmp_path) == first
    assert len(compiles) == 1
    edited = {**SCALE, "factor.cuh": "constexpr int FACTOR = 3;\n"}
    others = build(tmp_path, edited), build(tmp_path, kernel="scale<int>"), build(tmp_path, arch="sm_80")
    assert len({first, *others}) == 4
    monkeypatch.setattr(nvrtc, "version", lambda: "99.0")
    build(tmp_path)
    monkeypatch.setattr(nvrtc, "OPTIONS", (*nvrtc.OPTIONS, "--fmad=false"))
    build(tmp_path)
    assert len(compiles) == 6


@needs_nvrtc
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:500] + b"\xfe\x01" + b[502:]])
def test_a_corrupt_file_is_rebuilt(damage, tmp_path, compiles):
    first = build(tmp_path)
    (path,) = tmp_path.glob("cuda/*")
    path.write_bytes(damage(path.read_bytes()))
    assert build(tmp_path) == build(tmp_path) == first
    assert len(compiles) == 2


@needs_nvrtc
def test_a_cache_that_cannot_be_written_is_still_read(tmp_path, compiles, monkeypatch):
    def refuse(path, target):  # permissions would not stop root
        raise PermissionError("read-only")

    first = build(tmp_path)
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.warns(RuntimeWarning, match="cannot save compiled kernels.*POPCORN_CACHE_DIR"):
        assert build(tmp_path, kernel="scale<int>").cubin
    with warnings.catch_warnings(action="error"):
        assert build(tmp_path) == first
        assert build(tmp_path, kernel="scale<int>").cubin
    assert compiles == ["scale<float>", "scale<int>", "scale<int>"]
    assert len(list(tmp_path.glob("cuda/*"))) == 1


RACE = """
import json, multiprocessing, sys
from pathlib import Path
from popcorn._runtime.nvrtc_cache import build

def work():
    start.wait()
    found.put([build(Path(sys.argv[1]), json.loads(sys.argv[2]), "scale<float>", "sm_90") for _ in range(20)])

context = multiprocessing.get_context("fork")
start, found = context.Barrier(6), context.Queue()
for _ in range(6):
    context.Process(target=work, daemon=True).start()
binaries = [binary for _ in range(6) for binary in found.get(timeout=120)]
print(len(binaries), len(set(binaries)))
"""


@needs_nvrtc
def test_processes_that_start_together_share_a_cache(tmp_path, compiles):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", RACE, tmp_path, json.dumps(SCALE)]
    assert subprocess.check_output(command, text=True).split() == ["120", "1"]
    assert len(list(tmp_path.glob("cuda/*"))) == 1
    assert build(tmp_path).cubin
    assert compiles == []


@needs_nvrtc
def test_an_error_names_the_file_and_line(tmp_path):
    with pytest.raises(nvrtc.CompileError, match=r"(?s)scale<float> in scale.cu for sm_90.*factor.cuh\(2\).*missing"):
        build(tmp_path, {**SCALE, "factor.cuh": "\nconstexpr int FACTOR = missing;"})
    assert list(tmp_path.glob("cuda/*")) == []


@needs_nvrtc
def test_a_gpu_that_nvrtc_does_not_know_is_named():
    assert nvrtc.unavailable(["sm_90"]) is None
    assert "cannot compile for sm_990" in nvrtc.unavailable(["sm_990"])


@pytest.mark.parametrize(
    ("cuda", "fix"), [(None, "a PyTorch that was built for CUDA"), ("99.0", 'pip install "nvidia-cuda-nvrtc==99.*"')]
)
def test_doctor_says_why_nothing_can_be_compiled(cuda, fix, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(nvrtc, "_bindings", nvrtc._bindings.__wrapped__)
    monkeypatch.setattr(_registry, "unavailable", _registry.unavailable.__wrapped__)
    monkeypatch.setattr(_registry, "default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(inventory, "BACKENDS", {POPCORN_CUDA.name: POPCORN_CUDA})
    assert main(["doctor", "--json"]) == 0
    (state,) = json.loads(capsys.readouterr().out)["backends"]
    assert state["state"] == "unavailable"
    assert fix in state["fix"]


@pytest.mark.parametrize(
    ("file", "old", "new", "stale"),
    [
        ("swiglu.cu", "1 + fast_exp", "2 + fast_exp", {"swiglu"}),
        ("powers.cuh", "-3.4", "-3.3", {"cross_entropy", "softmax"}),
        ("ptx.cuh", "cp.async.cg", "cp.async.ca", ALL_OPS),
        ("packs.cuh", "// ", "\n  // Reworded. ", set()),
    ],
)
def test_editing_cuda_code_stales_the_ops_that_use_it(file, old, new, stale, monkeypatch):
    def fingerprints():
        return {(impl.op, fingerprint(impl.function)) for impl in POPCORN_CUDA._implementations}

    def edited(path, **options):
        text = read_text(path, **options)
        assert path.name != file or old in text
        return text.replace(old, new) if path.name == file else text

    before, read_text = fingerprints(), Path.read_text
    monkeypatch.setattr(Path, "read_text", edited)
    assert {op for op, _ in fingerprints() - before} == stale


def test_the_loop_takes_a_cuda_kernel_as_its_candidate(tmp_path, monkeypatch):
    impl = _registry.IMPLEMENTATIONS["softmax"][POPCORN_CUDA.name]
    path = Path(inspect.getfile(impl.function))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"cuda/softmax\.py exist; name one with --candidate"):
        candidate.find("softmax", None)
    assert candidate.load(popcorn.KERNELS["softmax"], candidate.find("softmax", path)) is impl
    (tmp_path / "impls").mkdir()
    own = Path(shutil.copy(path, "impls/softmax_cu.py"))
    assert candidate.find("softmax", None) == own.resolve()
