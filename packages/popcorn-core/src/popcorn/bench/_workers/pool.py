"""Runs tasks in worker processes that share one device's memory. A crash or a hang costs one case."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from popcorn._records.record import Record
from popcorn.bench._workers.gpus import alone
from popcorn.bench._workers.process import Ended, Raised, Worker, wait
from popcorn.bench._workers.worker import BEGIN, RELEASE, RESULT, Task, answer, environment, set_up

_CONTEXT_BYTES = 2**30  # what a CUDA context and its libraries take outside PyTorch's allocator
_TASKS_IN_A_ROUND = 400
_POLL_SECONDS = 0.2


class WorkerError(RuntimeError):
    """A worker could not start, so no case is to blame."""


@dataclass(frozen=True)
class Result:
    """What became of one implementation of a task: its records, or how its process was lost."""

    task: Task
    impl: str
    records: Sequence[Record] = ()
    lost: tuple[str, str] | None = None  # status and detail


class _Worker(Worker):
    task: Task | None = None
    started: str | None = None  # the implementation that is running
    has_worked = False
    cached = 0.0  # the share of the device's memory that it still holds from its last task
    since = 0.0  # when it was last heard from or given a task

    @property
    def memory(self) -> float:
        return max(self.cached, self.task.memory if self.task else 0.0)

    def give(self, task: Task, device: torch.device, usable_memory: float) -> None:
        self.task, self.since = task, time.monotonic()
        self.send(answer, task, device, usable_memory)


class Pool:
    def __init__(
        self,
        device: torch.device,
        size: int,
        timeout: float,
        modules: Sequence[str] = (),
        setup: Callable[[], object] | None = None,
    ) -> None:
        usable = 1.0
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            size = max(1, min(size, free // (4 * _CONTEXT_BYTES)))
            usable = max(0.05, (free - size * _CONTEXT_BYTES) / total)
        self.size, self._timeout = size, timeout
        name, visible = alone(device)
        self._device, self._usable, self._setup = torch.device(name), usable, (modules, setup)
        self._environment = environment() | visible
        self._workers: list[_Worker] = []
        self._owners: dict[int, _Worker] = {}  # by series: the worker that has its kernels compiled

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers[:]:
            self._retire(worker)

    def grouped(self, tasks: Sequence[Task]) -> list[Task]:
        """Reorders tasks that take the whole device so that each worker does several in a row.

        A change of worker is slow, as the last one must free its memory. Tasks whose worker is gone come last, because
        they have to compile again.
        """

        def position(index: int) -> tuple[bool, int, int]:
            owner = self._owners.get(tasks[index].series)
            return owner is None, index // _TASKS_IN_A_ROUND, self._workers.index(owner) if owner else 0

        return [tasks[index] for index in sorted(range(len(tasks)), key=position)]

    def start(self, count: int) -> None:
        while len(self._workers) < min(count, self.size):
            self._workers.append(_Worker(set_up, self._device, *self._setup, environment=self._environment))

    def run(self, pending: list[Task], is_open: Callable[[], bool], grace: float) -> Iterator[Result | None]:
        """Work through `pending`, which the caller may add to. Yields None whenever a poll finds nothing.

        Once `is_open` is false nothing new starts, and running tasks have `grace` more seconds.
        """
        closed_at = None
        while (pending and closed_at is None) or any(worker.task for worker in self._workers):
            if closed_at is None and not is_open():
                closed_at = time.monotonic()
            if closed_at is None:
                self._assign(pending)
            elif time.monotonic() > closed_at + grace:
                for worker in [w for w in self._workers if w.task]:
                    self._retire(worker)
                return
            answered = wait(self._workers, _POLL_SECONDS)
            for worker in self._workers:
                if worker not in answered and worker.task and time.monotonic() > worker.since + self._timeout:
                    worker.end("timeout", f"no answer within {self._timeout:g} s")
            for worker in answered:
                yield from self._receive(pending, worker)
            if not answered:
                yield None

    def _assign(self, pending: list[Task]) -> None:
        self.start(1 if pending and pending[0].memory == 1 else len(pending))
        idle = [worker for worker in self._workers if worker.ready and not worker.task]
        most_memory = 2.0  # lowered once a task waits for memory, so that smaller ones don't starve it
        index = 0
        while idle and index < len(pending):
            task = pending[index]
            owner = self._owners.get(task.series, idle[0])
            if owner in idle and task.memory < most_memory:
                if task.memory + sum(w.memory for w in self._workers if w is not owner) <= 1 + 1e-9:
                    self._owners[task.series] = owner
                    idle.remove(owner)
                    owner.give(pending.pop(index), self._device, self._usable)
                    continue
                most_memory = min(most_memory, max(task.memory / 4, 1.01 / (2 * self.size)))
                for worker in [w for w in idle if w.cached and w is not owner]:
                    idle.remove(worker)
                    worker.give(RELEASE, self._device, self._usable)
            if task.memory == 1:  # tasks that take the whole device run strictly in order
                return
            index += 1

    def _receive(self, pending: list[Task], worker: _Worker) -> Iterator[Result]:
        try:
            kind, content = worker.receive()
        except Raised as error:  # in the harness, since graders turn a kernel's exceptions into records
            yield from self._lose(pending, worker, Ended("closed", str(error)))
            return
        except Ended as ended:
            yield from self._lose(pending, worker, ended)
            return
        worker.since = time.monotonic()
        if kind == BEGIN:
            worker.started, worker.has_worked = content, True
        elif kind == RESULT and worker.task:
            task, worker.started = worker.task, None
            worker.task = _after_first(task)
            yield Result(task, task.impls[0], content)
        else:
            worker.task, worker.cached = None, content

    def _lose(self, pending: list[Task], worker: _Worker, ended: Ended) -> Iterator[Result]:
        self._retire(worker)
        task = worker.task
        # A worker that fails before its first kernel would be replaced for ever.
        if not worker.ready or (task and task.impls and not worker.has_worked):
            raise WorkerError(f"a worker could not start: {ended}")
        if task and worker.started:
            yield Result(task, worker.started, lost=(ended.status, str(ended)))
            task = _after_first(task)
        if task and task.impls:
            pending.insert(0, task)

    def _retire(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        self._owners = {series: owner for series, owner in self._owners.items() if owner is not worker}
        worker.close()


def _after_first(task: Task) -> Task:
    return replace(task, impls=task.impls[1:], passes=task.passes[1:])
