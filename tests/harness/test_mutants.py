import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import mutants

pytest.importorskip("triton")


def test_every_mutant_of_a_first_party_kernel_is_rejected_for_its_numbers(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    command, tests = [sys.executable, "-m", "harness.mutants", tmp_path], Path(__file__).parents[1]
    done = subprocess.run(command, cwd=tests, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    findings = dict(map(json.loads, done.stdout.splitlines()))
    assert list(findings) == list(mutants.MUTANTS)
    for name, found in findings.items():
        assert re.search("is off by|non-finite", " ".join(found)), (name, found)
