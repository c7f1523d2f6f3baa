"""Most benchmarks need a GPU, so of those only the options, the workloads and the reports can be tried here."""

import importlib
import json
import math
import runpy
import sys
from pathlib import Path

import pytest
import torch

import popcorn
from popcorn.bench._cases.sizes import is_valid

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


@pytest.fixture
def libraries(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("libraries")


@pytest.mark.parametrize("seed", range(3))
def test_every_workload_for_the_libraries_is_a_valid_call(seed, libraries):
    for work in (work for op in libraries.OPS for work in libraries.workloads(op, seed)):
        assert is_valid(work.spec, work.case), work
        assert any(work.section in ops for ops in libraries.PEERS.values()), work


@pytest.mark.parametrize("fault", [0.0, math.nan, 1e3])
def test_a_peer_with_one_wrong_gradient_is_marked_and_left_out(fault, libraries, tmp_path, monkeypatch, capsys):
    work, x = next(libraries.workloads("kda", 0)), torch.randn(999, generator=torch.Generator().manual_seed(0))
    spoiled = x.clone()
    spoiled[:100] = fault

    def part(library, ms, gradient):
        sketches = [libraries.sketch(x), libraries.sketch(gradient)]
        row = {"work": repr(work), "library": library, "form": "", "forward_ms": 1, "ms": ms, "sketches": sketches}
        (tmp_path / library).write_text(json.dumps({"device": "made up", "seed": 0, "scale": 1.0, "times": [row]}))
        return str(tmp_path / library)

    files = part("ours", 2, x), part("fla", 3, x.bfloat16()), part("cudnn", 1, spoiled)
    monkeypatch.setattr(sys, "argv", ["libraries.py", "--load", *files])
    libraries.main()
    printed = capsys.readouterr()
    assert printed.out.count("!") == 1
    assert printed.err.startswith("cudnn")
    assert printed.out.splitlines()[-1].split() == ["kda", "the", "best", "1", "1.50", "1.50"]
