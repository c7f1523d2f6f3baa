"""Times Popcorn's recurrences and experts beside FlashQLA, cuDNN, mamba-ssm, SonicMoE, Liger and FLA, called directly.

    python benchmarks/libraries.py [OP ...] [--seed N] [--only TEXT] [--without [OP/]LIBRARY] [--json FILE]
    python benchmarks/libraries.py --load FILE ...

Times are the device's, forward and backward, in bfloat16 with a cold L2 cache. Each library that is installed gets its
best form, and tunes itself over all its configurations while it has the GPU to itself. A peer whose output or
gradients differ from ours is marked with "!" and left out of the ratios. `chunked` is timed for the ops where FLA has
no chunked form that passes on an H100. Compiled kernels and tuned choices stay in each library's own cache, so a run
that is split by op, or repeated, pays for them once.
"""

import contextlib
import functools
import importlib.util
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from comparison import OURS, Arguments, Job, Row, gpu, lead, load, means, parser_for, time_jobs
from compiling import without_tuning
from library_calls import LIBRARIES, Form
from library_workloads import FAMILY, OPS, Workload, arguments_of, workloads
from torch import Tensor

import popcorn
from popcorn._autograd import as_tuple
from popcorn._errors import one_line, unknown
from popcorn._records.record import stack_of
from popcorn._registry import limit_facts, runner, unsupported
from popcorn._text import duration, table
from popcorn.bench._cases.inputs import generator
from popcorn.bench._timing.timer import Step, measure
from popcorn.bench._workers.schedule import runnable
from popcorn.impls import FIRST_PARTY

FLA, CHUNKED = "fla", "chunked"
# Backends of the core that serve as peers, with their ops. ISSUES.md has FLA's failures; `stock` is torch's grouped_mm.
IN_THE_CORE = {CHUNKED: ("comba", "iplr_delta_rule", "gsa", "abc", "titans_linear"), "stock": ("moe",)}
PEERS = {name: ops for name, (_, ops) in LIBRARIES.items()} | IN_THE_CORE
AUTOTUNED = (FLA, "mamba_ssm", "liger_kernel")
UNPREPARED = (*IN_THE_CORE, "sonicmoe")  # SonicMoE has processes of its own that compile while it tunes
SKETCH = 32  # sums for each tensor
MOST_DIFFERENCE = 0.1  # in relative L2 norm; rounding to bfloat16 gives about 0.01


def forms(library: str, work: Workload, arguments: Arguments, device: torch.device) -> Iterator[tuple[str, Any]]:
    """The library's ways to make the call, as functions of all the op's arguments."""
    if library in LIBRARIES:
        for name, form in LIBRARIES[library][0](work, SimpleNamespace(**arguments)):
            yield name, functools.partial(_by_name, form, tuple(arguments))
        return
    spec, backends = work.spec, FIRST_PARTY if library == OURS else [library]
    facts = limit_facts(spec.facts(work.case), stack_of(device))
    for impl in runnable(popcorn.KERNELS[work.section], device.type, []):
        if impl.backend.name in backends and not unsupported(spec, impl, facts):
            yield impl.name, runner(spec, impl)


def _by_name(form: Form, names: tuple[str, ...], *values: Any) -> Any:
    return form(SimpleNamespace(**dict(zip(names, values, strict=True))))


def sketch(x: Tensor) -> list[float]:
    """Sums of the elements under fixed random signs. Two sketches differ by about the share that their tensors do."""
    x = x.detach().flatten()
    rng, sums = generator(x.device, "signs"), torch.zeros(SKETCH, device=x.device)
    for part in x.split(2**25):
        signed = part * torch.empty(len(part), device=x.device).bernoulli_(generator=rng).mul_(2).sub_(1)
        sums += torch.nn.functional.pad(signed, (0, -len(part) % SKETCH)).view(-1, SKETCH).sum(0)
    return sums.tolist()


def row_of(library: str, form: str, work: Workload, step: Step) -> Row:
    timing, result = measure(step), step.forward()
    row = {"work": repr(work), "library": library, "form": form, "peak": timing.peak_bytes}
    row |= {"forward_ms": timing.fwd_ms, "ms": timing.fwd_ms + timing.bwd_ms}
    found = [x for x in (*as_tuple(result), *step.backward(result)) if x is not None]
    return row | {"sketches": [sketch(x) for x in found]}


def prepare(job: Job, device: torch.device) -> Callable[[], Iterator[Row]]:
    library, works = job

    def steps() -> Iterator[tuple[Workload, str, Callable[[], Step]]]:
        for work in works:
            arguments = arguments_of(work, device)
            for name, run in forms(library, work, arguments, device):
                yield work, name, functools.partial(Step, work.spec, run, arguments, grad=True)

    def timed() -> Iterator[Row]:
        for work, name, step in steps():
            try:
                yield row_of(library, name, work, step())
            except Exception as error:
                yield {"failure": f"{library}, {name}, on {work.section}, {work.name}: {one_line(error)}"}

    if library not in UNPREPARED:
        with without_tuning() if library in AUTOTUNED else contextlib.nullcontext():
            for *_, step in steps():
                with contextlib.suppress(Exception):  # it is tried again, and reported, in its turn
                    step()()
    return timed


def jobs_for(works: list[Workload], without: Collection[str]) -> list[Job]:
    jobs = defaultdict(list)
    for library, ops in (PEERS | {OURS: OPS}).items():
        wanted = [
            work for work in works if work.section in ops and not {library, f"{work.section}/{library}"} & {*without}
        ]
        if wanted and library in LIBRARIES and not importlib.util.find_spec(library):
            print(f"{library} is not installed, so it is left out", file=sys.stderr)
            continue
        for work in wanted:
            jobs[library, work.kind].append(work)
    return [(library, tuple(alike)) for (library, _), alike in jobs.items()]


def difference(row: Row, ours: Row) -> float:
    """The largest, over the outputs and gradients. It is NaN if either has one."""
    if len(row["sketches"]) != len(ours["sketches"]):
        return torch.inf
    theirs, own = torch.tensor(row["sketches"]), torch.tensor(ours["sketches"])
    return ((theirs - own).norm(dim=1) / own.norm(dim=1).clamp_min(1e-30)).max().item()


def best_of(work: Workload, times: list[Row]) -> tuple[dict[str, Row], dict[str, Row]]:
    """Each library's fastest row that agrees with our fastest, and its fastest that doesn't."""
    rows = sorted((row for row in times if row["work"] == repr(work)), key=lambda row: -row["ms"])
    ours = next((row for row in reversed(rows) if row["library"] == OURS), None)
    right, wrong = {}, {}
    for row in rows:
        apart = difference(row, ours) if ours else 0.0
        (right if apart <= MOST_DIFFERENCE else wrong)[row["library"]] = row
        if not apart <= MOST_DIFFERENCE:
            where = f"{row['library']}, {row['form']}, on {work.section}, {work.name}"
            print(f"{where}: differs from ours by {apart:.2g}", file=sys.stderr)
    return right, wrong


def report_op(results: dict[Workload, tuple[dict[str, Row], dict[str, Row]]]) -> None:
    def cell(library: str, right: dict[str, Row], wrong: dict[str, Row]) -> str:
        if not (row := right.get(library) or wrong.get(library)):
            return "-"
        return f"{duration(row['ms'])} ({row['forward_ms'] / row['ms']:.0%})" + " !" * (library not in right)

    timed = {library for right, wrong in results.values() for library in right | wrong}
    libraries = [library for library in (OURS, *PEERS) if library in timed]
    lines = [(next(iter(results)).section, "sequences", "tokens", *libraries, "best peer/ours")]
    for work, (right, wrong) in results.items():
        ratio = f"{ahead:.2f}" if (ahead := lead(right, PEERS)) else "-"
        cells = (cell(library, right, wrong) for library in libraries)
        lines.append((work.name, str(len(work.lengths)), str(sum(work.lengths)), *cells, ratio))
    print(f"\n{table(lines)}")


def report(found: dict[str, Any]) -> None:
    print(f"{found['device']}, seed {found['seed']}; forward and backward, with the forward's share in brackets")
    leads: dict[tuple[str, str], list[float]] = {}
    for op in OPS:
        results = {work: best_of(work, found["times"]) for work in workloads(op, found["seed"], found["scale"])}
        if results := {work: rows for work, rows in results.items() if any(rows)}:
            report_op(results)
        for label, peers in ({FLA: [FLA], CHUNKED: [CHUNKED]} if op in FAMILY else {"the best": PEERS}).items():
            leads[op, label] = [ahead for right, _ in results.values() if (ahead := lead(right, peers))]
    passing = [leads[op, FLA] for op in FAMILY if leads[op, FLA] and op not in IN_THE_CORE[CHUNKED]]
    leads["the ops that FLA passes", f"{FLA}, op by op"] = [*map(statistics.geometric_mean, passing)]
    print(f"\n{means(leads)}")


def main() -> None:
    parser = parser_for(__doc__, timeout=900)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"of {', '.join(OPS)}; by default all")
    parser.add_argument(
        "--without", action="append", default=[], metavar="[OP/]LIBRARY", help=", ".join([*PEERS, OURS])
    )
    options = parser.parse_args()
    if options.load:
        return report(load(parser, options.load))
    parts = [name.rpartition("/") for name in options.without]
    for op in {*options.ops, *(op for op, _, _ in parts if op)} - {*OPS}:
        parser.error(unknown("op", op, OPS))
    for library in {library for *_, library in parts} - {*PEERS, OURS}:
        parser.error(unknown("library", library, [*PEERS, OURS]))
    works = [work for op in dict.fromkeys(options.ops or OPS) for work in workloads(op, options.seed, options.scale)]
    if not (works := [work for work in works if options.only in f"{work.section} {work.name}"]):
        parser.error(f"no workload has {options.only!r} in its op or name; try 'row' or 'packed'")
    os.environ["TRITON_CACHE_AUTOTUNING"] = "1"
    return report(time_jobs(jobs_for(works, options.without), prepare, gpu(parser, options), options))


if __name__ == "__main__":
    main()
