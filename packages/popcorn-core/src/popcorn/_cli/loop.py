"""`popcorn loop targets`, `try`, `status`, `profile` and `promote`."""

import argparse
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from popcorn._cli.common import (
    UsageError,
    command,
    discard,
    find_device,
    find_ops,
    positive,
    print_json,
    print_rows,
    require_usable,
    warn,
)
from popcorn._cli.measure import execute_with_progress, named_cases
from popcorn._config import current_policy
from popcorn._errors import one_line
from popcorn._loop import candidate, diagnosis, log, process, progress, promotion, sample
from popcorn._loop import targets as ranking
from popcorn._loop.child import Job
from popcorn._loop.experiment import NoVerdict, experiment
from popcorn._loop.verdict import KEEP, Result
from popcorn._plans.plan import Plan
from popcorn._records.record import FAILURES, INCONCLUSIVE, STATUSES
from popcorn._text import duration, printable, table
from popcorn.bench._grading.grader import status_of
from popcorn.bench._workers.run import TIMEOUT
from popcorn.kernels._op import Op
from popcorn.spec._case import Case

GROUP = "loop"

_CASES, _REPS, _TRY_TIMEOUT = 4, 5, 300.0
_MOST_FINDINGS, _MOST_KERNELS = 10, 12


def add_to(commands: Any) -> None:
    parser = command(commands, "targets", targets)
    parser.add_argument("--hardware", metavar="NAME", help="part of a device's name, such as H100")
    parser.add_argument("--top", type=positive(int), default=15, metavar="N", help="how many ops to show")
    parser.add_argument("--workload", type=Path, metavar="PLAN", help="rank by where this saved plan's time goes")

    parser = _candidate_command(commands, "try", attempt, _TRY_TIMEOUT)
    parser.add_argument("--tag", default="", metavar="T", help="a short name for this experiment")
    parser.add_argument("--note", default="", metavar="TEXT", help="what it changes, and why")
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--cases", type=positive(int), metavar="N", help=f"the size of the sample; {_CASES} by default")
    chosen.add_argument("--case", action="append", default=[], help="this case instead of a sample; may repeat")
    parser.add_argument("--reps", type=positive(int), default=_REPS, metavar="N", help="timings of each case")
    parser.add_argument("--vs", metavar="IMPL", help="also time this registered implementation")
    parser.add_argument("--forward-only", action="store_true", help="skip the backward pass")
    parser.add_argument("--log", type=Path, metavar="FILE", help="the op's log in the cache by default")

    parser = command(commands, "status", status)
    parser.add_argument("op", metavar="OP")
    parser.add_argument("--last", type=positive(int), default=10, metavar="N", help="how many entries to show")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the progress, as .png, .svg or .pdf")
    parser.add_argument("--log", type=Path, metavar="FILE", help="the op's log in the cache by default")

    parser = _candidate_command(commands, "profile", profile, _TRY_TIMEOUT)
    parser.add_argument("--case", help="the largest of the usual sample by default")
    parser.add_argument("--forward-only", action="store_true", help="skip the backward pass")

    parser = _candidate_command(commands, "promote", promote, TIMEOUT)
    parser.add_argument("--workers", type=positive(int), metavar="N", help="one for each core by default")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep the records here, and resume from them")


def _candidate_command(commands: Any, name: str, run: Callable[..., int], timeout: float) -> argparse.ArgumentParser:
    parser = command(commands, name, run)
    parser.add_argument("op", metavar="OP")
    parser.add_argument("--candidate", type=Path, metavar="FILE", help="impls/OP_tl.py or impls/OP_cu.py by default")
    parser.add_argument("--device", metavar="D", help="the GPU by default, if there is one")
    parser.add_argument("--timeout", type=positive(float), default=timeout, metavar="SECONDS", help="for one case")
    return parser


def _job(options: argparse.Namespace) -> tuple[Op[Any], Job]:
    (op,) = find_ops([options.op])
    try:
        path = candidate.find(op.__name__, options.candidate)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return op, Job(op.__name__, path, find_device(options.device), options.modules, options.timeout)


def _cases(op: Op[Any], job: Job, texts: Sequence[str], count: int, forward_only: bool) -> list[Case]:
    cases = named_cases([op], texts) or sample.sample(op._spec, job.device.type, count, not forward_only)
    if not cases:
        raise UsageError(f"{job.op}: its grid has no case for {job.device.type}; name one with --case")
    return sample.without_backward(cases) if forward_only else cases


def _log_path(options: argparse.Namespace) -> Path:
    return options.log or log.default_path(current_policy().cache_dir, options.op)


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def targets(options: argparse.Namespace) -> None:
    """Rank ops by how much a new kernel could gain.

    Ops with no records, a speed-up near 1 or few gradients come first.
    """
    try:
        workload = Plan.load(options.workload)._contents.choices if options.workload else None
        device, rows = ranking.targets(options.hardware, workload)
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from None
    rows = rows[: options.top]
    if options.json:
        return print_json([{**row, "device": device} for row in rows])
    if not rows:
        return print("The workload calls no op that is known here; --import adds your own.")
    shown = [{name.replace("_pct", "%"): value for name, value in row.items()} for row in rows]
    print(printable(f"On {device}:"))
    return print_rows(shown, x_best=_times, **{name: _percent for name in shown[0] if name.endswith("%")})


def attempt(options: argparse.Namespace) -> int:
    """Grade and time a candidate on a sample, and say whether to keep it.

    Exits with 0 for KEEP, 1 for REVERT and 2 if there is no verdict. A KEEP is never evidence.
    """
    process.start_server()
    op, job = _job(options)
    cases = _cases(op, job, options.case, options.cases or _CASES, options.forward_only)
    peer, path = options.vs and _peer(op, options.vs, job.device.type), _log_path(options)
    try:
        log.require_writable(path)
    except OSError as error:
        raise UsageError(f"cannot write to {path} ({error}); give another --log") from None
    try:
        entry = experiment(job, cases, options.reps, peer or None, path, options.tag, options.note)
    except NoVerdict as error:
        raise UsageError(f"{job.op}: no verdict, through no fault of the candidate's: {error}") from None
    try:
        print_json(log.as_json(entry)) if options.json else _print_entry(entry)
        sys.stdout.flush()
    # No error status: the verdict is logged, and a retry would be compared with it.
    except (OSError, UnicodeError) as error:
        discard(sys.stdout)
        warn(f"popcorn: cannot print the result ({error}); it is in {path}")
    return int(entry.verdict != KEEP)


def _peer(op: Op[Any], name: str, kind: str) -> str:
    require_usable([op], [name], kind)
    forms = [impl.name for impl in op._router.named(name)]
    if name not in forms and len(forms) > 1:
        raise UsageError(f"{op.__name__}: {name} has several forms; give --vs one of {', '.join(forms)}")
    return name if name in forms else forms[0]


def _result_row(result: Result, peer: str | None) -> list[str]:
    time = result.time
    times = [time.time_ms, time.forward_ms, time.backward_ms or None, time.host_ms or None] if time else [None] * 4
    share = 100 * result.floor_ms / time.time_ms if time and result.floor_ms else None
    return [result.status, *map(duration, times), _percent(share), *[duration(result.vs_ms)] * bool(peer), result.case]


def _quoted(output: str) -> str:
    return textwrap.indent("\n".join(map(printable, output.splitlines())), "    ")


def _print_entry(entry: log.Entry) -> None:
    heading = ["status", "time", "forward", "backward", "host", "limit%", *[entry.vs] * bool(entry.vs), "case"]
    print(table([heading, *(_result_row(result, entry.vs) for result in entry.cases)]))
    for detail, result in {result.detail: result for result in reversed(entry.cases) if result.detail}.items():
        print(printable(f"{result.status} on {result.case}: {detail}"))
        if result.output:
            print(_quoted(result.output))
    total = f"{duration(entry.total_ms)} in all; " * bool(entry.total_ms)
    if entry.total_ms and entry.vs_total_ms:
        total += f"{_times(entry.vs_total_ms / entry.total_ms)} the speed of {entry.vs}; "
    print(f"{entry.verdict}: {total}{entry.reason}")


def status(options: argparse.Namespace) -> None:
    """Show an op's experiments so far.

    The best time and the plot are of the runs that compare with the latest one.
    """
    path = _log_path(options)
    if path.is_dir():
        raise UsageError(f"{path} is a folder; give --log a file")
    entries = log.read(path, options.op)
    if not entries:  # check the name only then, so that a user's own op with a log needs no --import
        find_ops([options.op])
    if options.plot:
        _plot(entries, options)
    found = progress.summary(entries, options.last)
    if options.json:
        return print_json({"op": options.op, "log": str(path), **found})
    if not entries:
        return print(f"No experiments are in {path}; `popcorn loop try {options.op}` makes one.")
    best = f"{duration(found['best_ms'])} {found['best_tag'] or ''}"
    counts = [[name.replace("_", " "), found[name]] for name in ("experiments", "keeps", "revert_streak")]
    print(table([*counts, ["best kept", best]]), end="\n\n")
    return print_rows(found["recent"], total_ms=duration)


def _plot(entries: Sequence[log.Entry], options: argparse.Namespace) -> None:
    if not entries:
        raise UsageError(f"{options.op}: there is nothing to plot; `popcorn loop try {options.op}` comes first")
    try:
        progress.plot(entries, options.plot)
    except ImportError:
        raise UsageError("--plot needs matplotlib; run `pip install matplotlib`") from None
    except (ValueError, OSError) as error:
        raise UsageError(f"cannot draw to {options.plot}: {error}") from None


def profile(options: argparse.Namespace) -> int:
    """Say what limits a candidate: bandwidth, compute, launch or spills.

    It uses Nsight Compute where that works, and PyTorch's profiler elsewhere. Nothing is graded.
    """
    process.start_server()
    op, job = _job(options)
    case = _cases(op, job, [options.case] if options.case else [], _CASES, options.forward_only)[-1]
    try:
        found = diagnosis.profile(job, case)
    except (process.Lost, Exception) as error:  # raised by the candidate's code
        reason = error.detail if isinstance(error, process.Lost) else one_line(error)
        output = map(_quoted, filter(None, getattr(error, "__notes__", ())))
        raise UsageError("\n".join([f"{job.op}: {job.path} failed on {case}: {reason}", *output])) from None
    if options.json:
        print_json(found)
        return 0
    print(f"{job.op} takes {duration(found['device_ms'])} on {case}")
    if kernels := found["kernels"][:_MOST_KERNELS]:
        known = [name for name in kernels[0] if any(kernel[name] is not None for kernel in kernels)]
        rows = [{name: "-" if k[name] is None else k[name] for name in known} for k in kernels]
        print_rows(rows, kernel="{:.60}".format, time_ms=duration, bandwidth_pct=_percent, compute_pct=_percent)
    if found["note"]:
        print(printable(f"From PyTorch's profiler, as {found['note']}"))
    print(printable(f"Limited by {found['limit']}: {found['why']}"))
    return 0


def promote(options: argparse.Namespace) -> int:
    """Run a candidate on the whole grid.

    Exits with 0 if it passes, 1 if it fails or takes no case, and 2 if there is no verdict.
    """
    _, job = _job(options)
    try:
        impl = promotion.register(job.op, job.path)
    except Exception as error:  # raised by the candidate's code
        warn(f"popcorn: {job.op}: cannot load {job.path}: {one_line(error)}")
        return 1 if isinstance(error, ImportError) or status_of(error, job.device, blame=True) in FAILURES else 2
    try:
        records = promotion.whole_grid(job, impl, options.out, options.workers, execute_with_progress)
    except ValueError as error:
        raise UsageError(str(error)) from None
    promoted, counts = promotion.is_promoted(records), Counter(record.status for record in records)
    faults = [record for record in records if record.status in promotion.BARRING]
    findings = [{"status": r.status, "case": str(r.case.having()), "detail": r.detail} for r in faults]
    is_undecided = not any(counts[name] for name in FAILURES) and any(counts[name] for name in INCONCLUSIVE)
    exit_status = 0 if promoted else 2 if is_undecided else 1
    tally = {name: counts[name] for name in STATUSES}
    if options.json:
        print_json({"op": job.op, "backend": impl.name, "promoted": promoted, "counts": tally, "findings": findings})
        return exit_status
    print_rows([tally])
    for finding in findings[:_MOST_FINDINGS]:
        print(printable("{status} on {case}: {detail}".format(**finding)))
    if exit_status == 2:
        print("NO VERDICT: nothing failed, but some cases could not be measured; run the command again")
    elif not promoted:
        print(f"NOT PROMOTED: {len(faults)} findings" if faults else "NOT PROMOTED: no case passed")
    elif impl.name == candidate.NAME:
        print(f"PROMOTED. For calls to use it, register it, then run `popcorn bench fill {job.op}`.")
    else:
        step = "`popcorn bench merge` the --out folder" if options.out else f"run `popcorn bench fill {job.op}`"
        print(f"PROMOTED as {impl.name}. For calls to use it, {step}.")
    return exit_status
