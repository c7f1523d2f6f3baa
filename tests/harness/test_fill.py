"""What a fill chooses to measure, with made-up timings in place of the workers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from popcorn._records import store
from popcorn._records.record import Record, Timing, stack_of
from popcorn._registry import code_of
from popcorn.bench._cases.grid import TIERS, grid
from popcorn.bench._cases.text import parse_case
from popcorn.bench._fill import Request, fill
from popcorn.bench._timing import timer
from popcorn.bench._workers.run import Settings
from popcorn.bench._workers.schedule import is_too_slow
from popcorn.spec._case import Case
from support.records import record
from support.toy import Spy, make_op

CPU = torch.device("cpu")


class Machine:
    """The reference costs a microsecond a row; "flat" always costs 100."""

    def __init__(self, folder):
        spy = Spy(make_op(shapes=[{"rows": (1, 4096), "hidden": (8, 16, 32)}]))
        spy.add("flat")
        self.op, self.settings, self.measured = spy.op, Settings(CPU, folder), []

    def execute(self, plan, settings):
        records, impls = [], self.op._router.implementations()
        for item in plan.items:
            self.measured.append(item.case)
            for name in item.to_grade:
                cost = 0.1 if name == "flat" else dict(item.case.dims)["rows"] / 1000
                code, timing = code_of(self.op._spec, impls[name]), Timing(cost, 0.0, 0.0, 0.0, 0.0, None)
                records.append(Record("scaled_tanh", name, code, stack_of(CPU), item.case, "pass", timing=timing))
        store.append(settings.store, records)
        return records

    def fill(self, depth=TIERS, **how):
        self.measured = []
        fill(Request([self.op], [], depth, **how), self.settings, self.execute)
        return self.measured


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "store")


def test_real_shapes_come_first_and_nothing_is_measured_twice(machine):
    tiers = grid(machine.op._spec, "cpu")
    measured = [*machine.fill(limit=5), *machine.fill()]
    order = [tiers[case] for case in measured if case in tiers]
    assert order == sorted(tiers.values())
    assert len(measured) == len(set(measured))
    assert machine.fill() == []
    assert set(machine.fill(resume=False)) == set(measured)


def test_it_closes_in_on_the_size_where_the_winner_changes(machine):
    cases = [case for case in machine.fill(depth=3) if dict(case.dims)["hidden"] == 32 and case.grad]
    rows = sorted(dict(case.dims)["rows"] for case in cases)
    assert rows == [1, 64, 181, 512, 4096]


def test_an_edit_makes_only_that_implementation_due_again(machine):
    measured = machine.fill(depth=1)
    flat = machine.op._router.implementations()["flat"]
    vars(flat)["fingerprint"] = "edited"
    assert machine.fill(depth=1) == measured
    assert len(store.read(machine.settings.store, "scaled_tanh")) == 3 * len(measured)


def test_shards_split_the_work_between_them(machine):
    shards = [machine.fill(resume=False, shard=(i, 3)) for i in range(3)]
    assert all(shards)
    assert sorted(map(str, sum(shards, []))) == sorted(map(str, machine.fill(resume=False)))  # noqa: RUF017


def test_a_timing_during_which_the_gpu_was_shared_is_taken_again_or_given_up(monkeypatch):
    step = timer.Step(make_op()._spec, torch.add, {"x": torch.ones(1), "gain": torch.ones(1)}, grad=False)
    shared, timings = iter([True, False, True, False, False]), iter(["disturbed", "quiet"])
    monkeypatch.setattr(timer, "is_shared", lambda device: next(shared, True))
    monkeypatch.setattr(timer, "measure", lambda step: next(timings))
    assert timer.measure_alone(step) == "quiet"
    monkeypatch.setattr(timer, "_PATIENCE_SECONDS", 0.1)
    with pytest.raises(TimeoutError, match="another process is using the GPU"):
        timer.measure_alone(step)


@pytest.mark.parametrize(
    ("device", "taken", "kept"),
    [
        ("cuda", [(0.005, 0.001)], 0.005),
        ("cuda", [(0.078, 0.030), (0.005, 0.0)], 0.005),
        ("cuda", [(0.3, 0.1), (0.012, 0.07), (0.2, 0.1), (0.09, 0.08)], 0.012),
        ("cpu", [(0.078, 0.030)], 0.078),
    ],
)
def test_a_gpu_timing_whose_repeats_disagree_is_taken_again_a_few_times(monkeypatch, device, taken, kept):
    timings = [Timing(median, spread, 0.0, 0.0, 0.006, None) for median, spread in taken]
    monkeypatch.setattr(timer, "measure_alone", lambda step: timings.pop(0))
    assert timer.measure_steadily(SimpleNamespace(device=torch.device(device))).fwd_ms == kept
    assert not timings


def test_a_slow_reference_is_not_timed_on_larger_cases(machine):
    def case(rows):
        return parse_case(machine.op._spec, f"rows={rows},hidden=8,x+gain=fp32")

    machine.fill(cases=[case(60_000)])
    machine.fill(cases=[case(50), case(90_000)])
    timed = {(r.impl, dict(r.case.dims)["rows"]) for r in store.read(machine.settings.store, "scaled_tanh")}
    assert timed == {("torch", 50), ("torch", 60_000), ("flat", 50), ("flat", 60_000), ("flat", 90_000)}


@pytest.mark.parametrize(
    ("batch", "seq", "beyond"), [(1, 4096, True), (8, 512, True), (1, 512, False), (64, 64, False)]
)
def test_fewer_longer_sequences_count_as_larger(batch, seq, beyond):
    slow = replace(record("torch", 8, ms=100.0), case=Case.of({"batch": 4, "seq": 512}, {}, {}, False))
    assert is_too_slow(slow.case.resized(batch=batch, seq=seq), [slow]) == beyond
