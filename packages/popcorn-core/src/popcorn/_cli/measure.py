"""`popcorn bench run` and `popcorn bench fill`."""

import argparse
import math
import re
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from popcorn._cli.common import (
    UsageError,
    command,
    find_device,
    find_ops,
    import_options,
    positive,
    print_json,
    print_rows,
    require_usable,
    warn,
)
from popcorn._config import current_policy
from popcorn._records import store
from popcorn._records.record import FAILURES, REFERENCE, STATUSES, Record
from popcorn._text import table
from popcorn.bench import _fill
from popcorn.bench._cases.grid import TIERS
from popcorn.bench._cases.text import parse_case, reproduction
from popcorn.bench._timing.timer import BUSY
from popcorn.bench._workers.gpus import free_gpus
from popcorn.bench._workers.run import TIMEOUT, Settings, execute, steps_of
from popcorn.bench._workers.schedule import Schedule, runnable
from popcorn.kernels._op import Op
from popcorn.spec._case import DETERMINISTIC, Case

GROUP = "bench"

_MOST_FINDINGS = 40


def add_to(commands: Any) -> None:
    for name, handler, usual in (("run", run, "the GPU"), ("fill", fill, "every free GPU")):
        parser = command(commands, name, handler)
        add_work_options(parser)
        parser.add_argument("--device", metavar="D", help=f"{usual} by default, if there is one")
        parser.add_argument("--limit", type=positive(int), metavar="N", help="at most N cases")
        parser.add_argument("--budget", type=positive(float), default=math.inf, metavar="SECONDS", help="stop by then")
        parser.add_argument("--shard", type=_shard, default=(0, 1), metavar="I/N", help="only part I, from 0, of N")
        if handler is fill:
            parser.add_argument("--force", action="store_true", help="measure again what is on record")
            parser.add_argument("--regrade", action="store_true", help="only try new hazards on older passes")


def add_work_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="all of them by default")
    parser.add_argument("--backend", action="append", default=[], metavar="NAME", help="only this one; may repeat")
    parser.add_argument("--case", action="append", default=[], help="this case instead of the grid; may repeat")
    parser.add_argument("--depth", type=int, choices=range(TIERS + 1), help="the last tier of the grid to measure")
    parser.add_argument("--timeout", type=positive(float), default=TIMEOUT, metavar="SECONDS", help="for one case")
    parser.add_argument(
        "--workers", type=positive(int), metavar="N", help="for each GPU; by default they fill the cores"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="write here instead of to the cache")


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise argparse.ArgumentTypeError(f"write I/N with I from 0 to N-1, such as 0/4; got {text!r}")
    return int(found[1]), int(found[2])


def run(options: argparse.Namespace) -> int:
    """Grade and time implementations, whatever is on record.

    It takes real models' shapes and the edges in the usual dtype. Exits with 1 if a kernel fails.
    """
    return _measure_and_report(options, [find_device(options.device)], _depth(options, 2), resume=False)


def fill(options: argparse.Namespace) -> int:
    """Measure what is missing or stale in the whole grid, most valuable first.

    The tiers are the calls of patched models (0); real models' shapes; edges; index limits and the crossovers between
    backends; other dtypes; other options; and both of those. Exits with 1 if a kernel fails.
    """
    return _measure_and_report(options, every_device(options.device), _depth(options, TIERS), resume=not options.force)


def _depth(options: argparse.Namespace, usual: int) -> int:
    return usual if options.depth is None else options.depth


def _measure_and_report(options: argparse.Namespace, devices: Sequence[torch.device], depth: int, resume: bool) -> int:
    deadline = time.monotonic() + options.budget
    records = measured(options, devices, depth, resume)
    if not records and time.monotonic() > deadline:
        warn(f"Nothing was measured in {options.budget:g} seconds; raise --budget.")
        if not options.json:
            return 0
    return report(records, target_of(options), options.json, options.modules)


def named_cases(ops: Sequence[Op[Any]], texts: Sequence[str]) -> list[Case]:
    if texts and len(ops) != 1:
        raise UsageError("--case belongs to one op; name exactly one")
    try:
        return [parse_case(ops[0]._spec, text) for text in texts]
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None


def target_of(options: argparse.Namespace) -> Path:
    return options.out or store.local_store(current_policy().cache_dir)


def require_writable(target: Path) -> None:
    try:
        store.require_writable(target)
    except OSError as error:
        raise UsageError(f"cannot write to {target} ({error}); set POPCORN_CACHE_DIR elsewhere") from None


def execute_with_progress(todo: Schedule, settings: Settings) -> list[Record]:
    require_writable(settings.store)
    with tqdm(total=steps_of(todo), desc="grading, then timing", unit="step", disable=None, leave=False) as bar:
        return execute(todo, settings, bar.update)


def every_device(name: str | None) -> list[torch.device]:
    """The named device, or with no index in its name, every free GPU."""
    device, count = find_device(name), torch.cuda.device_count()
    if device.type != "cuda" or count == 1 or ":" in (name or ""):
        return [device]
    devices = free_gpus() or [device]
    left_out = "; other jobs hold memory on the rest" * (len(devices) < count)
    warn(f"Measuring on {', '.join(map(str, devices))}{left_out}.")
    return devices


def measured(
    options: argparse.Namespace,
    devices: Sequence[torch.device],
    depth: int,
    resume: bool,
    also_known: Sequence[Path] = (),
) -> list[Record]:
    ops, kind = find_ops(options.ops), devices[0].type
    require_usable(ops, options.backend, kind)
    if not options.ops and options.backend != [REFERENCE]:  # a reference alone has nothing to be ranked against
        ops = [op for op in ops if len(runnable(op, kind, options.backend)) > 1]
    cases = named_cases(ops, options.case)
    request = _fill.Request(ops, options.backend, depth, cases, resume, options.limit, options.shard, also_known)
    request = replace(request, regrade_only=getattr(options, "regrade", False))
    settings = Settings(
        devices[0], target_of(options), options.budget, options.timeout, options.workers, options.modules
    )
    return _fill.fill_on(devices, request, settings, execute_with_progress)


def report(records: Sequence[Record], target: Path, as_json: bool, modules: Sequence[str]) -> int:
    """Prints the outcome, and returns the exit status. The commands that it suggests import `modules`."""
    _print(records, target, as_json, import_options(modules))
    return int(any(_is_a_fault(record) for record in records))


def _is_a_fault(record: Record) -> bool:
    """Whether the record fails the command. Results that vary in their last bits are recorded, but don't."""
    return (record.status in FAILURES and DETERMINISTIC not in record.case.traits) or BUSY in record.detail


def _print(records: Sequence[Record], target: Path, as_json: bool, imports: str) -> None:
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    findings: dict[tuple[str, ...], Record] = {}
    for record in records:
        counts[record.op, record.impl].update([record.status, *["timed"] * bool(record.timing)])
        if record.status not in ("pass", "unsupported"):
            findings.setdefault((record.op, record.impl, record.detail.partition(":")[0][:24]), record)
    shown = [status for status in STATUSES if status in ("pass", "fail") or any(c[status] for c in counts.values())]
    rows = [{"op": op, "backend": impl, **{s: c[s] for s in (*shown, "timed")}} for (op, impl), c in counts.items()]
    examples = [
        {"op": r.op, "backend": r.impl, "status": r.status, "detail": r.detail, "reproduce": reproduction(r) + imports}
        for r in findings.values()
    ]
    if as_json:
        return print_json({"store": str(target), "results": rows, "findings": examples})
    if not rows:
        return print("Nothing to measure: every case has a record.")
    print_rows(rows)
    for example in examples[:_MOST_FINDINGS]:
        print(table([("{op} {backend} {status}: {detail}".format(**example),), (f"   {example['reproduce']}",)]))
    if target.absolute() == store.local_store(current_policy().cache_dir).absolute():
        step = f"`popcorn bench view{imports}` shows them"
    else:
        step = f"`popcorn bench merge {shlex.quote(str(target))}` puts them to use"
    return print(f"\n{len(records)} records are in {target}; {step}.")
