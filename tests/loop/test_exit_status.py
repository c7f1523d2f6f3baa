"""A script discards the edit on exit status 1 and commits it on 0, so neither may come from anything but a verdict."""

import errno
import io
import sys
from pathlib import Path

import pytest
import torch

from popcorn._cli import main
from popcorn._loop import log, promotion, trial
from popcorn._records.record import Record
from popcorn.bench._timing.timer import BUSY

TRY = ["loop", "try", "faint", "--device", "cpu", "--cases", "1", "--reps", "1", "--forward-only"]


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def logged():
    return "".join(path.read_text() for path in Path().rglob("*.jsonl"))


@pytest.mark.parametrize("command", ["try faint", "promote faint", "profile faint", "status faint", "targets"])
@pytest.mark.parametrize("source", ["import an_absent_library", "1 +", "exit(1)", "exit(0)", "open('/no/such/file')"])
def test_a_failing_import(loop, command, source):
    Path("broken_ops.py").write_text(source.replace("exit", "raise SystemExit"))
    code, text = loop.text("loop", *command.split(), "--import", "broken_ops")
    assert code == 2
    assert "broken_ops" in text or "/no/such/file" in text


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (log, "append", OSError(errno.ENOSPC, "No space left on device")),
        (log, "read", PermissionError("not yours")),
        (trial, "run", KeyError("a bug in the harness")),
        (trial, "Problem", torch.OutOfMemoryError("in the reference")),
        (trial, "Problem", RuntimeError("in the reference")),
    ],
)
def test_a_fault_in_the_parent(loop, monkeypatch, owner, name, error):
    loop.write()
    monkeypatch.setattr(owner, name, raising(error))
    code, text = loop.text(*TRY, "--log", "log.jsonl")
    assert (code, logged()) == (2, "")
    assert str(error) in text


@pytest.mark.parametrize(
    "source",
    [
        "def faint(x, gain): os.kill(os.getpid(), 15)",
        "def faint(x, gain): raise OSError(28, 'No space left on device')",
        f"def faint(x, gain): raise TimeoutError({BUSY!r})",
    ],
)
def test_the_machine_stops_the_candidate(loop, source):
    loop.write(source)
    code, text = loop.text(*TRY, "--log", "log.jsonl")
    assert (code, logged()) == (2, "")
    assert "no verdict" in text


def test_the_candidates_process_cannot_start(loop):
    loop.write()
    Path("only_once.py").write_text("open('imported', 'x').close()")
    code, text = loop.text(*TRY, "--import", "only_once")
    del sys.modules["only_once"]
    assert code == 2
    assert "could not start" in text


@pytest.mark.parametrize(("source", "expected"), [("", 0), ("del faint", 1)])
def test_a_verdict_that_cannot_be_printed_stands(loop, monkeypatch, source, expected):
    loop.write(source)
    monkeypatch.setattr(sys, "stdout", type("Closed", (io.StringIO,), {"write": raising(BrokenPipeError())})())
    assert main([*TRY, "--import", "loop.own_op"]) == expected


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        (["pass", "oom"], 0),
        (["fail", "bench_error"], 1),
        (["unsupported"], 1),
        (["pass", "bench_error"], 2),
        (["oom"], 2),
    ],
)
def test_promote(loop, monkeypatch, statuses, expected):
    loop.write()
    case = trial.Case.of({"rows": 8, "hidden": 8}, {"x": "float32", "gain": "float32"}, {}, False)
    records = [Record("faint", "candidate", "", None, case, status) for status in statuses]
    monkeypatch.setattr(promotion, "whole_grid", lambda *_: records)
    assert loop.text("loop", "promote", "faint", "--device", "cpu")[0] == expected
