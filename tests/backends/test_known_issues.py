"""`tools/known_issues.py`, on records from a real run of kernels that are wrong on purpose."""

import importlib
import re
import runpy
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from popcorn import _registry
from popcorn._cli import main
from popcorn.bench._stores import known_records

tool = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "tools/known_issues.py")))


@pytest.fixture(autouse=True)
def only_installed_backends_remain(monkeypatch):
    installed = dict(_registry.BACKENDS)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    _registry.BACKENDS.clear()
    _registry.BACKENDS.update(installed)


def test_faults_are_grouped_quoted_and_reproducible(capsys):
    sys.modules.pop("support.faulty_kernels", None)
    importlib.import_module("support.faulty_kernels")
    own = ["--import", "support.faulty_kernels", "--workers", "1"]
    cases = "--case hidden=8,rows=50,x=fp32 --case hidden=8,rows=2,x=fp32"
    assert main(
        [*f"bench run double --device cpu --backend wrong --backend raises --backend picky {cases}".split(), *own]
    )
    records = known_records(["double"])

    def section(name, records=records):
        return tool.page([_registry.IMPLEMENTATIONS["double"][name].backend], records).partition(f"## {name}\n")[2]

    assert "| `double` | needs more than ten rows |" in section("picky")
    assert "None found." in section("picky")
    assert "1 of 1: `double`." in section("hangs")
    assert "**error** in 2 cases" in section("raises")
    assert "no good" in section("raises")
    assert section("wrong").count("**fail** in 2 cases") == section("wrong").count("Reproduce") == 1
    assert f"torch {records[0].stack.torch}" in section("wrong")

    command = shlex.split(re.search("Reproduce: `(.*)`", section("wrong"))[1])
    assert command[-1] == "hidden=8,rows=2,x=fp32"
    capsys.readouterr()
    assert main([*command[1:], *own]) == 1
    assert "double wrong fail" in capsys.readouterr().out

    # The same failure at thousands of sizes, then with messages that differ and try to be Markdown.
    failed = next(record for record in records if record.impl == "wrong")
    many = [replace(failed, case=failed.case.resized(rows=n), detail=f"is off by {n / 7}") for n in range(1, 3001)]
    assert section("wrong", many).count("\n") == section("wrong").count("\n")
    hostile = [replace(r, detail=f"``\n# <b>{'ab'[n % 2] * (n % 50)} |" + "!" * 999) for n, r in enumerate(many)]
    lines = section("wrong", hostile).splitlines()
    assert len(lines) < 50
    assert max(map(len, lines)) < 400
    assert all(re.fullmatch(r"- \*\*fail\*\* in \d+ cases: ``` `` # <b>.* ```", x) for x in lines if "<b>" in x)
    assert "rarer kinds" in lines[-1]

    stale = [replace(record, code=replace(record.code, fingerprint="older")) for record in records]
    assert "1 of 1: `double`." in section("wrong", stale)
    assert "**fail**" not in section("wrong", stale)


def test_every_package_is_covered_and_check_notices_a_change(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(tool.main.__globals__, "shipped_records", list)  # reading them all takes long
    out = tmp_path / "ISSUES.md"
    assert tool.main(["--check", f"--out={out}"]) == 1
    assert not out.exists()
    assert tool.main([f"--out={out}"]) == tool.main(["--check", f"--out={out}"]) == 0
    headings = set(re.findall(r"(?m)^## (.*)", out.read_text()))
    assert headings >= {"liger", "fla", "quack", "cudnn", "transformer_engine", "unsloth", "flash", "flash3"}
    out.write_text(out.read_text() + "edited")
    assert tool.main(["--check", f"--out={out}"]) == 1
    assert tool.COMMAND in capsys.readouterr().err
