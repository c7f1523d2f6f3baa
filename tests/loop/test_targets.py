import json
from pathlib import Path

import pytest

import popcorn
from popcorn._loop import targets
from popcorn._records.record import Record, Stack, Timing
from popcorn._registry import code_of, reference_of
from popcorn.bench._cases.text import parse_case
from popcorn.bench._timing.roofline import floor_ms

H100 = Stack("cuda", "NVIDIA H100 80GB HBM3", "sm_90", "", "")


def record(op, impl, rows, status, ms=None, grad=""):
    spec = popcorn.KERNELS[op]._spec
    case = parse_case(spec, f"rows={rows},hidden=4096,x=bf16,{grad}")
    timing = ms and Timing(ms, 0, 0, 0, 0, 0)
    return Record(op, impl, code_of(spec, reference_of(spec)), H100, case, status, timing=timing)


@pytest.fixture
def records(monkeypatch):
    found = [
        *(record("gelu", "torch", rows, "pass", 8.0) for rows in (1, 2, 3)),
        record("gelu", "one", 1, "pass", 4.0),
        record("gelu", "two", 1, "pass", 1.0),
        record("gelu", "one", 2, "pass", 4.0),
        record("gelu", "one", 3, "pass", 1.0),
        record("gelu", "one", 3, "fail"),
        record("gelu", "one", 1, "pass", grad="grad"),
        record("gelu", "torch", 2, "pass", grad="grad"),
        record("gelu", "one", 2, "unsupported", grad="grad"),
        record("gelu", "one", 9, "unsupported"),
        record("sigmoid", "torch", 1, "pass", 1.0),
        record("sigmoid", "one", 1, "pass", 1.0),
        record("sigmoid", "one", 1, "fail", grad="grad"),
    ]
    monkeypatch.setattr(targets, "known_records", lambda ops: found)
    return found


def test_columns_and_order(loop, records):
    _, rows = loop.json("loop", "targets", "--hardware", "h100", "--top", "999")
    assert [row["op"] for row in rows[-2:]] == ["sigmoid", "gelu"]
    assert not any(row["tested"] for row in rows[:-2])
    gelu = popcorn.KERNELS["gelu"]
    small, large = (floor_ms(gelu._spec, r.case, H100) for r in records[:2])
    expected = {"recorded_impls": 2, "tested": 5, "pass_pct": 60, "grad_pct": 50, "x_best": 5}
    assert {name: rows[-1][name] for name in expected} == expected
    assert rows[-1]["limit_pct"] == pytest.approx(100 * (small / 1 * 1 / 3 + large / 4 * 2 / 3))
    lines = loop.text("loop", "targets", "--hardware", "H100")[1].splitlines()
    assert " ".join(lines[1].split()) == "op recorded impls tested pass% grad% x best reg limit%"
    assert len(lines) == 2 + 15


def test_a_workload_weighs_by_its_time(loop, records):
    choice = {"backend": "torch", "device_type": "cuda", "dims": {}, "dtypes": {}, "grad": False, "cost": {"ms": 1}}
    choices = [{**choice, "op": "sigmoid", "calls": 1}, {**choice, "op": "gelu", "calls": 9}]
    Path("plan.json").write_text(json.dumps({"format": "popcorn-plan", "version": 1, "choices": choices}))
    _, rows = loop.json("loop", "targets", "--hardware", "H100", "--workload", "plan.json")
    assert [(row["op"], row["time_pct"]) for row in rows] == [("gelu", 90), ("sigmoid", 10)]


@pytest.mark.parametrize("words", [["--hardware", "abacus"], ["--workload", "missing.json"]])
def test_mistakes(loop, records, words):
    code, text = loop.text("loop", "targets", *words)
    assert code == 2
    assert words[1] in text
