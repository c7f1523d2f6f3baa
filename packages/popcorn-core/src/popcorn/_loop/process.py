"""The parent's side of a candidate's process, which is forked from a server so that each case starts quickly."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import socket
import subprocess
from collections.abc import Generator, Iterator, Sequence
from dataclasses import astuple
from typing import IO, Any

from popcorn._errors import one_line
from popcorn._loop.channel import Channel, new_window
from popcorn._loop.child import Job, serve
from popcorn.bench._grading.problem import Wrong
from popcorn.bench._workers.pool import WorkerError
from popcorn.bench._workers.process import START_SECONDS, Process
from popcorn.bench._workers.run import default_workers
from popcorn.spec._case import Case

_MOST_AT_ONCE = 8  # each holds a CUDA context
# Imported by the fork server, so they must not initialise CUDA. A first backward pass would import symbolic_shapes.
_PRELOADED = [serve.__module__, "torch.fx.experimental.symbolic_shapes"]


class Lost(BaseException):
    """Ends a case with this status. Not an Exception, which the grader would catch and record as the kernel's error."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status, self.detail = status, detail


def start_server() -> None:
    """Starts the fork server, which imports torch in the background."""
    multiprocessing.forkserver.set_forkserver_preload(_PRELOADED)
    multiprocessing.forkserver.ensure_running()


class _Fork:
    """Gives a process of the fork server the methods of `subprocess.Popen`."""

    def __init__(self, *arguments: Any) -> None:
        self._process = multiprocessing.get_context("forkserver").Process(target=serve, args=arguments)
        self._process.start()
        self.kill = self._process.kill

    def wait(self, timeout: float) -> int:
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("the candidate", timeout)
        return self._process.exitcode


class Child(Process):
    def __init__(self, job: Job, case: Case) -> None:
        def spawn(link: socket.socket, group: int, log: IO[bytes] | None) -> Any:
            assert log
            socket.send_fds(self.link, [b"."], [window.fileno(), log.fileno()])
            return _Fork(link, group, job, dict(os.environ))

        start_server()
        self.job, self.fingerprint = job, ""
        self._lost: Lost | None = None
        with new_window() as window:
            super().__init__(spawn)
            if self.ended:
                raise WorkerError(f"the candidate's process could not start: {self.ended}")
            self._channel = Channel(self.link, window.fileno(), job.device, START_SECONDS)
        with contextlib.suppress(ConnectionError):  # `await_loading` reports it
            self._channel.send(("import_modules",))
            self._channel.send(("load", astuple(case)))

    def await_loading(self) -> None:
        """The candidate's failure is raised by the first request."""
        try:
            self._reply()
        except Wrong:  # a module imported the candidate, and the guard objects again in the next reply
            pass
        except (Lost, Exception) as error:
            raise WorkerError(f"the candidate's process could not start: {error}\n{self.output()}".strip()) from None
        self._channel.seconds_left = self.job.timeout
        try:
            self.fingerprint = str(self._reply())
        except Lost as lost:
            self._lost = lost
            self.close()  # or a hang would keep the device busy while earlier cases are timed
        except Wrong as wrong:
            self._lost = Lost("fail", f"on import: {wrong}")
        except Exception as error:  # the candidate's own
            self._lost = Lost("error", f"on import: {one_line(error)}")

    def ask(self, *request: Any) -> Any:
        """Raises Wrong, Lost, or a copy of the candidate's exception."""
        if self._lost:
            raise self._lost
        with self._watching():
            self._channel.send(request)
        return self._reply()

    def _reply(self) -> Any:
        with self._watching():
            status, content = self._channel.receive()
        if status == "pass":
            return content
        if status == "fail":
            raise Wrong(content)
        name, message, is_runtime_error = content
        error = type(name, (RuntimeError if is_runtime_error else Exception,), {})(message)
        raise error if status == "error" else Lost(status, one_line(error))

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise Lost("hang", f"no answer within {self.job.timeout:g} s; --timeout allows more") from None
        except pickle.UnpicklingError as error:
            raise Lost("fail", f"tampered with the harness: {error}") from None
        except (EOFError, ConnectionError):
            ended = self.diagnose()
            raise Lost(ended.status, f"its process ended: {ended}") from None


def children(job: Job, cases: Sequence[Case]) -> Generator[Child, None, None]:
    """A child for each case, each closed before the next is yielded. They load in parallel, then wait idle."""
    at_once = min(default_workers(), _MOST_AT_ONCE)
    for done in range(0, len(cases), at_once):
        with contextlib.ExitStack() as stack:
            batch = [stack.enter_context(Child(job, case)) for case in cases[done : done + at_once]]
            for child in batch:
                child.await_loading()
            for child in batch:
                yield child
                child.close()
