"""Most benchmarks need a GPU, so of those only the imports and options can be tried here."""

import runpy
import sys
from pathlib import Path

import pytest

import popcorn

FOLDER = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = sorted(path for path in FOLDER.glob("*.py") if "__main__" in path.read_text())


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_benchmark_starts(script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [script.name, "--help"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(script), run_name="__main__")
    assert ended.value.code == 0
    assert f"benchmarks/{script.name}" in capsys.readouterr().out


def test_a_gpus_own_records_lead_to_its_best_choices(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["carry_over.py", "rms_norm", "--source", "H200", "--target", "H200"])
    with popcorn.config(skip_reports=False):
        runpy.run_path(str(FOLDER / "carry_over.py"), run_name="__main__")
    [total] = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("all ")]
    assert total[2:6] == ["100%", "100%", "1.00", "1.000"]
