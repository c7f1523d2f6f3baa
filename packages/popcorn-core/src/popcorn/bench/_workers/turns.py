"""Processes prepare jobs side by side, which is mostly compiling; then each in turn has the device to itself."""

import contextlib
import math
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

import torch

from popcorn._errors import one_line
from popcorn.bench._devices import isolated
from popcorn.bench._grading.grader import is_alive
from popcorn.bench._workers.run import TIMEOUT, default_workers
from popcorn.bench._workers.worker import shorten_autotuning

Job = TypeVar("Job")
Found = TypeVar("Found")
Prepare = Callable[[Job, torch.device], Callable[[], Iterable[Found]]]  # returns what to run in the job's turn

_TURN, _END = "turn", "end"
# On an H100, kernels that were timed just after a job of some GiB have been up to 15% slower.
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
    context, pending = multiprocessing.get_context("spawn"), list(jobs)
    held: dict[Connection, list[Job]] = {}
    processes: dict[Connection, BaseProcess] = {}
    deadlines: dict[Connection, float] = {}

    def start() -> Connection:
        ours, theirs = context.Pipe()
        processes[ours] = context.Process(target=_serve, args=(theirs, prepare, device), daemon=True)
        processes[ours].start()
        theirs.close()
        held[ours] = []
        return ours

    try:
        busy = [start() for _ in range(min(workers or default_workers(), len(jobs)))]
        while busy:
            ready = wait(busy, 0.5)
            for pipe in [pipe for pipe in busy if pipe in ready or deadlines.get(pipe, math.inf) < time.monotonic()]:
                busy.remove(pipe)
                reason = _receive_or_explain(pipe) if pipe in ready else f"it was not ready within {timeout:g} s"
                if reason:
                    processes[pipe].kill()
                    if not (lost := held.pop(pipe)):
                        raise RuntimeError("a worker could not start; its error is above")
                    yield Lost(lost.pop(), reason)
                    pending += lost
                    busy += [start()] if pending else []
                elif pending:
                    held[pipe].append(pending.pop(0))
                    pipe.send((held[pipe][-1],))
                    deadlines[pipe] = time.monotonic() + timeout
                    busy.append(pipe)
        for pipe, own in held.items():
            yield from _take_turn(pipe, own)
    finally:
        for process in processes.values():
            process.kill()


def _receive_or_explain(pipe: Connection) -> str | None:
    try:
        pipe.recv()
    except (EOFError, ConnectionError):
        return "its process died"
    return None


def _take_turn(pipe: Connection, jobs: Sequence[Job]) -> Iterator[Any]:
    for index, job in enumerate(jobs):
        try:
            pipe.send(_TURN)
            while (message := pipe.recv()) != _END:
                yield message[0]
        except (EOFError, ConnectionError):
            yield Lost(job, "its process died")
            yield from (Lost(later, "its process died in another job") for later in jobs[index + 1 :])
            return


def _serve(pipe: Connection, prepare: Prepare[Any, Any], device: torch.device) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    warnings.simplefilter("ignore")
    if device.type == "cuda":
        shorten_autotuning()
    prepared: list[tuple[Any, Any]] = []
    with isolated(device), contextlib.suppress(EOFError, KeyboardInterrupt):
        pipe.send(None)
        while (message := pipe.recv()) != _TURN:
            try:
                prepared.append((message[0], prepare(message[0], device)))
            except Exception:  # most likely memory, which others hold too; it gets another try in its turn
                prepared.append((message[0], None))
            _settle(device)
            pipe.send(None)
        for job, run in prepared:
            try:
                for found in (run or prepare(job, device))():
                    pipe.send((found,))
            except Exception as error:  # reported to the caller
                pipe.send((Lost(job, one_line(error)),))
            time.sleep(_settle(device) * _SECONDS_FOR_A_FREED_BYTE)
            pipe.send(_END)
            pipe.recv()


def _settle(device: torch.device) -> int:
    """Gives cached memory back, and returns how many bytes that was."""
    if not is_alive(device):
        os._exit(1)
    if device.type != "cuda":
        return 0
    before = torch.cuda.memory_reserved(device)
    torch.cuda.empty_cache()
    return before - torch.cuda.memory_reserved(device)
