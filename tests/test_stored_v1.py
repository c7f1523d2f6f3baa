"""Every version must open what the first one stored. The fixtures come from real runs, and are never written again."""

import json
from pathlib import Path

import pytest
import torch

import popcorn
from popcorn._cli import main
from popcorn._loop import log
from popcorn.kernels import attn

FIXTURES = Path(__file__).parent / "fixtures"


def holds(whole, part):
    """Later versions may add fields."""
    if isinstance(part, dict):
        return all(name == "version" or holds(whole[name], value) for name, value in part.items())
    return len(whole) == len(part) and all(map(holds, whole, part)) if isinstance(part, list) else whole == part


@pytest.mark.filterwarnings("ignore:.*plan.*:RuntimeWarning")
def test_a_plan_opens_whole_and_pins(tmp_path):
    plan = popcorn.Plan.load(FIXTURES / "plan-v1.json")
    plan.save(tmp_path / "again.json")
    assert holds(*(json.loads(path.read_text()) for path in (tmp_path / "again.json", FIXTURES / "plan-v1.json")))
    q = torch.randn(1, 64, 2, 16)
    with popcorn.config(plan=plan):
        explanation = attn.explain(q, q, q, causal=True, softcap=30.0)
    assert explanation.winner == "torch"
    assert "plan" in str(explanation)


@pytest.mark.filterwarnings("error:skipping line")
def test_a_loop_log_opens_whole(capsys):
    path = FIXTURES / "loop-v1.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert holds([log.as_json(entry) for entry in log.read(path, "l2_norm")], lines)
    assert main(["loop", "status", "l2_norm", "--log", str(path), "--json"]) == 0
    expected = {"experiments": 2, "keeps": 1, "revert_streak": 1, "best_ms": lines[0]["total_ms"]}
    assert holds(json.loads(capsys.readouterr().out), expected)
