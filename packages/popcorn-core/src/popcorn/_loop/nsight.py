"""Counters for each kernel of one call, from Nsight Compute."""

import contextlib
import csv
import importlib
import os
import shutil
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import IO, Any

import torch

from popcorn._loop import candidate
from popcorn._loop.child import Job
from popcorn._loop.fresh import repeat
from popcorn._registry import runner
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.text import parse_case
from popcorn.bench._devices import isolated
from popcorn.bench._timing.timer import Step
from popcorn.bench._workers.process import Handle, Process
from popcorn.kernels._op import KERNELS
from popcorn.spec._case import Case

_NANOSECONDS = "gpu__time_duration.sum"
_BANDWIDTH = "dram__throughput.avg.pct_of_peak_sustained_elapsed"
_COMPUTE = "sm__throughput.avg.pct_of_peak_sustained_elapsed"
_REGISTERS = "launch__registers_per_thread"
_LOCAL_STORES = "l1tex__t_sectors_pipe_lsu_mem_local_op_st.sum"
_METRICS = (_NANOSECONDS, _BANDWIDTH, _COMPUTE, _REGISTERS, _LOCAL_STORES)
_MOST_LAUNCHES = 200  # ncu runs each several times, and saves and restores the device's memory in between


class Unavailable(Exception):
    """Why Nsight Compute gave no counters."""


def counters(job: Job, case: Case, launches: int) -> list[dict[str, Any]]:
    if launches > _MOST_LAUNCHES:
        raise Unavailable(f"ncu would take too long over {launches} launches")
    if not (program := shutil.which("ncu")):
        raise Unavailable("ncu is not on the PATH")
    options = ["--clock-control", "none", "--profile-from-start", "off", "--csv", "--print-units", "base"]
    target = [sys.executable, "-m", __name__, job.op, str(job.path), str(job.device), str(case), *job.modules]

    def spawn(_: socket.socket, group: int, log: IO[bytes] | None) -> Handle:
        return subprocess.Popen(
            [program, *options, "--metrics", ",".join(_METRICS), *target],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "LC_ALL": "C"},
            process_group=group,
        )

    with Process(spawn) as process:
        if process.ended:
            raise Unavailable(f"ncu could not start: {process.ended}")
        if process.exit_status(job.timeout) is None:
            raise Unavailable(f"ncu did not finish within {job.timeout:g} s")
    return parse(process.output(sys.maxsize))


def parse(report: str) -> list[dict[str, Any]]:
    """The report has a line for each metric of each launch, among ncu's messages and the program's own."""
    lines = report.splitlines()
    launches: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for row in csv.DictReader(line for line in lines if line.startswith('"')):
        with contextlib.suppress(KeyError, ValueError, AttributeError):
            value = float(row["Metric Value"].replace(",", ""))
            launches[row["Kernel Name"]][row["ID"]][row["Metric Name"]] = value
    whole = {name: [m for m in found.values() if m.keys() >= {*_METRICS}] for name, found in launches.items()}
    if rows := [_row(name, found) for name, found in whole.items() if found]:
        return rows
    reason = next((line for line in lines if "ERROR" in line), lines[-1] if lines else "it printed nothing")
    raise Unavailable(f"ncu measured no kernel: {reason[:200]}")


def _row(name: str, launches: list[dict[str, float]]) -> dict[str, Any]:
    longest = max(launches, key=lambda launch: launch[_NANOSECONDS])
    return {
        "kernel": name,
        "launches": len(launches),
        "time_ms": sum(launch[_NANOSECONDS] for launch in launches) / 1e6,
        "registers": int(longest[_REGISTERS]),
        "spills": longest[_LOCAL_STORES] > 0,
        "bandwidth_pct": longest[_BANDWIDTH],
        "compute_pct": longest[_COMPUTE],
    }


def _call_under_the_profiler(name: str, path: str, device: str, text: str, *modules: str) -> None:
    for module in modules:
        importlib.import_module(module)
    op, place = KERNELS[name], torch.device(device)
    spec, case = op._spec, parse_case(op._spec, text)
    with isolated(place):
        step = Step(spec, runner(spec, candidate.load(op, Path(path))), draw(spec, case, place), case.grad)
        repeat(step, 2)
        torch.cuda.profiler.start()
        repeat(step, 1)
        torch.cuda.profiler.stop()


if __name__ == "__main__":
    _call_under_the_profiler(*sys.argv[1:])
