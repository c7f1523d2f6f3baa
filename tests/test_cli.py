import importlib
import json
import shlex
import sys

import pytest
import torch

import popcorn
from popcorn._cli import main
from popcorn._records import store

SMALL = "hidden=8,rows=2,x=fp32"
LARGE = "hidden=8,rows=50,x=fp32"


@pytest.fixture
def cli(capsys):
    def run(command, expect=0):
        assert main(shlex.split(command)) == expect
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in command else out + err

    return run


@pytest.fixture
def faulty():
    sys.modules.pop("support.faulty_kernels", None)
    importlib.import_module("support.faulty_kernels")
    return "double --import support.faulty_kernels --device cpu --workers 1"


def test_list_and_doctor_describe_this_machine(cli):
    rows = cli("list --json")
    assert [row["op"] for row in rows] == list(popcorn.KERNELS)
    assert "Root-mean-square" in cli("list rms_norm")
    report = cli("doctor --json")
    assert report["versions"]["torch"] == torch.__version__
    states = {row["backend"]: row for row in report["backends"]}
    assert states["chunked"]["state"] == "ready"
    if not torch.cuda.is_available():
        assert states["popcorn"]["fix"] in cli("doctor")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("list rmsnorm", "unknown op 'rmsnorm'; did you mean 'rms_norm'"),
        ("bench run rms_norm --backend atne", "did you mean 'aten'"),
        ("bench run rms_norm --device cuda:99", "this machine has cpu"),
        ("bench run rms_norm --device gpu", "cannot measure on the device 'gpu'"),
        ("bench run rms_norm --backend popcorn --device cpu", "popcorn runs on cuda, not on cpu"),
        ("bench run rms_norm --case rows=1", "lacks x, weight, hidden"),
        ("bench run rms_norm softmax --case rows=1", "name exactly one"),
        ("bench run softmax --limit 1 --out /dev/null/records", "cannot write to"),
        ("bench status rms_norm --backend atne", "did you mean 'aten'"),
        ("bench merge /dev/null", "holds no records"),
        ("list --import no_such_module", "cannot import 'no_such_module'"),
    ],
)
def test_a_mistake_exits_with_2_and_says_what_to_do(cli, command, message):
    assert message in cli(command, expect=2)


def test_a_crash_or_hang_costs_one_case_and_every_outcome_stays_visible(cli, faulty):
    report = cli(f"bench run {faulty} --case {SMALL} --case {LARGE} --timeout 8 --json", expect=1)
    found = {(row["backend"], row["case"]): row for row in cli("bench view double --cases --json")}
    statuses = {name: [found[name, case]["status"] for case in (SMALL, LARGE)] for name, _ in found}
    assert statuses == {
        "torch": ["pass", "pass"],
        "crashes": ["pass", "crash"],
        "hangs": ["pass", "hang"],
        "raises": ["error", "error"],
        "wrong": ["fail", "fail"],
        "picky": ["unsupported", "pass"],
    }
    assert all((row["forward_ms"] or 0) > 0 for row in found.values() if row["status"] == "pass")
    assert "Segmentation fault" in found["crashes", LARGE]["detail"]
    standings = {row["backend"]: row for row in cli("bench view double --json")}
    assert (standings["wrong"]["speedup"], standings["torch"]["speedup"]) == (None, 1)
    assert sum(row["fastest"] for row in standings.values()) == 2
    summary = {row["backend"]: row for row in cli("bench status double --device cpu --json")}
    assert (summary["wrong"]["failed"], summary["picky"]["unsupported"]) == (2, 1)
    assert summary["picky"]["unmeasured"] > 0

    command = next(finding["reproduce"] for finding in report["findings"] if finding["backend"] == "wrong")
    again = cli(f"{command.removeprefix('popcorn')} --import support.faulty_kernels", expect=1)
    assert "is off by" in again


def test_fill_resumes_and_merged_records_steer_dispatch(cli, faulty, tmp_path):
    out = tmp_path / "elsewhere"
    fill = f"bench fill {faulty} --backend picky --depth 1 --out {out}"
    cli(f"{fill} --limit 1")
    assert len({record.case for record in store.read(out, "double")}) == 1
    untimed = [record for record in store.read(out, "double") if not record.timing]
    cli(fill)
    assert len({record.case for record in store.read(out, "double")}) == 4 > len(untimed)
    assert "Nothing to measure" in cli(fill)

    def evidence():
        popcorn.KERNELS["double"]._router.refresh()
        candidates = popcorn.KERNELS["double"].explain(torch.ones(50, 8)).as_dict()["candidates"]
        return next(c["evidence"] for c in candidates if c["name"] == "picky")

    assert evidence() == "unmeasured"
    assert "Merged" in cli(f"bench merge {out}")
    assert evidence() == "exact"


def test_the_demo_measures_and_picks_checked_winners(cli, tmp_path):
    decisions = cli("demo --device cpu --json")
    assert len(decisions) >= 3
    for decision in decisions:
        timed = [c for c in decision["candidates"] if c["cost_ms"]]
        assert len(timed) >= 2
        assert {c["evidence"] for c in timed} == {"exact", "reference"}
        assert decision["winner"] == min(timed, key=lambda c: c["cost_ms"])["name"]
    assert not list(tmp_path.rglob("*.parquet"))
