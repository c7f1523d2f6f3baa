"""The command that accepts a GPU, on a small suite and a benchmark of the test's own."""

import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

with pytest.MonkeyPatch.context() as patcher:
    patcher.syspath_prepend(Path(__file__).parents[1] / "tools")
    import accept_gpu as tool

SUITE = """
import os, pytest
gpu = pytest.mark.skipif(False, reason="needs a GPU")
def test_on_the_cpu(): assert False
@pytest.mark.skipif(False, reason="needs a Hopper GPU")
def test_right(): pass
@gpu
def test_alone(): assert "PYTEST_XDIST_WORKER" not in os.environ
@gpu
def test_wrong(): assert not os.environ.get("BROKEN")
"""
BENCHMARK = """
import os, sys
open(sys.argv[sys.argv.index("--out") + 1], "a").write('{"variant": "popcorn"}\\n')
sys.exit("FAILED padded popcorn: its loss strays" if os.environ.get("BROKEN") and "--check" in sys.argv else 0)
"""


@pytest.fixture
def accept(tmp_path, monkeypatch, capsys):
    files = {"tests/test_a.py": SUITE, "tests/models/test_b.py": "def test_b(): pass", "pytest.ini": ""}
    for name, text in (files | {"benchmarks/models.py": BENCHMARK}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(tool, "ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="X", total_memory=2**33))
    monkeypatch.setattr(tool.os, "cpu_count", lambda: 2)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # some import torch
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p xdist.plugin")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)

    def accept(*arguments):
        monkeypatch.setattr(sys, "argv", ["accept_gpu.py", *arguments])
        with pytest.raises(SystemExit) as ended:
            tool.main()
        return ended.value.code, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return accept


def test_a_gpu_that_passes_is_accepted(accept):
    status, lines = accept()
    assert (status, lines[-1].split()[0]) == (0, "accepted:")
    assert lines[:-1] == [
        "gpu ok 3 passed",
        "tests/test_a.py::test_alone: passed only when alone",
        "models ok 1 passed",
        "recipes ok 1 ran patched, with tiny models",
    ]


def test_failures_are_named_and_reject_it(accept, tmp_path, monkeypatch):
    monkeypatch.setenv("BROKEN", "1")
    (tmp_path / "tests/models/test_b.py").write_text("import a_missing_library")
    status, lines = accept()
    assert (status, lines[-1].split()[0]) == (1, "rejected:")
    failed = {
        "tests/test_a.py::test_wrong: failed",
        "tests/models/test_b.py: failed",
        "padded popcorn: its loss strays",
    }
    assert failed < set(lines)


def test_a_spent_budget_rejects_it(accept):
    status, lines = accept("--budget=0")
    assert (status, lines.count("no test ran")) == (1, 2)
    assert "it was not done within the budget" in lines


def test_tests_that_need_a_gpu_say_so_where_it_is_seen():
    """The command picks them by the reason of a `skipif`, so it would miss a skip in a test's body."""
    text = "\n".join(path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
    absent = r"not torch\.cuda\.is_available\(\)"
    assert re.findall(rf"if {absent}.*:\n +pytest\.skip.*", text) == []
    reasons = set(re.findall(rf'skipif\(\s*{absent}[^"]*"(.*)"', text))
    assert len(reasons) > 1
    assert [reason for reason in reasons if not tool._REASON.search(reason)] == []


def test_a_command_that_hangs_is_ended(tmp_path):
    assert tool.run(["-c", "import time; time.sleep(600)"], tmp_path / "log", time.monotonic() + 0.2) is None


def test_no_gpu_is_no_pass(accept, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "finds no GPU" in accept()[0]
