"""Runs trials in other processes, so that a kernel's crash or hang ends nothing.

One worker imports PyTorch and never touches the device. It forks a process for each set of trials, so they compile
side by side, and their device memory is back with the job as soon as they end.
"""

import contextlib
import dataclasses
import gc
import importlib
import io
import linecache
import multiprocessing
import os
import pickle
import sys
import threading
import time
import types
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import torch

from popcorn._errors import one_line
from popcorn._registry import IMPLEMENTATIONS
from popcorn.bench._devices import isolated
from popcorn.bench._grading.grader import Outcome
from popcorn.bench._live.trials import Trials
from popcorn.bench._workers.process import Ended, Raised, Worker, ending_of
from popcorn.bench._workers.worker import shorten_autotuning
from popcorn.kernels._op import Op, add_op
from popcorn.plugin import Implementation
from popcorn.spec._contract import SPECS, Spec

_IDLE_SECONDS = 30.0  # after which the worker is ended
_lock = threading.Lock()
_worker: Worker | None = None
_timer: threading.Timer | None = None


class FirstRuns:
    """Starts at once. `timeout` is for each trial, and `at_once` limits the processes."""

    def __init__(self, jobs: Sequence[Trials], at_once: int, timeout: float) -> None:
        self._outcomes: list[list[Outcome]] = [[] for _ in jobs]
        sent = {}
        for index, job in enumerate(jobs):
            try:
                sent[index] = _pickled(job)
            except Exception as error:  # whatever the kernel's closure holds
                detail = f"it cannot be sent to another process for its first run ({one_line(error)})"
                self._outcomes[index] = [
                    Outcome("bench_error", f"{detail}; pass validate=True to grade it in this one")
                ]
        self._waiting, self._worker = set(sent), _take_worker() if sent else None
        if self._worker:
            notebook = {name: entry for name, entry in list(linecache.cache.items()) if _is_in_memory(name, entry)}
            place = dict(os.environ), os.getcwd(), sys.path, notebook, torch.are_deterministic_algorithms_enabled()
            self._worker.send(_run_all, sent, at_once, timeout, place)

    def __enter__(self) -> "FirstRuns":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._worker and self._waiting:
            self._worker.close()
        elif self._worker:
            _keep_worker(self._worker)

    def outcomes(self) -> list[list[Outcome]]:
        """For each job."""
        while self._worker and self._waiting:
            try:
                index, self._outcomes[index] = self._worker.receive()
            except (Ended, Raised) as error:
                for index in self._waiting:
                    self._outcomes[index] = [Outcome("bench_error", f"its first run's process failed: {error}")]
                break
            self._waiting.remove(index)
        return self._outcomes


def _take_worker() -> Worker:
    global _worker
    with _lock:
        worker, _worker = _worker, None
    # Compilers get no pools of their own, and the workers must not take themselves for ranks of the job.
    return worker if worker and not worker.ended else Worker(_preload, environment=_OWN_VARIABLES)


_OWN_VARIABLES: dict[str, str | None] = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "WORLD_SIZE": None,
    "POPCORN_MEASURE": "0",
}


def _keep_worker(worker: Worker) -> None:
    global _worker, _timer
    with _lock:
        if _timer:
            _timer.cancel()
        _worker, _timer = worker, threading.Timer(_IDLE_SECONDS, _end_worker)
        _timer.name, _timer.daemon = "popcorn-idle", True
        _timer.start()


def _end_worker() -> None:
    global _worker
    with _lock:
        worker, _worker = _worker, None
    if worker:
        worker.close()


def _is_in_memory(name: str, entry: tuple[Any, ...]) -> bool:
    """Triton reads a kernel's source, and a notebook's cells are in no file."""
    return len(entry) == 4 and entry[1] is None and not os.path.exists(name)


class _Pickler(cloudpickle.Pickler):
    """What the other process has too goes by name. Code from a script or a notebook goes whole."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.cleanup = contextlib.ExitStack()
        self._modules = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType | type) and (name := value.__module__) not in self._modules:
            self._modules.add(name)
            if name in sys.modules and not _is_importable(name):  # as when it was loaded from a path
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self.cleanup.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:  # such as `torch.ops`
            return importlib.import_module, (value.__name__,)
        if isinstance(value, Spec) and SPECS.get(value.name) is value:
            return _built_in, (value.name,)
        if isinstance(value, Implementation) and is_installed(value):
            return _installed, (value.op, value.name)
        if isinstance(value, Implementation):
            backend = dataclasses.replace(value.backend)
            return Implementation, (value.op, backend, value.function, value.limits, value.form)
        if isinstance(value, Op) and SPECS.get(value.__name__) is not value._spec:
            return add_op, (value._spec,)
        triton = sys.modules.get("triton")
        if triton and isinstance(value, triton.JITFunction):
            if _is_importable(value.fn.__module__) and "<locals>" not in value.fn.__qualname__:
                return _jit_function, (value.fn.__module__, value.fn.__name__)
            return _jitted, (value.fn, value.do_not_specialize, value.do_not_specialize_on_alignment)
        return super().reducer_override(value)


def is_installed(impl: Implementation) -> bool:
    """Whether a plugin declares it, so that every process has it as this one does."""
    return impl in impl.backend._implementations


def _built_in(op: str) -> Spec:
    return SPECS[op]


def _installed(op: str, name: str) -> Implementation:
    return IMPLEMENTATIONS[op][name]


def _jit_function(module: str, name: str) -> Any:
    found = getattr(importlib.import_module(module), name)
    while not isinstance(found, sys.modules["triton"].JITFunction):  # under an autotuner or heuristics
        found = found.fn
    return found


def _jitted(fn: Any, values: Any, alignments: Any) -> Any:
    import triton

    return triton.jit(fn, do_not_specialize=values, do_not_specialize_on_alignment=alignments)


def _is_importable(module: str) -> bool:
    top = module.partition(".")[0]
    return top != "__main__" and any(finder.find_spec(top, None) for finder in sys.meta_path)


def _pickled(job: Trials) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    with pickler.cleanup:
        pickler.dump(job)
    return file.getvalue()


def _preload() -> None:
    """Whatever each fork would import. None of it may touch CUDA, which doesn't survive a fork."""
    import torch.fx.experimental.symbolic_shapes  # the first backward pass imports it

    torch.set_num_threads(1)
    shorten_autotuning()
    warnings.simplefilter("ignore")
    gc.freeze()


def _run_all(
    jobs: dict[int, bytes], at_once: int, timeout: float, place: tuple[Any, ...]
) -> Iterator[tuple[int, list[Outcome]]]:
    running: dict[Any, tuple[int, Any, list[Outcome]]] = {}
    deadlines: dict[Any, float] = {}
    while jobs or running:
        while jobs and len(running) < at_once:
            index = min(jobs)
            ours, theirs = multiprocessing.Pipe(duplex=False)
            process = multiprocessing.get_context("fork").Process(
                target=_run_one, args=(jobs.pop(index), place, theirs)
            )
            process.start()
            theirs.close()
            running[ours], deadlines[ours] = (index, process, []), time.monotonic() + timeout
        ready = wait(list(running), 0.2)
        for link, (index, process, outcomes) in list(running.items()):
            if link in ready:
                try:
                    if found := link.recv():
                        outcomes.append(found)
                        deadlines[link] = time.monotonic() + timeout
                        continue
                except EOFError:
                    process.join(5)
                    ended = ending_of(process.exitcode)
                    outcomes.append(Outcome(ended.status, f"on its first run, its process ended: {ended}"))
            elif time.monotonic() < deadlines[link]:
                continue
            else:
                outcomes.append(Outcome("hang", f"no answer within {timeout:g} s"))
            process.kill()
            process.join(10)
            link.close()
            del running[link]
            yield index, outcomes


def _run_one(job: bytes, place: tuple[Any, ...], parent: Connection) -> None:
    try:
        variables, folder, sys.path[:], notebook, deterministic = place
        os.environ.clear()
        os.environ.update({name: value for name, value in (variables | _OWN_VARIABLES).items() if value is not None})
        os.chdir(folder)
        linecache.cache.update(notebook)
        importlib.invalidate_caches()
        if deterministic:
            torch.use_deterministic_algorithms(True, warn_only=True)
        trials: Trials = pickle.loads(job)
        with isolated(trials.meta.device):
            # A device may refuse a second process. That must show before the kernel can be blamed for it.
            torch.zeros(1, device=trials.meta.device)
            for outcome in trials.run():
                parent.send(outcome)
    except (Exception, KeyboardInterrupt) as error:  # `run` turns the kernel's own errors into outcomes
        parent.send(Outcome("bench_error", f"its first run did not finish: {one_line(error)}"))
    parent.send(None)
    os._exit(0)
