"""Times automatic dispatch beside each candidate, PyTorch eager and torch.compile, on shapes that have no record.

    python benchmarks/dispatch.py [OP ...] [--shapes N] [--seed N] [--device D] [--json FILE]

Processes compile side by side; then each in turn has the device to itself. Every function is timed twice: by the
harness (cold L2 cache, device and host time combined as dispatch ranks them), and by the clock over a loop of calls.
"""

import argparse
import contextlib
import functools
import json
import math
import multiprocessing
import os
import random
import statistics
import time
import warnings
from pathlib import Path
from typing import Any

import torch

import popcorn
from popcorn._text import duration, table
from popcorn.bench._devices import resolve_device
from popcorn.bench._grid import dtypes_for, modes, real_cases, template
from popcorn.bench._inputs import draw
from popcorn.bench._run import default_workers
from popcorn.bench._sizes import is_valid, shrink
from popcorn.bench._stores import known_records
from popcorn.bench._timing import Step, measure
from popcorn.bench._worker import shorten_autotuning
from popcorn.spec._binding import differentiable
from popcorn.spec._case import Case

OPS = [
    *("rms_norm", "add_rms_norm", "layer_norm", "swiglu", "softmax", "rope"),
    *("cross_entropy", "linear_cross_entropy", "attn", "gated_delta_rule"),
]
WIDTHS = ("hidden", "vocab")
# Eager has to fit as well, in the memory of one process among many.
MOST_WORK = {"linear_cross_entropy": 2**32, "attn": 2**28, "gated_delta_rule": 2**25}
COLUMNS = {
    "choice/best": ("cold", "choice", "best"),
    "auto/best": ("cold", "auto", "best"),
    "auto/best (loop)": ("loop", "auto", "best"),
    "eager/auto": ("cold", "torch", "auto"),
    "compile/auto": ("cold", "torch.compile", "auto"),
}
Job = tuple[str, Case]


def unseen_cases(name: str, kind: str, count: int, rng: random.Random) -> list[Case]:
    """Real shapes, spread from small to large, with their lengths and widths moved at random."""
    spec = popcorn.KERNELS[name]._spec
    recorded = {record.case.dims for record in known_records([name])}
    base = template(spec, spec.options[0], dtypes_for(kind)[0])
    real = sorted(real_cases(spec, base, kind), key=lambda case: spec.work(spec.facts(case)))
    cases: list[Case] = []
    while real and len(cases) < count:
        case = real[int((len(cases) + rng.random()) / count * len(real))]
        dims, stretch = dict(case.dims), 2 ** rng.uniform(-1, 1)
        moved = {dim: math.ceil(n * stretch) for dim, n in dims.items() if dim in spec.varying and dim != "batch"}
        moved |= {dim: 1 for dim in moved if dim == "seq" and dims[dim] == 1}  # a decode step stays one
        moved |= {"batch": rng.randint(1, dims["batch"] + 2)} if "batch" in dims else {}
        moved |= {dim: 64 * math.ceil(dims[dim] * 2 ** rng.uniform(-0.8, 0) / 64) for dim in WIDTHS if dim in dims}
        case = shrink(spec, case.resized(**moved), MOST_WORK.get(name, 2**28))
        if is_valid(spec, case) and case.dims not in recorded:
            cases.append(case)
    return [moded for case in cases for moded in modes(spec, case)]


def contenders(name: str, case: Case, device: torch.device) -> tuple[str, dict[str, Any]]:
    """What dispatch picks, and every function to time. A candidate that is known to be wrong is none."""
    op = popcorn.KERNELS[name]
    arguments = draw(op._spec, case, device)
    for tensor in differentiable(op._spec, arguments).values():
        tensor.requires_grad_(case.grad)
    op(**arguments)
    explanation = op.explain(**arguments).as_dict()
    barred = ("failed", "unavailable", "unsupported")
    names = [c["name"] for c in explanation["candidates"] if c["evidence"] not in barred]
    functions = {"auto": op, **{backend: functools.partial(op, backend=backend) for backend in names}}
    if name != "gated_delta_rule":  # the compiler would unroll the loop over tokens
        functions["torch.compile"] = torch.compile(op.reference, dynamic=False)
    return explanation["winner"], functions


def loop_ms(step: Step) -> float:
    wait = torch.cuda.synchronize if step.device.type == "cuda" else lambda: None

    def once(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        wait()
        return (time.perf_counter() - start) * 1e3 / calls

    with torch.set_grad_enabled(step.grad), torch.autograd.set_multithreading_enabled(False):
        calls = max(1, min(100, int(4 / once(1))))
        return min(once(calls) for _ in range(3))


def work(jobs: list[Job], device: torch.device, compiled: Any, turn: Any, results: Any) -> None:
    warnings.simplefilter("ignore")
    if device.type == "cuda":
        shorten_autotuning()
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    try:
        for name, case in jobs:
            spec = popcorn.KERNELS[name]._spec
            with contextlib.suppress(torch.OutOfMemoryError):  # it then compiles in its turn
                for fn in contenders(name, case, device)[1].values():
                    with contextlib.suppress(Exception):  # reported below
                        Step(spec, fn, draw(spec, case, device), case.grad)()
            torch.cuda.empty_cache()
    finally:
        compiled.wait()
    with turn:
        for name, case in jobs:
            spec, (winner, functions) = popcorn.KERNELS[name]._spec, contenders(name, case, device)
            row: dict[str, Any] = {
                "op": name,
                "case": str(case),
                "choice": winner,
                "cold": {},
                "loop": {},
                "errors": {},
            }
            # The first thing to be timed after other work meets a cold host, and takes up to twice as long.
            loop_ms(Step(spec, functions["auto"], draw(spec, case, device), case.grad))
            for label, fn in functions.items():
                try:
                    step = Step(spec, fn, draw(spec, case, device), case.grad)
                    row["cold"][label], row["loop"][label] = measure(step).cost_ms, loop_ms(step)
                except Exception as error:
                    row["errors"][label] = repr(error)[:200]
            results.append(row)
        torch.cuda.empty_cache()


def ratio(rows: list[dict[str, Any]], clock: str, above: str, below: str) -> float | None:
    """The geometric mean of one time over another. "choice" is the chosen candidate's, when it is forced."""
    ratios = []
    for row in rows:
        best = min(ms for label, ms in row[clock].items() if label not in ("auto", "torch.compile"))
        times = {**row[clock], "best": best, "choice": row[clock].get(row["choice"])}
        if times.get(above) and times.get(below):
            ratios.append(times[above] / times[below])
    return statistics.geometric_mean(ratios) if ratios else None


def report(rows: list[dict[str, Any]], ops: list[str]) -> None:
    for name in ops:
        own = [row for row in rows if row["op"] == name]
        labels = list(dict.fromkeys(["auto", *sorted({label for row in own for label in row["cold"]})]))
        body = [(row["case"], row["choice"], *(duration(row["cold"].get(label)) for label in labels)) for row in own]
        print(
            table([(name, "choice", *("eager" if label == "torch" else label for label in labels)), *body]), end="\n\n"
        )
    for row in rows:
        for label, error in row["errors"].items():
            print(f"{row['op']} {label} raised on {row['case']}: {error}")
    summary = [("op", "cases", *COLUMNS)]
    for name in [*ops, "all"]:
        own = [row for row in rows if name in (row["op"], "all")]
        ratios = [ratio(own, *column) for column in COLUMNS.values()]
        summary.append((name, str(len(own)), *(f"{value:.3f}" if value else "-" for value in ratios)))
    print(table(summary))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP")
    parser.add_argument("--shapes", type=int, default=4, help="for each op; each is timed with and without backward")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every time here")
    options = parser.parse_args()
    ops, device, rng = options.ops or OPS, resolve_device(options.device), random.Random(options.seed)
    jobs = [(name, case) for name in ops for case in unseen_cases(name, device.type, options.shapes, rng)]
    pairs = [jobs[i : i + 2] for i in range(0, len(jobs), 2)]  # both modes of a shape share their compiles
    count = min(default_workers(), len(pairs))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        results, shared = manager.list(), (context.Barrier(count), context.Lock())
        shares = [[job for pair in pairs[i::count] for job in pair] for i in range(count)]
        workers = [context.Process(target=work, args=(share, device, *shared, results)) for share in shares]
        for worker in workers:
            worker.start()
        while any(worker.is_alive() for worker in workers) and not any(worker.exitcode for worker in workers):
            time.sleep(0.2)
        for worker in workers:
            worker.kill()
        order = [(name, str(case)) for name, case in jobs]
        rows = sorted(results, key=lambda row: order.index((row["op"], row["case"])))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    report(rows, ops)
    if len(rows) < len(jobs):
        raise SystemExit(f"a process died, so only {len(rows)} of {len(jobs)} cases were timed")


if __name__ == "__main__":
    main()
