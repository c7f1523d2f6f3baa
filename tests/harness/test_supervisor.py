"""The supervisor of worker processes. Importing torch takes seconds, so most workers here get an empty `popcorn`."""

import os
import select
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest

import popcorn
from popcorn.bench._workers import process
from popcorn.bench._workers.process import Ended, Raised, Worker, wait

HOLLOW = f"""
import sys, types
for name in ("", "/bench"):
    module = sys.modules["popcorn" + name.replace("/", ".")] = types.ModuleType(name)
    module.__path__ = [{popcorn.__path__[0]!r} + name]
"""
# Holds the GIL for ever, and has a child. Both keep the named pipe open until they die.
HANG = """
import ctypes, os, subprocess
pipe = open({fifo!r}, "wb", 0)
subprocess.Popen(["sleep", "600"], stdout=pipe)
pipe.write(b".")
ctypes.PyDLL(None).sleep(600)
"""


@pytest.fixture
def hollow(monkeypatch):
    monkeypatch.setattr(process, "_BOOTSTRAP", HOLLOW + process._BOOTSTRAP)


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    descriptor = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)

    def read():
        assert select.select([descriptor], [], [], 60)[0]
        return os.read(descriptor, 1)

    yield HANG.format(fifo=str(tmp_path / "fifo")), read
    os.close(descriptor)


def test_answers_come_in_order_with_the_callers_path_and_environment(hollow, tmp_path, monkeypatch):
    (tmp_path / "counting.py").write_text("def upto(n):\n    print('noise')\n    yield from range(n)\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("REMOVED", "1")
    large = os.urandom(2**22)
    with Worker(time.sleep, 0.3, environment={"ADDED": "2", "REMOVED": None}) as worker:
        for request in [(bytes, large), (os.getenv, "ADDED"), (os.getenv, "REMOVED"), ("counting:upto", 2), (int, "x")]:
            worker.send(*request)
        worker.send(abs, -3)
        assert [worker.receive(60) for _ in range(5)] == [large, "2", None, 0, 1]
        with pytest.raises(Raised, match="ValueError"):
            worker.receive(60)
        assert (worker.receive(60), wait([worker], 0), worker.output()) == (3, [], "noise\n")
    with pytest.raises(Ended, match="closed"):
        worker.receive()


@pytest.mark.parametrize(
    ("call", "cause", "status"),
    [
        ((signal.raise_signal, signal.SIGSEGV), "crash", "crash"),
        ((exec, "import os, time\nos.fork() or time.sleep(600)\nos._exit(3)"), "exit", "crash"),
        ((signal.raise_signal, signal.SIGKILL), "killed", "oom"),
        ((signal.raise_signal, signal.SIGTERM), "killed", "bench_error"),
        ((time.sleep, 600), "timeout", "hang"),
    ],
)
def test_it_says_how_a_worker_ended_after_its_earlier_answers(hollow, call, cause, status):
    with Worker() as worker:
        worker.send(abs, -1)
        worker.send(*call)
        assert worker.receive(60) == 1
        with pytest.raises(Ended) as ended:
            worker.receive(0.1 if cause == "timeout" else 60)
    assert (ended.value.cause, ended.value.status) == (cause, status)


@pytest.mark.parametrize("fault", ["no python", "raises", "aborts", "hangs"])
def test_a_worker_that_cannot_start_blames_no_request(hollow, monkeypatch, fault):
    if fault == "no python":
        monkeypatch.setattr(sys, "executable", "/no/such/python")
    if fault == "hangs":
        monkeypatch.setattr(process, "START_SECONDS", 0.1)
    setup = {"raises": ("no_such_module:f",), "aborts": (os.abort,)}.get(fault, (time.sleep, 600))
    with Worker(*setup) as worker:
        worker.send(abs, -1)
        with pytest.raises(Ended) as ended:
            worker.receive(0)
    assert (ended.value.cause, ended.value.status) == ("unstarted", "bench_error")


@pytest.mark.parametrize("how", ["close", "drop", "interrupt"])
def test_the_whole_group_ends(hollow, fifo, how):
    hang, read = fifo
    worker = Worker()
    worker.send(exec, hang)
    assert read() == b"."
    if how == "close":
        worker.close()
    elif how == "drop":
        del worker
    else:
        previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        with pytest.raises(KeyboardInterrupt):
            worker.receive()
        signal.signal(signal.SIGUSR1, previous)
    assert read() == b""


def test_a_fork_of_the_parent_neither_ends_its_worker_nor_keeps_it_alive(fifo, tmp_path):
    hang, read = fifo
    script = f"""
    import os, signal
    from popcorn.bench._workers import process
    process._BOOTSTRAP = {HOLLOW!r} + process._BOOTSTRAP
    print("main ran", flush=True)
    worker = process.Worker(capture=False)
    if not os.fork():
        assert worker.ended.cause == "closed"
        worker.close()
        sys.exit()
    assert os.wait()[1] == 0
    worker.send(exec, {hang!r})
    if not os.fork():
        sys.stdin.read()
    else:
        signal.pause()
    """
    (tmp_path / "job.py").write_text(HOLLOW + textwrap.dedent(script))
    command = [sys.executable, tmp_path / "job.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        try:
            assert read() == b"."
        finally:
            job.kill()
        assert read() == b""
        assert job.communicate()[0] == b"main ran\n"
