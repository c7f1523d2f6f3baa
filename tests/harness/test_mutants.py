import json
import re

import pytest

from harness import mutants
from support.processes import run_python

pytest.importorskip("triton")


def test_every_mutant_of_a_first_party_kernel_is_rejected_for_its_numbers(tmp_path):
    printed = run_python("-m", "harness.mutants", tmp_path, TRITON_INTERPRET="1")
    findings = dict(map(json.loads, printed.splitlines()))
    assert list(findings) == list(mutants.MUTANTS)
    for name, found in findings.items():
        assert re.search("is off by|non-finite", " ".join(found)), (name, found)
