import os
import subprocess
import sys
from pathlib import Path

import pytest

from popcorn._runtime import nvrtc

TOOL = Path(__file__).parents[2] / "tools" / "precompile.py"


def test_a_case_and_its_hazards_are_compiled_into_the_cache(tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, TOOL, "sigmoid", "--case=rows=64,hidden=512,x=bf16,grad"]
    printed = subprocess.check_output(command, env={**os.environ, "TRITON_CACHE_DIR": str(tmp_path)}, text=True)
    kernels = [path.stem for path in tmp_path.glob("*/*.cubin")]
    assert set(kernels) == {"_dense_kernel", "_strided_kernel"}
    assert printed == f"sigmoid popcorn: {len(kernels)} kernels\n"


@pytest.mark.skipif(bool(nvrtc.unavailable([])), reason="NVRTC is not installed")
@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("swiglu", "rows=64,hidden=512,a+b=bf16"),
        ("grouped_matmul", "tokens=256,groups=2,inner=128,cols=128,x+weight=bf16,offsets=int64"),  # with tensor maps
    ],
)
def test_cuda_kernels_are_compiled_into_popcorns_cache(tmp_path, op, case):
    pytest.importorskip("triton")
    command = [sys.executable, TOOL, op, "--backend=popcorn_cuda", f"--case={case}"]
    printed = subprocess.check_output(command, env={**os.environ, "POPCORN_CACHE_DIR": str(tmp_path)}, text=True)
    assert (count := len([*tmp_path.glob("cuda/sm_90*.kernel")]))
    assert printed == f"{op} popcorn_cuda: {count} kernels\n"
