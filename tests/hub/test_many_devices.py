"""Several devices in one machine. Numbered CPU devices and made-up device lists stand in for GPUs."""

import os
import random
import sys
import threading
from dataclasses import replace

import pytest
import torch

from hub.evidence import CPU, record
from popcorn._cli.measure import every_device
from popcorn._records import store
from popcorn.bench import _fill
from popcorn.bench._workers import gpus as _gpus
from popcorn.bench._workers import pool as _pool
from popcorn.bench._workers import run as _run
from popcorn.bench._workers.run import Settings, execute
from popcorn.bench._workers.schedule import Item, Schedule

DEVICES = [torch.device("cpu", index) for index in range(3)]


@pytest.fixture
def triple(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACE", str(tmp_path))
    sys.modules.pop("hub.traced_kernels", None)
    from hub.traced_kernels import triple

    return triple


@pytest.mark.parametrize("seed", range(20))
def test_a_split_loses_nothing_keeps_each_series_whole_and_is_even(seed):
    rng = random.Random(seed)
    items = [Item(None, i, rng.randrange(12), True, ["a"] * rng.randint(1, 4)) for i in range(rng.randrange(60))]
    plan, count = Schedule(items, ["refusal"]), rng.randint(1, 8)
    parts = _gpus.split(plan, count)
    assert sorted((item for part in parts for item in part.items), key=lambda item: item.case) == items
    assert [refusal for part in parts for refusal in part.refusals] == ["refusal"]
    series = {item.series for item in items}
    assert sum(len({item.series for item in part.items}) for part in parts) == len(series)
    assert len(parts) == max(1, min(count, len(series)))
    loads = [sum(len(item.to_grade) for item in part.items) for part in parts]
    longest = max((sum(len(item.to_grade) for item in items if item.series == s) for s in series), default=0)
    assert max(loads) - min(loads) <= longest
    assert _gpus.split(plan, 1) == [plan]


def test_devices_share_the_work_and_none_times_while_another_grades(triple, tmp_path, monkeypatch):
    given, give, receive = [], _pool._Worker.give, _pool._Worker.receive

    def giving(worker, task, *arguments):
        given.append((worker, "time" if task.passes else "grade", task))
        give(worker, task, *arguments)

    def receiving(worker):
        kind, content = receive(worker)
        if kind == _pool.RESULT and not worker.task.passes:
            given.append((worker, "graded", None))
        return kind, content

    monkeypatch.setattr(_pool._Worker, "give", giving)
    monkeypatch.setattr(_pool._Worker, "receive", receiving)
    # Three series on two devices, so that one has half as much to grade.
    cases = [record("traced", 50, op="triple").case.resized(hidden=hidden) for hidden in (8, 16, 24)]
    settings = Settings(DEVICES[0], tmp_path / "out", workers=1, modules=["hub.traced_kernels"])
    records = _fill.fill_on(DEVICES[:2], _fill.Request([triple], [], 1, cases), settings, execute)
    assert sorted(str(r.case) for r in records if r.timing) == sorted(map(str, cases * 2))
    assert len(store.read(tmp_path / "out", "triple")) == len(records) == 6
    phases = [phase for _, phase, _ in given]
    assert set(phases[phases.index("time") :]) == {"time"}
    assert len({worker for worker, _, _ in given}) == 2


def test_when_one_device_fails_the_others_stop_and_save(triple, tmp_path, monkeypatch):
    started = threading.Event()

    def run(pool, tasks, is_open, grace):
        for task in tasks:
            if dict(task.case.dims)["rows"] == 1:
                started.wait()
                raise _pool.WorkerError("a worker could not start")
            yield _pool.Result(task, "traced", [record("traced", 2, op="triple")])
            started.set()
            while True:
                yield None

    monkeypatch.setattr(_run.Pool, "run", run)
    items = [Item(triple, record("traced", rows, op="triple").case, rows, True, ["traced"]) for rows in (1, 2)]
    with pytest.raises(_pool.WorkerError):
        execute(Schedule(items, []), Settings(DEVICES[0], tmp_path / "out", siblings=DEVICES[1:]))
    assert len(store.read(tmp_path / "out", "triple")) == 1


def test_each_model_of_device_measures_everything_within_its_share_of_the_budget(triple, tmp_path, monkeypatch):
    for module in (_gpus, _fill):
        monkeypatch.setattr(module, "stack_of", lambda device: replace(CPU, device=f"model {device.index % 2}"))
    rounds = []

    def note(plan, settings):
        rounds.append(([settings.device, *settings.siblings], [item.case for item in plan.items], settings.budget))
        return []

    _fill.fill_on(DEVICES, _fill.Request([triple], [], 1), Settings(DEVICES[0], tmp_path, budget=1e6), note)
    devices, cases, budgets = zip(*rounds, strict=True)
    assert devices == (DEVICES[::2], [DEVICES[1]])
    assert cases[0] == cases[1] != []
    assert budgets == pytest.approx((5e5, 1e6), rel=0.01)  # the first left its time unused


def test_fill_takes_the_free_gpus_and_a_worker_sees_only_its_own(monkeypatch, capsys):
    def memory(device):
        if device.index == 3:
            raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")
        return (20 if device.index == 1 else 79) * 2**30, 80 * 2**30

    for name, value in [("device_count", lambda: 4), ("is_available", lambda: True), ("current_device", lambda: 0)]:
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
    gpus = [torch.device("cuda", index) for index in range(4)]
    assert every_device(None) == every_device("cuda") == gpus[::2]
    assert "other jobs hold memory on the rest" in capsys.readouterr().err
    assert (every_device("cuda:1"), every_device("cpu")) == ([gpus[1]], [torch.device("cpu")])

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert _gpus.alone(gpus[2]) == ("cuda:0", {"CUDA_VISIBLE_DEVICES": "2"})
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "7,5,GPU-8f1c,0")
    assert _gpus.alone(gpus[2]) == ("cuda:0", {"CUDA_VISIBLE_DEVICES": "GPU-8f1c"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert (every_device(None), _gpus.alone(gpus[0])) == ([gpus[0]], ("cuda:0", {}))
