"""Starts processes that may crash or hang, says how they ended, and leaves none of them behind."""

import contextlib
import os
import pickle
import pkgutil
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, Literal, NoReturn, Protocol, Self, TypeVar

from popcorn._errors import one_line

START_SECONDS = 300.0
_POLL_SECONDS = 0.2  # a dead worker's own children may hold its socket open, so its exit status is polled too
_EXIT_SECONDS = 5.0  # for a process to exit once its socket has closed, or once it is killed
_HEADER_BYTES = 8
_FAULTS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGSYS", "SIGTRAP")
# Kills its process group when its input closes, which happens however the parent dies. A thread in the worker
# could not do that while a hung kernel holds the GIL.
_WATCHDOG = ["/bin/sh", "-c", "read _; kill -s KILL 0"]
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(int(sys.argv[1]))"

Cause = Literal["crash", "exit", "timeout", "killed", "unstarted", "closed"]
Function = Callable[..., Any] | str  # one at the top level of a module, or its name as "module:function"
_W = TypeVar("_W", bound="Worker")


class Ended(Exception):
    """A process can answer no more.

    `cause` is "crash" for a signal that its own code raised, "exit" if it exited, "timeout", "killed" for a signal
    from outside, "unstarted" if it never got ready, or "closed". `code` is its exit status, or minus the signal.
    """

    def __init__(self, cause: Cause, detail: str, code: int | None = None) -> None:
        super().__init__(detail)
        self.cause, self.code = cause, code

    @property
    def status(self) -> str:
        """The record status for the kernel that was running. A SIGKILL from outside is taken for the OOM killer's."""
        if self.cause == "killed" and self.code == -signal.SIGKILL:
            return "oom"
        return {"crash": "crash", "exit": "crash", "timeout": "hang"}.get(self.cause, "bench_error")


def ending_of(code: int | None) -> Ended:
    """From the exit status of a process that has stopped answering."""
    if code is None or code >= 0:
        return Ended("exit", "it closed its socket" if code is None else f"exit status {code}", code)
    is_fault = -code in [getattr(signal, name) for name in _FAULTS]
    return Ended("crash" if is_fault else "killed", signal.strsignal(-code) or f"exit status {code}", code)


class Raised(Exception):
    """A request raised an exception, whose traceback is this one's note. The worker takes further requests."""


class Handle(Protocol):
    """The part of `subprocess.Popen` that supervision needs."""

    def kill(self) -> None: ...
    def wait(self, timeout: float) -> int: ...


class Process:
    """A process in a group of its own, which is killed by `close`, by garbage collection and by this process's death.

    `spawn` gets the other end of `link`, the group to join and the file to print to. If it fails, `ended` says why.
    In a fork of this process, the object counts as closed and the real one is left alone.
    """

    def __init__(self, spawn: Callable[[socket.socket, int, IO[bytes] | None], Handle], capture: bool = True) -> None:
        self.ended: Ended | None = None
        self._log: IO[bytes] | None = None
        self._files, self._handles = contextlib.ExitStack(), list[Handle]()
        self._kill = weakref.finalize(self, _kill_group, self._handles, self._files)
        with _SPAWNING, self._closed_if_interrupted():
            _ALIVE.add(self)
            try:
                if capture:
                    self._log = tempfile.TemporaryFile()  # noqa: SIM115
                    weakref.finalize(self, self._log.close)
                self.link, theirs = map(self._files.enter_context, socket.socketpair())
                watchdog = subprocess.Popen(_WATCHDOG, bufsize=0, stdin=subprocess.PIPE, process_group=0)
                self._handles.append(watchdog)
                assert watchdog.stdin
                self._files.enter_context(watchdog.stdin)
                with theirs:
                    self._handles.append(spawn(theirs, watchdog.pid, self._log))
            except (OSError, ValueError) as error:
                self.end("unstarted", one_line(error))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.end("closed", "it was closed")

    def end(self, cause: Cause, detail: str, code: int | None = None) -> Ended:
        """Kills the group. The first reason that is given stands."""
        self.ended = self.ended or Ended(cause, detail, code)
        self._kill()
        return self.ended

    def exit_status(self, timeout: float) -> int | None:
        try:
            return self._handles[-1].wait(timeout)
        except subprocess.TimeoutExpired:
            return None

    def diagnose(self) -> Ended:
        """Why the other end of `link` is gone."""
        if self.ended:
            return self.ended
        ending = ending_of(self.exit_status(_EXIT_SECONDS))
        return self.end(ending.cause, str(ending), ending.code)

    def output(self, limit: int = 2000) -> str:
        """The last bytes that it has printed."""
        if not self._log:
            return ""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), min(limit, size), max(0, size - limit)).decode(errors="replace")

    @contextlib.contextmanager
    def _closed_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _kill_group(handles: Sequence[Any], files: contextlib.ExitStack) -> None:
    if handles:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(handles[0].pid, signal.SIGKILL)  # the watchdog's id cannot be reused until it is waited for
    for handle in handles:
        handle.kill()  # in case it is not in the group
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in a device driver
            handle.wait(_EXIT_SECONDS)
    files.close()


def _disown_all() -> None:
    """Runs in a fork, such as a DataLoader's worker, whose copy of a watchdog's input would keep that from closing."""
    _SPAWNING.release()
    for process in _ALIVE:
        process._kill.detach()
        process._files.close()
        process.close()


_ALIVE: weakref.WeakSet[Process] = weakref.WeakSet()
_SPAWNING = threading.Lock()  # keeps other threads from forking while a new process's pipes are half set up
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_SPAWNING.acquire, after_in_parent=_SPAWNING.release, after_in_child=_disown_all)


class Worker(Process):
    """A fresh Python with this one's `sys.path`, which calls functions on request. It never imports `__main__`.

    It is `ready` once it has called `setup(*arguments)`. `environment` changes this process's variables for it,
    and None removes one. Only `receive` and `wait` block. One thread at a time may use a worker.
    """

    def __init__(
        self,
        setup: Function = bool,
        *arguments: Any,
        environment: Mapping[str, str | None] | None = None,
        capture: bool = True,
    ) -> None:
        def spawn(link: socket.socket, group: int, log: IO[bytes] | None) -> Handle:
            path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
            variables = {**os.environ, **(environment or {})}
            return subprocess.Popen(
                [sys.executable or "", "-c", _BOOTSTRAP, str(link.fileno()), *path],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={name: value for name, value in variables.items() if value is not None},
                pass_fds=[link.fileno()],
                process_group=group,
            )

        self.ready, self._started_at = False, time.monotonic()
        self._unsent, self._unread, self._answers = bytearray(), bytearray(), deque[bytearray]()
        super().__init__(spawn, capture)
        self.send(setup, *arguments)

    def send(self, function: Function, *arguments: Any) -> None:
        """Queues a call. Its answer is what it returns; a generator function gives an answer for each item."""
        self._unsent += _framed((function, arguments))
        self._transfer()

    def receive(self, timeout: float | None = None) -> Any:
        """The next answer. Raises `Raised` or `Ended`; the worker is killed once `timeout` seconds have passed.

        The time that it takes to get ready doesn't count.
        """
        while not (self.ready or self.ended):
            wait([self], _POLL_SECONDS)
        if not wait([self], timeout):
            self.end("timeout", f"no answer within {timeout:g} s")
        if not self._answers:
            assert self.ended
            raise self.ended.with_traceback(None)
        return _opened(self._answers.popleft())

    def end(self, cause: Cause, detail: str, code: int | None = None) -> Ended:
        if cause == "closed":
            self._answers.clear()
        if code is not None and (last_line := self.output().strip().rpartition("\n")[2]):
            detail = f"{detail}: {last_line[:200]}"
        return super().end(cause if self.ready or cause == "closed" else "unstarted", detail, code)

    def _transfer(self) -> None:
        """Sends and reads as much as can be without blocking, and notices if the worker has ended."""
        if self.ended:
            return
        with self._closed_if_interrupted():
            is_gone = self.exit_status(0) is not None
            self.link.setblocking(False)
            with contextlib.suppress(BlockingIOError, ConnectionError):
                while self._unsent:
                    del self._unsent[: self.link.send(self._unsent)]
            with contextlib.suppress(BlockingIOError):
                with contextlib.suppress(ConnectionError):
                    while data := self.link.recv(2**18):
                        self._unread += data
                is_gone = True
            while len(self._unread) >= (end := _HEADER_BYTES + int.from_bytes(self._unread[:_HEADER_BYTES])):
                self._answers.append(self._unread[_HEADER_BYTES:end])
                del self._unread[:end]
            if self._answers and not self.ready:
                try:
                    _opened(self._answers.popleft())
                    self.ready = True
                except Raised as error:
                    self._answers.clear()
                    self.end("unstarted", str(error)).add_note(error.__notes__[0])
            if is_gone:
                self.diagnose()
            elif not self.ready and time.monotonic() > self._started_at + START_SECONDS:
                self.end("unstarted", f"it was not ready within {START_SECONDS:g} s")


def wait(workers: Sequence[_W], timeout: float | None) -> list[_W]:
    """Those whose `receive` would not block, or none after `timeout` seconds. An interrupt closes them all."""
    deadline = None if timeout is None else time.monotonic() + timeout
    with contextlib.ExitStack() as guards:
        for worker in workers:
            guards.enter_context(worker._closed_if_interrupted())
        while True:
            for worker in workers:
                worker._transfer()
            found = [worker for worker in workers if worker._answers or worker.ended]
            left = _POLL_SECONDS if deadline is None else deadline - time.monotonic()
            if found or left <= 0:
                return found
            with selectors.PollSelector() as selector:
                for worker in workers:
                    selector.register(worker.link, selectors.EVENT_READ | selectors.EVENT_WRITE * bool(worker._unsent))
                selector.select(min(left, _POLL_SECONDS))


def _framed(message: Any) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(_HEADER_BYTES) + data


def _opened(answer: bytearray) -> Any:
    value, trace = pickle.loads(answer)
    if trace:
        error = Raised(value)
        error.add_note(trace)
        raise error
    return value


def _serve(descriptor: int) -> NoReturn:
    os.set_inheritable(descriptor, False)
    del sys.argv[1:]
    link = socket.socket(fileno=descriptor)
    link.setblocking(True)  # whatever default timeout the parent has
    requests = link.makefile("rb")
    with contextlib.suppress(ConnectionError):
        while size := int.from_bytes(requests.read(_HEADER_BYTES)):
            for answer in _answers_to(requests.read(size)):
                sys.stdout.flush()
                link.sendall(answer)
    os._exit(0)  # without waiting for compilers' thread pools


def _answers_to(request: bytes) -> Iterator[bytes]:
    try:
        function, arguments = pickle.loads(request)
        found = (pkgutil.resolve_name(function) if isinstance(function, str) else function)(*arguments)
        for value in found if isinstance(found, types.GeneratorType) else [found]:
            yield _framed((value, ""))
    except Exception as error:  # raised again in the parent
        yield _framed((one_line(error), traceback.format_exc()))
