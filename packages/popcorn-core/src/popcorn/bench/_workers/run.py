"""Runs a schedule: workers grade in parallel, and then take turns to time, each with the device to itself.

With several GPUs each has its own workers and part of the schedule, and none times until all have stopped compiling.
"""

import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from popcorn._records import store
from popcorn._records.record import Record, stack_of
from popcorn._registry import code_of
from popcorn.bench._timing.timer import BUSY
from popcorn.bench._workers.gpus import split
from popcorn.bench._workers.pool import Pool, Result
from popcorn.bench._workers.schedule import Item, Schedule
from popcorn.bench._workers.worker import Task
from popcorn.kernels._op import KERNELS

_SAVE_SECONDS = 10.0
_GRADING_BYTES_PER_ELEMENT = 64
_SECONDS_PER_WHOLE_TASK = 2.0
_SECONDS_PER_TIMING = 0.045  # reserved for each timing; the mean on an H100 is a little less
_MOST_WORKERS = 32
TIMEOUT = 900.0  # for one implementation on one case; a library may tune itself for minutes


@dataclass(frozen=True)
class Settings:
    device: torch.device
    store: Path
    budget: float = math.inf  # seconds
    timeout: float = TIMEOUT
    workers: int | None = None
    modules: Sequence[str] = ()  # that workers import, for users' own ops and implementations
    setup: Callable[[], object] | None = None  # that workers call after those imports
    siblings: Sequence[torch.device] = ()  # of the same model as `device`, to share the work; `workers` is for each


def default_workers(devices: int = 1) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // devices, _MOST_WORKERS))


class _Run:
    def __init__(self, schedule: Schedule, settings: Settings, pool: Pool, progress: Callable[[int], object]) -> None:
        self.settings, self.pool, self.progress = settings, pool, progress
        self.records = list(schedule.refusals)
        self._items = {(item.op.__name__, item.case): item for item in schedule.items}
        self._untimed = sum(len(item.to_time) for item in schedule.items)
        self._saved, self._saved_at = 0, time.monotonic()
        self.stopped = threading.Event()

    def save(self) -> None:
        store.append(self.settings.store, self.records[self._saved :])
        self._saved, self._saved_at = len(self.records), time.monotonic()

    def _results(
        self, tasks: list[Task], is_open: Callable[[], bool], grace: float
    ) -> Iterator[tuple[Result, list[Record]]]:
        for result in self.pool.run(tasks, lambda: is_open() and not self.stopped.is_set(), grace):
            if result:
                yield result, list(result.records) or [self._lost(result)]
            if time.monotonic() - self._saved_at > _SAVE_SECONDS:
                self.save()
            if self.stopped.is_set():
                return

    def _lost(self, result: Result) -> Record:
        router = KERNELS[result.task.op]._router
        code = code_of(router.spec, router.implementations()[result.impl])
        stack = stack_of(self.settings.device)
        assert result.lost
        return Record(result.task.op, result.impl, code, stack, result.task.case, *result.lost)

    def _memory_for(self, item: Item) -> float:
        """A first guess at the share of memory that grading needs. Too low a guess only costs a retry."""
        share = 1 / (2 * self.pool.size)
        if self.settings.device.type == "cuda":
            spec = item.op._spec
            needed = sum(spec.elements(spec.facts(item.case))) * _GRADING_BYTES_PER_ELEMENT
            total = torch.cuda.get_device_properties(self.settings.device).total_memory
            share = min(1.0, max(share, needed / (0.75 * total)))
        return share if share <= 0.5 else 1.0

    def grade(self, deadline: float) -> None:
        tasks = []
        for key, item in self._items.items():
            impls = item.op._router.implementations()
            if compiling := tuple(r.impl for r in item.to_time if not impls[r.impl].backend.portable):
                tasks.append(Task(*key, (), 1 / (2 * self.pool.size), item.series, rehearse=compiling))
            if item.earlier:  # the hazards are small, whatever the case is
                share = 1 / max(2, self.pool.size)
                tasks.append(Task(*key, tuple(item.to_grade), share, item.series, earlier=item.earlier))
            elif item.to_grade:
                tasks.append(Task(*key, tuple(item.to_grade), self._memory_for(item), item.series))
        # A task that needs the whole device would stall every other worker, so those run last, in turn.
        whole = [task for task in tasks if task.memory == 1]
        shared = [task for task in tasks if task.memory < 1]
        grace = min(20.0, self.settings.budget / 20)

        def has_time(later: list[Task]) -> bool:
            reserved = min(_SECONDS_PER_WHOLE_TASK * len(later), self.settings.budget / 5)
            return time.monotonic() + _SECONDS_PER_TIMING * self._untimed + reserved + grace < deadline

        for queue, later in ((shared, whole), (whole, [])):
            if queue is whole:
                whole[:] = self.pool.grouped(whole)
            for result, records in self._results(queue, functools.partial(has_time, later), grace):
                task = result.task
                if records[0].status == "oom" and task.memory < 1:
                    larger = 1.0 if task.memory > 0.3 else min(0.5, 4 * task.memory)
                    _retry(whole if larger == 1 else shared, replace(task, impls=(result.impl,), memory=larger))
                    continue
                self.records += records
                item = self._items[task.op, task.case]
                if to_time := item.timed and records[0].status == "pass":
                    item.to_time.append(records[0])
                    self._untimed += 1
                self.progress(1 if to_time else 2)

    def time(self, deadline: float) -> None:
        tasks = [
            Task(*key, tuple(record.impl for record in item.to_time), 1.0, item.series, tuple(item.to_time))
            for key, item in self._items.items()
            if item.to_time
        ]

        def is_open() -> bool:
            return time.monotonic() < deadline and not (self.records and BUSY in self.records[-1].detail)

        for _, records in self._results(self.pool.grouped(tasks), is_open, 5.0):
            self.records += records
            self.progress(1)


def _retry(queue: list[Task], task: Task) -> None:
    """Implementations that ran out of memory on one case go again together, to share its float64 answers."""
    for index, other in enumerate(queue):
        if replace(other, impls=task.impls) == task:
            queue[index] = replace(other, impls=other.impls + task.impls)
            return
    queue.insert(len(queue) * (task.memory == 1), task)


def steps_of(schedule: Schedule) -> int:
    """The total that `execute` reports progress towards."""
    return sum(2 * len(item.to_grade) + len(item.to_time) for item in schedule.items)


def execute(
    schedule: Schedule, settings: Settings, progress: Callable[[int], object] = lambda steps: None
) -> list[Record]:
    """Returns the new records. They are saved as they come, so an interrupted run can be resumed."""
    deadline = time.monotonic() + settings.budget
    parts = split(schedule, 1 + len(settings.siblings))
    size = settings.workers or default_workers(len(parts))
    with contextlib.ExitStack() as cleanup:
        runs = []
        for part, device in zip(parts, (settings.device, *settings.siblings), strict=False):
            pool = cleanup.enter_context(Pool(device, size, settings.timeout, settings.modules, settings.setup))
            runs.append(_Run(part, replace(settings, device=device), pool, progress))
            cleanup.callback(runs[-1].save)
        for phase in (_Run.grade, _Run.time):
            _side_by_side(phase, runs, deadline)
    records = [record for run in runs for record in run.records]
    for op in {record.op for record in records}:
        store.compact(settings.store, op)
        KERNELS[op]._router.refresh()
    return store.distinct(records)


def _side_by_side(phase: Callable[[_Run, float], None], runs: Sequence[_Run], deadline: float) -> None:
    if len(runs) == 1:
        return phase(runs[0], deadline)
    with ThreadPoolExecutor(len(runs)) as threads:
        try:
            for finished in as_completed([threads.submit(phase, run, deadline) for run in runs]):
                finished.result()
        except BaseException:
            for run in runs:
                run.stopped.set()
            raise
    return None
