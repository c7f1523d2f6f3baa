"""`tools/carry.py`, on a small copy of the repository."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from popcorn._records import store

ROOT = Path(__file__).parents[1]
CORE = Path("packages/popcorn-core/src/popcorn")
FUNCTIONS, OPS = "common/activation_functions.py", "activations/elementwise.py"
EDITS = {  # the first two are harmless
    "sigmoid": (OPS, "activate(x, None, logistic, 1.0)", "activate(x, None, logistic, 2.0 - 1.0)"),
    "sqrelu": (FUNCTIONS, "tl.where(x < 0, 0.0, x)", "tl.where(x < 1 - 1, 0.0, x)"),
    "swish": (OPS, "activate(x, None, silu, 1.0)", "activate(x, None, silu, 2.0)"),
    "gelu": (FUNCTIONS, "0.044715", "0.044716"),
}


def test_only_harmless_edits_are_carried(tmp_path):
    triton = pytest.importorskip("triton")
    for folder in (CORE, "tools", "tests/backends"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("records"))
    for command in ("init", "add .", "-c user.name=a -c user.email=a@example.com commit -m before"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    before = {}
    for op, (file, old, new) in EDITS.items():
        shipped = [r for r in store.read(ROOT / CORE / "records", op) if r.impl == "popcorn" and not r.case.grad]
        record = next(r for r in shipped if op != "gelu" or dict(r.case.scalars).get("approximate") == "tanh")
        before[op] = replace(record, stack=replace(record.stack, triton=triton.__version__))
        store.append(tmp_path / "store", [before[op]])
        path = tmp_path / CORE / "impls" / "triton" / file
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))

    command = [sys.executable, "tools/carry.py", "HEAD", *EDITS, "--store", "store"]
    env = {**os.environ, "PYTHONPATH": str(tmp_path / CORE.parent)}
    printed = subprocess.run(command, cwd=tmp_path, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "carried by their launches: 2\n  popcorn: sigmoid (1), sqrelu (1)\n" in printed
    assert "as the implementation changed: 2\n  popcorn: gelu (1), swish (1)\n" in printed
    for op, record in before.items():
        [after] = store.read(tmp_path / "store", op)
        assert replace(after, code=record.code) == record
        assert (after.code != record.code) == (op in ("sigmoid", "sqrelu"))
