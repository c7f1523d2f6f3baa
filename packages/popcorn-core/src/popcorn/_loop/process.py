"""Starts the candidate's processes, and outlives their crashes and hangs."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import signal
import socket
import tempfile
from collections.abc import Generator, Iterator, Sequence
from dataclasses import astuple
from typing import Any

from popcorn._errors import one_line
from popcorn._loop.channel import Channel, new_window
from popcorn._loop.child import Job, serve
from popcorn.bench._grading.problem import Wrong
from popcorn.bench._workers.run import default_workers
from popcorn.spec._case import Case

_MOST_AT_ONCE = 8  # each holds a CUDA context
_OUTPUT_BYTES = 2000
# None of these may touch CUDA, which does not survive a fork. The first backward pass would import the second.
_PRELOADED = [serve.__module__, "torch.fx.experimental.symbolic_shapes"]


class Lost(BaseException):
    """The process can answer no more. It is no Exception, so that the harness doesn't take it for the kernel's."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status, self.detail = status, detail


def start_server() -> None:
    """Children are forked from a server that has imported torch. It does so while the caller carries on."""
    multiprocessing.forkserver.set_forkserver_preload(_PRELOADED)
    multiprocessing.forkserver.ensure_running()


class Child:
    def __init__(self, job: Job, case: Case) -> None:
        start_server()
        self.job, self.fingerprint = job, ""
        self._lost: Lost | None = None
        self._link, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=serve, args=(theirs, job, dict(os.environ)))
        with theirs, new_window() as window:
            self._process.start()
            socket.send_fds(self._link, [b"."], [window.fileno(), self._log.fileno()])
            self._channel = Channel(self._link, window.fileno(), job.device, job.timeout)
            self._channel.send(("load", astuple(case)))

    def await_loading(self) -> None:
        """A failure is raised by the first request."""
        try:
            self.fingerprint = str(self._reply())
        except Lost as lost:
            self._lost = lost
            self._kill()  # or a hang would keep the device busy while earlier cases are timed
        except Wrong as wrong:
            self._lost = Lost("fail", f"on import: {wrong}")
        except Exception as error:  # the candidate's own
            self._lost = Lost("oom" if isinstance(error, MemoryError) else "error", f"on import: {one_line(error)}")

    def ask(self, *request: Any) -> Any:
        """Raises Wrong, Lost, or the like of what the candidate raised."""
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
        base = MemoryError if status == "oom" else RuntimeError if is_runtime_error else Exception
        error = type(name, (base,), {})(message)
        raise Lost("crash", one_line(error)) if status == "crash" else error

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise Lost("hang", f"no answer within {self.job.timeout:g} s; --timeout allows more") from None
        except pickle.UnpicklingError as error:
            raise Lost("fail", f"tampered with the harness: {error}") from None
        except (EOFError, ConnectionError):
            self._process.join(5)
            code = self._process.exitcode or 0
            ending = (signal.strsignal(-code) if code < 0 else None) or f"exit status {code}"
            # Only the kernel sends SIGKILL unasked, and it does so when the machine runs out of memory.
            raise Lost("oom" if code == -signal.SIGKILL else "crash", f"its process ended: {ending}") from None

    def output(self) -> str:
        """The end of what it has printed."""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), _OUTPUT_BYTES, max(0, size - _OUTPUT_BYTES)).decode(errors="replace")

    def _kill(self) -> None:
        """End the process and any compiler that it started."""
        if self._link.fileno() < 0:
            return
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._link.close()

    def close(self) -> None:
        self._kill()
        self._log.close()


def children(job: Job, cases: Sequence[Case]) -> Generator[Child, None, None]:
    """One for each case, ended before the next is given. They start together, and are idle while one works."""
    at_once = min(default_workers(), _MOST_AT_ONCE)
    for done in range(0, len(cases), at_once):
        with contextlib.ExitStack() as stack:
            batch = [stack.enter_context(contextlib.closing(Child(job, case))) for case in cases[done : done + at_once]]
            for child in batch:
                child.await_loading()
            for child in batch:
                yield child
                child.close()
