"""Processes prepare jobs side by side, which is mostly compiling; then each in turn has the device to itself."""

import contextlib
import multiprocessing.spawn
import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from popcorn._errors import one_line
from popcorn.bench._grading.grader import is_alive
from popcorn.bench._workers.process import Ended, Raised, Worker, wait
from popcorn.bench._workers.run import TIMEOUT, default_workers
from popcorn.bench._workers.worker import environment, set_up

Job = TypeVar("Job")
Found = TypeVar("Found")
Prepare = Callable[[Job, torch.device], Callable[[], Iterable[Found]]]  # returns what to run in the job's turn

_PREPARED: list[Any] = []  # in a worker: what each of its jobs will run, or None if preparing it failed
# The pause after a job. On an H100, kernels that were timed just after some GiB were freed were up to 15% slower.
_SECONDS_FOR_A_FREED_BYTE = 0.015 / 2**30


@dataclass(frozen=True)
class Lost(Generic[Job]):
    job: Job
    reason: str


def in_turns(
    jobs: Sequence[Job],
    prepare: Prepare[Job, Found],
    device: torch.device,
    workers: int | None = None,
    timeout: float = TIMEOUT,
) -> Iterator[Found | Lost[Job]]:
    """Yields what the jobs find, as they find it. Other processes must be able to import `prepare`.

    A job that takes more than `timeout` seconds to prepare is lost.
    """
    pending, held, deadlines = list(jobs), dict[Worker, list[Job]](), dict[Worker, float]()
    # A script may define `prepare` and its jobs' classes, so workers import it as multiprocessing's do.
    data = multiprocessing.spawn.get_preparation_data("worker")
    script = {key: value for key, value in data.items() if key.startswith(("init_main", "sys_argv"))}
    with contextlib.ExitStack() as stack:

        def start() -> Worker:
            worker = Worker(_set_up, script, pickle.dumps(prepare), device, environment=environment(), capture=False)
            held[stack.enter_context(worker)] = []
            worker.send(bool)  # a no-op, whose answer shows that the worker is ready for a job
            return worker

        busy = [start() for _ in range(min(workers or default_workers(), len(jobs)))]
        while busy:
            answered = wait(busy, 0.5)
            for worker in busy:
                if worker not in answered and held[worker] and time.monotonic() > deadlines[worker]:
                    worker.end("timeout", f"it was not ready within {timeout:g} s")
            for worker in answered:
                busy.remove(worker)
                try:
                    worker.receive()
                except (Ended, Raised) as error:
                    worker.close()
                    if not (lost := held.pop(worker)):
                        raise RuntimeError(f"a worker could not start: {error}") from error
                    yield Lost(lost.pop(), _reason(error))
                    pending += lost
                    busy += [start()] if pending else []
                    continue
                if pending:
                    held[worker].append(pending.pop(0))
                    worker.send(_prepare, prepare, held[worker][-1], device)
                    deadlines[worker] = time.monotonic() + timeout
                    busy.append(worker)
        for worker, own in held.items():
            yield from _take_turns(worker, own, prepare, device)
            worker.close()


def _reason(error: Ended | Raised) -> str:
    return f"its process ended: {error}" if isinstance(error, Ended) and error.cause != "timeout" else str(error)


def _take_turns(worker: Worker, jobs: Sequence[Job], prepare: Prepare[Job, Any], device: torch.device) -> Iterator[Any]:
    for index, job in enumerate(jobs):
        worker.send(_run, prepare, job, device)
        try:
            while found := worker.receive():
                yield found[0]
        except Raised as error:
            yield Lost(job, str(error))
        except Ended as ended:
            yield Lost(job, _reason(ended))
            yield from (Lost(later, "its process ended in another job") for later in jobs[index + 1 :])
            return


def _set_up(script: dict[str, Any], prepare: bytes, device: torch.device) -> None:
    multiprocessing.spawn.prepare(script)
    pickle.loads(prepare)  # imports its module now, so that no job's timeout pays for that
    set_up(device)


def _prepare(prepare: Prepare[Job, Any], job: Job, device: torch.device) -> None:
    try:
        _PREPARED.append(prepare(job, device))
    except Exception:  # most likely for lack of memory, which other workers hold too; it is tried again in its turn
        _PREPARED.append(None)
    _settle(device)


def _run(prepare: Prepare[Job, Any], job: Job, device: torch.device) -> Iterator[tuple[Any, ...]]:
    """Yields each finding in a tuple, and then an empty one."""
    try:
        for found in (_PREPARED.pop(0) or prepare(job, device))():
            yield (found,)
    except Exception as error:  # reported to the caller
        yield (Lost(job, one_line(error)),)
    time.sleep(_settle(device) * _SECONDS_FOR_A_FREED_BYTE)
    yield ()


def _settle(device: torch.device) -> int:
    """Gives cached memory back, and returns how many bytes that was."""
    if not is_alive(device):
        os._exit(1)
    if device.type != "cuda":
        return 0
    before = torch.cuda.memory_reserved(device)
    torch.cuda.empty_cache()
    return before - torch.cuda.memory_reserved(device)
