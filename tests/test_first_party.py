"""The Triton kernels, as far as a CPU can take them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from popcorn._registry import BACKENDS

pytest.importorskip("triton")

SCRIPT = Path(__file__).parent / "support" / "triton_without_gpu.py"
OPS = sorted({impl.op for impl in BACKENDS["popcorn"]._implementations})


@pytest.mark.parametrize(("action", "interpreted"), [("interpret", "1"), ("compile", "0")])
@pytest.mark.parametrize("ops", [OPS[::2], OPS[1::2]], ids=" ".join)
def test_kernels_pass_in_the_interpreter_and_compile_for_hopper(action, interpreted, ops):
    environment = {**os.environ, "TRITON_INTERPRET": interpreted, "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, SCRIPT, action, *ops], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    counts = dict(line.split() for line in done.stdout.splitlines())
    assert list(counts) == ops
    assert all(int(count) >= 4 for count in counts.values())
