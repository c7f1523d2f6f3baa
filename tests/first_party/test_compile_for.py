import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import popcorn
from popcorn._records.record import Stack
from popcorn._registry import BACKENDS, IMPLEMENTATIONS
from popcorn.bench._cases.grid import modes, real_cases, template
from popcorn.bench._grading.grader import Grader
from popcorn.impls import FIRST_PARTY
from popcorn.impls._gpus import GPUS

TOOLS = Path(__file__).parents[2] / "tools"
# Each of these once failed: for a register cap, tf32x3, a logarithm, and twice for shared memory.
SAMPLE = {
    "gfx942": ["l2_norm", "swiglu_linear", "kl_div"],
    "sm_86": ["--quick", "linear_attn"],
    "sm_100": ["--quick", "grouped_matmul"],
}
SCRIPT = f"""
import sys, compile_for
compile_for.GPUS["sm_89"] = compile_for.Gpu(shared=1, multiprocessors=128)
for arch, arguments in {SAMPLE | {"sm_89": ["--quick", "linear_add"]}}.items():
    sys.argv[1:] = ["--sample", "--arch", arch, *arguments]
    try:
        compile_for.main()
    except SystemExit as end:
        print(arch, "exits with", int(end.code), flush=True)
"""


def test_a_sample_compiles_for_other_gpus_and_what_does_not_fit_fails():
    pytest.importorskip("triton")
    path = os.pathsep.join(filter(None, [str(TOOLS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    for arch, arguments in SAMPLE.items():
        assert f"{arch} {arguments[-1]} popcorn fits" in done.stdout, done.stdout + done.stderr
        assert f"{arch} exits with 0" in done.stdout, done.stdout
    assert "sm_89 linear_add popcorn fails" in done.stdout
    assert "bytes of shared memory, of 1," in done.stdout
    assert "sm_89 exits with 1" in done.stdout


def takers(op, case, arch):
    graders = [Grader(popcorn.KERNELS[op]._spec, impl, torch.device("cpu")) for impl in IMPLEMENTATIONS[op].values()]
    for grader in graders:
        grader.stack = Stack("cuda", arch, arch, "", "")
    return {grader.impl.backend.name for grader in graders if grader.accepts(case)}


def test_a_call_that_a_kernel_declines_on_some_gpu_has_another_fast_candidate():
    own = {impl.op for name in FIRST_PARTY for impl in BACKENDS[name]._implementations}
    own.remove("attn_update")  # its reference is two other ops, each of which is dispatched
    for op in sorted(op for op in own if not op.startswith("fp8_")):
        spec = popcorn.KERNELS[op]._spec
        options = spec.options[0] | ({"softcap": 30.0} if "softcap" in spec.scalars else {})
        for mode in modes(spec, template(spec, options, torch.bfloat16)):
            case = list(real_cases(spec, mode, "cuda"))[-1]
            if takers(op, case, "sm_90") & {*FIRST_PARTY}:
                for arch in GPUS:
                    assert takers(op, case, arch) & {*FIRST_PARTY, "chunked", "inductor"}, (op, arch, case)
