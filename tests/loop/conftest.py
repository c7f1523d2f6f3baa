import json
import sys
import textwrap
from pathlib import Path

import pytest

from popcorn._cli import main

HEAD = """\
import gc, os, sys, threading, time
import torch

def right(x, gain):
    return (x.float().tanh() * gain.float() * 1e-4).to(x.dtype)

def is_being_timed():
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "measure":
        frame = frame.f_back
    return frame is not None

faint = right
"""


class Loop:
    """Runs the commands on the op of own_op.py, in a folder of their own."""

    def __init__(self, capsys):
        self.capsys = capsys
        self.candidate = Path("impls/faint_tl.py")

    def write(self, source=""):
        self.candidate.parent.mkdir(exist_ok=True)
        self.candidate.write_text(HEAD + textwrap.dedent(source))

    def text(self, *words):
        code = main([*words, "--import", "loop.own_op"])
        return code, "".join(self.capsys.readouterr())

    def json(self, *words):
        code = main([*words, "--import", "loop.own_op", "--json"])
        return code, json.loads(self.capsys.readouterr().out)

    def attempt(self, source, *words):
        self.write(source)
        return self.json("loop", "try", "faint", "--device", "cpu", "--cases", "1", "--reps", "3", *words)

    def reverted(self, source, *words):
        """The status and detail of a candidate that must not be kept."""
        code, entry = self.attempt(source, *words)
        assert (code, entry["verdict"], entry["total_ms"]) == (1, "REVERT", None)
        return "{status}: {detail}".format(**entry["cases"][0])


@pytest.fixture
def loop(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield Loop(capsys)
    for name in ("loop.own_op", "faint_tl"):
        sys.modules.pop(name, None)
