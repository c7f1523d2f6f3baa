"""Grades automatic dispatch, and times it beside each candidate and the reference, on cases that have no record.

    python benchmarks/dispatch.py [OP ...] [--cases N] [--compile] [--paths] [--without NAME] [--seed N] [--json FILE]
    python benchmarks/dispatch.py --load FILE

Times are the harness's: a cold L2 cache, and device and host time combined as dispatch ranks them. Whatever comes
within twice the best time is timed in three rounds, and its least time counts.

`--paths` also calls each op through its `popcorn.nn` module, `torch.compile` and a CUDA graph, and lists the gaps to
the fastest peer, worst first. A peer is any candidate but Popcorn's own kernels. Under a graph the peer is captured
too, and under `torch.compile` it is the compiled reference, unless that loops over tokens.
"""

import argparse
import contextlib
import functools
import itertools
import json
import math
import random
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from call_paths import MODULES, ModuleStep, graphed
from contenders import COMPILED, compiled, loops_over_tokens

import popcorn
from popcorn._errors import one_line
from popcorn._records.record import REFERENCE
from popcorn._text import duration, table
from popcorn.bench._cases.grid import dtypes_for, grid, modes, real_cases, template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.sizes import is_valid, resize, shrink
from popcorn.bench._devices import resolve_device
from popcorn.bench._grading.problem import Problem, Wrong
from popcorn.bench._stores import known_records
from popcorn.bench._timing.timer import Step, measure
from popcorn.bench._workers.run import TIMEOUT
from popcorn.bench._workers.turns import Lost, in_turns
from popcorn.impls import FIRST_PARTY
from popcorn.spec._binding import differentiable
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

AUTO = "auto"
PLAIN, MODULE, GRAPH = "plain call", "popcorn.nn", "CUDA graph"
WIDTHS = ("hidden", "vocab")
MOST_WORK = 2**27  # the float64 reference has to fit, in the memory of one process among many
MOST_LOOPED_TOKENS = 512
ROUNDS, CLOSE = 3, 2.0  # one timing of the host has differed from the next by half
NOTICEABLE = 1.03  # a smaller gap is within the noise
BARRED = ("failed", "unavailable", "unsupported")
Row = dict[str, Any]


def unseen_cases(spec: Spec, kind: str, rng: random.Random) -> Iterator[Case]:
    """Real shapes with their lengths and widths moved at random, for training or for inference."""
    # With the whole grid left out, filling it changes none of these cases.
    recorded = {case.dims for case in (*grid(spec, kind), *(record.case for record in known_records([spec.name])))}
    real = real_cases(spec, template(spec, spec.options[0], dtypes_for(kind)[0]), kind)
    for _ in range(1000 if real else 0):
        case = rng.choice(real)
        dims, stretch = dict(case.dims), 2 ** rng.uniform(-1, 1)
        moved = {dim: math.ceil(n * stretch) for dim, n in dims.items() if dim in spec.varying and dim != "batch"}
        moved |= {dim: 1 for dim in moved if dim == "seq" and dims[dim] == 1}  # a decode step stays one
        moved |= {"seq": min(moved["seq"], rng.randint(256, MOST_LOOPED_TOKENS))} if loops_over_tokens(spec) else {}
        moved |= {"batch": rng.randint(1, dims["batch"] + 2)} if "batch" in dims else {}
        moved |= {dim: 64 * math.ceil(dims[dim] * 2 ** rng.uniform(-0.8, 0) / 64) for dim in WIDTHS if dim in dims}
        if is_valid(spec, case := resize(spec, case, moved)):
            case = shrink(spec, case, MOST_WORK)
            if case.dims not in recorded:
                recorded.add(case.dims)
                yield rng.choice(modes(spec, case))


def draw_cases(names: Sequence[str], kind: str, count: int, seed: int) -> list[tuple[str, Case]]:
    """The ops take turns, and each has its own random numbers."""
    streams = [
        zip(itertools.repeat(name), unseen_cases(popcorn.KERNELS[name]._spec, kind, random.Random(f"{name} {seed}")))
        for name in random.Random(seed).sample(names, len(names))
    ]
    turns = itertools.chain.from_iterable(itertools.zip_longest(*streams))
    return sorted(itertools.islice(filter(None, turns), count), key=lambda job: job[0])


def prepare(options: argparse.Namespace, job: tuple[str, Case], device: torch.device) -> Callable[[], Iterator[Row]]:
    name, case = job
    op = popcorn.KERNELS[name]
    spec, row = op._spec, {"op": name, "case": str(case), "wrong": None, "ms": {}, "errors": {}}
    try:
        Problem(spec, draw(spec, case, device), case.grad).attempt(op)
    except Wrong as wrong:
        row["wrong"] = str(wrong)
    arguments = draw(spec, case, device)
    for tensor in differentiable(spec, arguments).values():
        tensor.requires_grad_(case.grad)
    explanation = op.explain(**arguments).as_dict()
    row["choice"] = explanation["winner"]
    names = [candidate["name"] for candidate in explanation["candidates"] if candidate["evidence"] not in BARRED]
    names = [name for name in names if name == row["choice"] or not {name, name.partition(":")[0]} & {*options.without}]
    functions = {AUTO: op, **{backend: functools.partial(op, backend=backend) for backend in names}}
    functions |= {COMPILED: compiled(spec)} if options.compile and not loops_over_tokens(spec) else {}
    traced = compiled(spec, op) if options.paths else None
    for fn in filter(None, [*functions.values(), traced]):
        with contextlib.suppress(Exception):  # reported below
            Step(spec, fn, arguments, case.grad)()

    def timed() -> Iterator[Row]:
        values = draw(spec, case, device)
        ms, device_ms, contending = row["ms"], {}, list(functions)
        for _ in range(ROUNDS):
            for label in contending:
                try:
                    timing = measure(Step(spec, functions[label], values, case.grad))
                    ms[label], device_ms[label] = min(timing.cost_ms, ms.get(label, math.inf)), timing.device_ms
                except Exception as error:
                    row["errors"][label] = one_line(error)
            contending = [
                label for label in ms if label in (AUTO, row["choice"]) or ms[label] < CLOSE * min(ms.values())
            ]
        if traced and AUTO in ms and (peers := [label for label in ms if is_peer(label)]):
            time_paths(values, min(peers, key=ms.get), min(peers, key=device_ms.get))
        yield row

    def time_paths(values: dict[str, Any], peer: str, peer_on_device: str) -> None:
        """Gives the row, for each path, our time, its rival and the rival's time."""

        def step(fn: Callable[..., Any]) -> Step:
            return Step(spec, fn, values, case.grad)

        def least(path: str, make: Callable[[], Step | None]) -> float | None:
            try:
                return (made := make()) and min(measure(made).cost_ms for _ in range(ROUNDS))
            except Exception as error:
                row["errors"][path] = one_line(error)
                return None

        def replayed(label: str) -> float | None:
            return least(f"{GRAPH} of {label}", lambda: graphed(spec, step(functions[label]), values))

        ms, rival = row["ms"], COMPILED if COMPILED in row["ms"] else peer
        paths = {PLAIN: (ms[AUTO], peer, ms[peer])}
        paths[COMPILED] = least(f"{COMPILED} of the op", lambda: step(traced)), rival, ms[rival]
        if name in MODULES:
            paths[MODULE] = least(MODULE, lambda: ModuleStep(spec, values, case.grad)), peer, ms[peer]
        if device.type == "cuda":
            paths[GRAPH] = replayed(AUTO), peer_on_device, replayed(peer_on_device)
        row["paths"] = {path: found for path, found in paths.items() if all(found)}

    return timed


def is_peer(label: str) -> bool:
    return label not in (AUTO, COMPILED) and label.partition(":")[0] not in FIRST_PARTY


def best_of(row: Row, backend: str | None = None) -> float | None:
    """The least time of a candidate, or of one backend's."""
    times = {label: ms for label, ms in row["ms"].items() if backend or label not in (AUTO, COMPILED)}
    return min((ms for label, ms in times.items() if backend in (None, label.partition(":")[0])), default=None)


def summary(name: str, ratios: Iterable[float]) -> tuple[str, ...]:
    found = sorted(ratios)
    return name, str(len(found)), f"{statistics.geometric_mean(found):.3f}", f"{found[0]:.2f}", f"{found[-1]:.2f}"


def report(rows: list[Row]) -> None:
    body = [(r["op"], r["case"], r["choice"], min(r["ms"], key=lambda k: r["ms"][k] != best_of(r))) for r in rows]
    times = [map(duration, (r["ms"].get(AUTO), best_of(r), r["ms"].get(REFERENCE))) for r in rows]
    heading = ("op", "case", "choice", "best", "auto's time", "best's", "reference's")
    print(table([heading, *((*names, *ms) for names, ms in zip(body, times, strict=True))]), end="\n\n")
    for row in rows:
        for label, error in [*row["errors"].items(), *[(f"{AUTO} is WRONG", row["wrong"])] * bool(row["wrong"])]:
            print(f"{row['op']} on {row['case']}: {label}: {error}")
    timed = [row for row in rows if {AUTO, row["choice"]} <= row["ms"].keys()]
    lines = [
        summary("auto / best", (row["ms"][AUTO] / best_of(row) for row in timed)),
        summary("choice, when forced / best", (row["ms"][row["choice"]] / best_of(row) for row in timed)),
    ]
    for backend in sorted({label.partition(":")[0] for row in timed for label in row["ms"]} - {AUTO}):
        ratios = [ms / row["ms"][AUTO] for row in timed if (ms := best_of(row, backend))]
        lines.append(summary(f"{'reference' if backend == REFERENCE else backend} / auto", ratios))
    print(table([("times", "cases", "geometric mean", "least", "most"), *lines]))
    print(f"\nAutomatic dispatch was wrong on {sum(bool(row['wrong']) for row in rows)} of {len(rows)} cases.")


def report_paths(rows: list[Row]) -> None:
    gaps = [(ms / theirs, path, rival, ms, row) for row in rows for path, (ms, rival, theirs) in row["paths"].items()]
    lines = [("ours / peer", "path", "op", "case", "choice", "ours", "peer")]
    for gap, path, rival, ms, row in sorted(gaps, key=lambda found: -found[0]):
        if gap > NOTICEABLE:
            lines.append((f"{gap:.2f}", path, row["op"], row["case"], row["choice"], duration(ms), rival))
    paths = dict.fromkeys(path for _, path, *_ in gaps)
    means = [summary(path, (gap for gap, own, *_ in gaps if own == path)) for path in paths]
    print(f"\n{table(lines)}\n\n{table([('ours / peer', 'cases', 'geometric mean', 'least', 'most'), *means])}")


def run(options: argparse.Namespace) -> Iterator[Row]:
    device = resolve_device(options.device)
    jobs = draw_cases(options.ops or list(popcorn.KERNELS), device.type, options.cases, options.seed)
    for found in in_turns(jobs, functools.partial(prepare, options), device, options.workers, options.timeout):
        if isinstance(found, Lost):
            print(f"{found.job[0]} on {found.job[1]} was not timed: {found.reason}", file=sys.stderr)
        else:
            yield found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP")
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile of the reference")
    parser.add_argument("--paths", action="store_true", help="also time the other ways to call; implies --compile")
    parser.add_argument("--without", action="append", default=[], metavar="NAME", help="leave a candidate out")
    parser.add_argument("--workers", type=int, help="processes that compile")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device")
    parser.add_argument("--timeout", type=float, default=TIMEOUT, help="seconds for one job to compile and tune")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every time here")
    parser.add_argument("--load", type=Path, metavar="FILE", help="show what --json wrote, and time nothing")
    options = parser.parse_args()
    options.compile |= options.paths
    rows = json.loads(options.load.read_text()) if options.load else []
    for row in () if options.load else run(options):
        rows.append(row)
        if options.json:
            options.json.write_text(json.dumps(rows))
    report(sorted(rows, key=lambda row: row["op"]))
    if with_paths := [row for row in rows if "paths" in row]:
        report_paths(with_paths)
    if any(row["wrong"] for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
