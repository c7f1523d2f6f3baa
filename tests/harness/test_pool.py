"""The pool's sharing of device memory, with stand-ins for the processes, and workers that cannot work."""

import random

import pytest
import torch

from popcorn.bench._workers import pool as _pool
from popcorn.bench._workers.worker import DONE, Task
from popcorn.spec._case import Case


@pytest.mark.parametrize("seed", range(10))
def test_every_task_runs_once_on_its_series_worker_within_the_devices_memory(seed, monkeypatch):
    rng, ran, homes = random.Random(seed), [], {}

    class Idler(_pool._Worker):
        ready = True

        def __init__(self, *arguments, environment):
            pass

        def send(self, function, task, *arguments):
            assert sum(worker.memory for worker in pool._workers) <= 1 + 1e-6
            if task.op:
                ran.append(task)
                assert homes.setdefault(task.series, self) is self

        def receive(self):
            return DONE, self.task.memory * rng.random()

    monkeypatch.setattr(_pool, "_Worker", Idler)
    monkeypatch.setattr(_pool, "wait", lambda workers, timeout: [rng.choice([w for w in workers if w.task])])
    pool = _pool.Pool(torch.device("cpu"), 8, timeout=60)
    for shares in ([1 / 16] * 6 + [0.25, 0.5], [1.0]):
        tasks = [Task(f"op{i}", Case((), ()), (), rng.choice(shares), rng.randrange(20)) for i in range(100)]
        ran.clear()
        assert list(pool.run(pool.grouped(tasks), lambda: True, 0)) == []
        assert sorted(ran, key=tasks.index) == tasks


def test_a_worker_that_dies_before_its_first_kernel_ends_the_run():
    task = Task("no_such_op", Case((), ()), ("torch",))
    with _pool.Pool(torch.device("cpu"), 1, timeout=60) as pool, pytest.raises(_pool.WorkerError, match="no_such_op"):
        list(pool.run([task], lambda: True, 0))
