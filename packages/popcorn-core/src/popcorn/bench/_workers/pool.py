"""Runs tasks in worker processes, and outlives their crashes and hangs."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from popcorn._records.record import Record
from popcorn.bench._workers.gpus import alone
from popcorn.bench._workers.worker import BEGIN, DONE, READY, RELEASE, RESULT, Task

_CONTEXT_BYTES = 2**30  # what a CUDA context and its libraries take outside PyTorch's allocator
_START_SECONDS = 300
_TASKS_IN_A_ROUND = 400
_GONE = "gone"
# Only the kernel sends SIGKILL unasked, and it does so when the machine runs out of memory.
# The other signals are a scheduler's, which sends them to every process of a job that it pre-empts.
_BLAMELESS = (("Killed", "oom"), ("Terminated", "bench_error"), ("User defined signal", "bench_error"))


class WorkerError(RuntimeError):
    """A worker could not start, so no case is to blame."""


@dataclass(frozen=True)
class Result:
    """What became of one implementation of a task: its records, or how its process was lost."""

    task: Task
    impl: str
    records: Sequence[Record] = ()
    lost: tuple[str, str] | None = None  # status and detail


@dataclass(frozen=True)
class _Launch:
    arguments: Sequence[str]
    environment: Mapping[str, str]


class _Worker:
    def __init__(self, launch: _Launch, inbox: "queue.Queue[tuple[_Worker, str, Any]]") -> None:
        self.task: Task | None = None
        self.started: str | None = None  # the implementation that is running
        self.ready = False
        self.has_worked = False
        self.cached = 0.0  # the share of memory that it still holds from its last task
        self.since = time.monotonic()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", "from popcorn.bench._workers.worker import main; main()", *launch.arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # Every core already has a worker, so compilers get no pools of their own.
            env={"TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ, **launch.environment},
            start_new_session=True,
        )
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()

    @property
    def memory(self) -> float:
        return max(self.cached, self.task.memory if self.task else 0.0)

    def _listen(self, inbox: "queue.Queue[tuple[_Worker, str, Any]]") -> None:
        assert self._process.stdout
        with contextlib.suppress(EOFError, pickle.UnpicklingError), self._process.stdout as replies:
            while True:
                kind, content = pickle.load(replies)
                inbox.put((self, kind, content))
        inbox.put((self, _GONE, None))

    def give(self, task: Task) -> None:
        assert self._process.stdin
        self.task, self.since = task, time.monotonic()
        with contextlib.suppress(BrokenPipeError):  # the listener reports it
            pickle.dump(task, self._process.stdin)
            self._process.stdin.flush()

    def stop(self) -> str:
        """End the process and any compiler it started. Returns how it ended."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL) if hasattr(os, "killpg") else self._process.kill()
        code = self._process.wait()
        with contextlib.suppress(BrokenPipeError), self._log, self._process.stdin or contextlib.nullcontext():
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
            lines = self._log.read().decode(errors="replace").strip().splitlines()
        ending = (signal.strsignal(-code) if code < 0 else None) or f"exit status {code}"
        return f"{ending}: {lines[-1][:200]}" if lines else ending


class Pool:
    def __init__(
        self,
        device: torch.device,
        size: int,
        timeout: float,
        modules: Sequence[str] = (),
    ) -> None:
        usable = 1.0
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            size = max(1, min(size, free // (4 * _CONTEXT_BYTES)))
            usable = max(0.05, (free - size * _CONTEXT_BYTES) / total)
        self.size, self._timeout = size, timeout
        name, visible = alone(device)
        self._launch = _Launch([name, str(usable), *modules], {**visible, "PYTHONPATH": os.pathsep.join(sys.path)})
        self._inbox: queue.Queue[tuple[_Worker, str, Any]] = queue.Queue()
        self._workers: list[_Worker] = []
        self._homes: dict[int, _Worker] = {}

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers[:]:
            self._retire(worker)

    def grouped(self, tasks: Sequence[Task]) -> list[Task]:
        """Tasks that take the whole device, roughly in order, but with few changes of worker: each frees memory.

        Those whose worker is gone come last, as they have to compile again.
        """

        def position(index: int) -> tuple[bool, int, int]:
            home = self._homes.get(tasks[index].series)
            return home is None, index // _TASKS_IN_A_ROUND, self._workers.index(home) if home else 0

        return [tasks[index] for index in sorted(range(len(tasks)), key=position)]

    def start(self, count: int) -> None:
        while len(self._workers) < min(count, self.size):
            self._workers.append(_Worker(self._launch, self._inbox))

    def run(self, pending: list[Task], is_open: Callable[[], bool], grace: float) -> Iterator[Result | None]:
        """Work through `pending`, which the caller may add to; None marks a quiet moment.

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
            try:
                message = self._inbox.get(timeout=0.5)
            except queue.Empty:
                yield None
            else:
                yield from self._receive(pending, *message)
            for worker in self._workers[:]:
                waited = time.monotonic() - worker.since
                if waited > (self._timeout if worker.ready else _START_SECONDS) and (worker.task or not worker.ready):
                    yield from self._lose(pending, worker, f"no answer within {waited:.0f} s")

    def _assign(self, pending: list[Task]) -> None:
        self.start(1 if pending and pending[0].memory == 1 else len(pending))
        idle = [worker for worker in self._workers if worker.ready and not worker.task]
        starved = 2.0  # once a task must wait for memory, only much smaller ones may pass it
        index = 0
        while idle and index < len(pending):
            task = pending[index]
            home = self._homes.get(task.series, idle[0])
            if home in idle and task.memory < starved:
                if task.memory + sum(w.memory for w in self._workers if w is not home) <= 1 + 1e-9:
                    self._homes[task.series] = home
                    idle.remove(home)
                    home.give(pending.pop(index))
                    continue
                starved = min(starved, max(task.memory / 4, 1.01 / (2 * self.size)))
                for worker in [w for w in idle if w.cached and w is not home]:
                    idle.remove(worker)
                    worker.give(RELEASE)
            if task.memory == 1:  # such tasks run strictly in order
                return
            index += 1

    def _receive(self, pending: list[Task], worker: _Worker, kind: str, content: Any) -> Iterator[Result]:
        if worker not in self._workers:
            return
        worker.since = time.monotonic()
        if kind == READY:
            worker.ready = True
        elif kind == BEGIN:
            worker.started, worker.has_worked = content, True
        elif kind == RESULT and worker.task:
            task, worker.started = worker.task, None
            worker.task = _after_first(task)
            yield Result(task, task.impls[0], content)
        elif kind == DONE:
            worker.task, worker.cached = None, content
        else:
            yield from self._lose(pending, worker, None)

    def _lose(self, pending: list[Task], worker: _Worker, silence: str | None) -> Iterator[Result]:
        ending, task = self._retire(worker), worker.task
        # One that fails before its first kernel would be replaced for ever.
        if not worker.ready or (task and task.impls and not worker.has_worked):
            raise WorkerError(f"a worker could not start: {silence or ending}")
        if task and worker.started:
            status = "hang" if silence else next((s for sign, s in _BLAMELESS if ending.startswith(sign)), "crash")
            yield Result(task, worker.started, lost=(status, silence or ending))
            task = _after_first(task)
        if task and task.impls:
            pending.insert(0, task)

    def _retire(self, worker: _Worker) -> str:
        self._workers.remove(worker)
        self._homes = {series: home for series, home in self._homes.items() if home is not worker}
        return worker.stop()


def _after_first(task: Task) -> Task:
    return replace(task, impls=task.impls[1:], passes=task.passes[1:])
