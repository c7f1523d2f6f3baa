"""The candidate's process. It serves the parent's requests, and never sees the reference's results."""

import contextlib
import gc
import importlib
import importlib.util
import multiprocessing
import os
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from popcorn import _compat
from popcorn._loop import candidate, fresh
from popcorn._loop.calls import Calls
from popcorn._loop.channel import Channel
from popcorn._loop.guard import Guard
from popcorn._loop.kernels import launched_by
from popcorn._registry import runner
from popcorn._runtime.replay import is_first_party
from popcorn.bench._devices import isolated
from popcorn.bench._grading.grader import Grader, is_alive, status_of
from popcorn.bench._grading.problem import Wrong
from popcorn.bench._grading.solution import Function
from popcorn.bench._timing.timer import measure
from popcorn.bench._workers.worker import shorten_autotuning
from popcorn.kernels._op import KERNELS
from popcorn.spec._case import Case


@dataclass(frozen=True)
class Job:
    op: str
    path: Path
    device: torch.device
    modules: Sequence[str]  # to import, for users' own ops and implementations
    timeout: float


class _Requests:
    """The parent calls these methods by name. A case arrives as a tuple of its fields."""

    def __init__(self, job: Job) -> None:
        self._job, self._device = job, job.device

    def import_modules(self) -> None:
        for module in self._job.modules:
            importlib.import_module(module)

    def load(self, case: Any) -> str:
        self._op = KERNELS[self._job.op]
        impl = candidate.load(self._op, self._job.path)
        self._spec, self._function = self._op._spec, runner(self._op._spec, impl)
        self._grader = Grader(self._spec, impl, self._device)
        self._calls = Calls(self._spec, self._function, self._device)
        # Only Popcorn's own kernels are run early. Others may autotune on their first call, which needs an idle device.
        if is_first_party(self._function) and self._grader.accepts(case := Case(*case)):
            self._precompile(case)
        return impl.fingerprint

    def _precompile(self, case: Case) -> None:
        """Compile and load the case's kernels while the other children do the same for theirs."""
        try:
            measure(fresh.FreshStep(self._spec, self._function, case, self._device, 0, (), 1))
        except Exception:  # it recurs in the trial, unless the other children's use of memory caused it
            if not is_alive(self._device):
                raise
        gc.collect()
        torch.cuda.empty_cache()

    def refusal(self, case: Any) -> str | None:
        return self._grader.refusal(Case(*case))

    def forward(self, *call: Any) -> Any:
        return self._calls.forward(*call)

    def backward(self, *call: Any) -> Any:
        return self._calls.backward(*call)

    def time(self, case: Any, reps: int, seed: int, trained: Sequence[int], keep: int, peer: str | None) -> Any:
        self._calls.forget()
        case = Case(*case)
        function = self._peer(peer, case) if peer else self._function
        self._step = fresh.FreshStep(self._spec, function, case, self._device, seed, trained, keep)
        found = fresh.rounds(self._step, reps)
        if self._device.type == "cuda":
            fresh.require_one_stream(self._step)
        return found

    def _peer(self, name: str, case: Case) -> Function:
        impl = self._op._router.implementations()[name]
        if refusal := Grader(self._spec, impl, self._device).refusal(case):
            raise ValueError(f"it {refusal}")
        if self._device.type == "cuda":
            shorten_autotuning()  # as the workers did that measured its records
        return runner(self._spec, impl)

    def sample(self) -> Any:
        return self._step.samples.pop()

    def repeat(self, count: int) -> None:
        fresh.repeat(self._step, count)

    def kernels(self) -> Any:
        return launched_by(self._step)


def _start_the_gpu(device: torch.device) -> None:
    """Does now, while the other children do the same, what the first launch would otherwise wait for."""
    # Triton's cache key is the hash of a library of several hundred megabytes.
    hashing = threading.Thread(target=lambda: importlib.util.find_spec("triton") and _compat.triton_key())
    hashing.start()
    torch.zeros(1, device=device)
    hashing.join()


def serve(link: socket.socket, group: int, job: Job, environment: Mapping[str, str]) -> NoReturn:
    gc.freeze()  # a full collection would copy every page of objects that this process shares with its server
    os.setpgid(0, group)
    window, log = socket.recv_fds(link, 1, 2)[1]
    for stream in (1, 2):
        os.dup2(log, stream)
    os.environ.clear()
    os.environ.update(environment)
    sys.dont_write_bytecode = True
    multiprocessing.set_start_method(
        "fork", force=True
    )  # under forkserver, a killed child's locks are reported as leaks
    warnings.simplefilter("ignore")
    if job.device.type == "cuda":
        _start_the_gpu(job.device)
    # Locals, so that the candidate cannot swap them by patching a module.
    channel, requests, check = Channel(link, window, job.device), _Requests(job), Guard(job.path).check
    with contextlib.suppress(EOFError, ConnectionError), isolated(job.device):
        while True:
            name, *arguments = channel.receive()
            reply: tuple[Any, ...]
            try:
                reply = "pass", getattr(requests, name)(*arguments)
                check()
            except Wrong as wrong:
                reply = "fail", str(wrong)
            except Exception as error:  # every failure becomes a status
                traceback.print_exc()
                is_bad_import = name == "load" and isinstance(error, ImportError)  # the edit's fault, not the machine's
                status = "error" if is_bad_import else status_of(error, job.device, blame=True)
                reply = status, (type(error).__name__, str(error), isinstance(error, RuntimeError))
            sys.stdout.flush()
            channel.send(reply)
    os._exit(0)
