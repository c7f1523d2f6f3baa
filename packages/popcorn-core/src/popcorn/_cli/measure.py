"""`popcorn bench run` and `popcorn bench fill`."""

import argparse
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from popcorn._cli.common import (
    UsageError,
    check_backends,
    command,
    find_device,
    find_ops,
    positive,
    print_json,
    print_rows,
)
from popcorn._config import current_policy
from popcorn._dispatch.op import Op
from popcorn._records import store
from popcorn._records.record import FAILURES, REFERENCE, STATUSES, Record, stack_of
from popcorn._registry import load_failure, unavailable
from popcorn._text import table
from popcorn.bench._cases import parse_case
from popcorn.bench._grid import grid
from popcorn.bench._plan import Plan, plan, runnable
from popcorn.bench._run import TIMEOUT, Settings, execute, steps_of
from popcorn.bench._stores import known_records
from popcorn.spec._case import Case

_MOST_FINDINGS = 40


def add_to(commands: Any) -> None:
    for name, handler in (("run", run), ("fill", fill)):
        parser = command(commands, name, handler)
        parser.add_argument("ops", nargs="*", metavar="OP", help="all of them by default")
        parser.add_argument("--backend", action="append", default=[], metavar="NAME", help="only this one; may repeat")
        parser.add_argument("--device", metavar="D", help="the GPU by default, if there is one")
        parser.add_argument("--case", action="append", default=[], help="this case instead of the grid; may repeat")
        parser.add_argument("--depth", type=int, choices=range(1, 6), help="how many tiers of the grid")
        parser.add_argument("--limit", type=positive(int), metavar="N", help="at most N cases")
        parser.add_argument("--budget", type=positive(float), default=math.inf, metavar="SECONDS", help="stop by then")
        parser.add_argument("--timeout", type=positive(float), default=TIMEOUT, metavar="SECONDS", help="for one case")
        parser.add_argument("--workers", type=positive(int), metavar="N", help="one for each core by default")
        parser.add_argument("--out", type=Path, metavar="DIR", help="write here instead of to the cache")


def run(options: argparse.Namespace) -> int:
    """Grade and time implementations, whatever is on record.

    It takes real models' shapes and the edges in the usual dtype. Exits with 1 if a kernel fails.
    """
    return _measure(options, options.depth or 2, resume=False)


def fill(options: argparse.Namespace) -> int:
    """Measure what is missing or stale in the whole grid, most valuable first.

    Exits with 1 if a kernel fails.
    """
    return _measure(options, options.depth or 5, resume=True)


def _cases(ops: Sequence[Op[Any]], texts: Sequence[str], kind: str, depth: int) -> dict[Op[Any], dict[Case, int]]:
    if not texts:
        return {op: {case: tier for case, tier in grid(op._spec, kind).items() if tier < depth} for op in ops}
    if len(ops) != 1:
        raise UsageError("--case belongs to one op; name exactly one")
    try:
        return {ops[0]: {parse_case(ops[0]._spec, text): 0 for text in texts}}
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None


def _require_usable(ops: Sequence[Op[Any]], backends: Sequence[str], kind: str) -> None:
    check_backends(backends, ops)
    for name in backends:
        named = [
            (op, i) for op in ops for i in op._router.implementations().values() if name in (i.name, i.backend.name)
        ]
        reasons = [unavailable(impl.backend, kind) or load_failure(op._spec, impl) for op, impl in named]
        if all(reasons):
            raise UsageError(f"{name} {reasons[0]}")


def execute_with_progress(todo: Plan, settings: Settings) -> list[Record]:
    try:
        store.require_writable(settings.store)
    except OSError as error:
        raise UsageError(f"cannot write to {settings.store} ({error}); set POPCORN_CACHE_DIR elsewhere") from None
    with tqdm(total=steps_of(todo), desc="grading, then timing", unit="step", disable=None, leave=False) as bar:
        return execute(todo, settings, bar.update)


def _measure(options: argparse.Namespace, depth: int, resume: bool) -> int:
    ops, device = find_ops(options.ops), find_device(options.device)
    _require_usable(ops, options.backend, device.type)
    if not options.ops and options.backend != [REFERENCE]:  # a reference alone has nothing to be ranked against
        ops = [op for op in ops if len(runnable(op, device.type, options.backend)) > 1]
    target = options.out or store.local_store(current_policy().cache_dir)
    known = known_records([op.__name__ for op in ops], [target]) if resume else []
    todo = plan(_cases(ops, options.case, device.type, depth), stack_of(device), options.backend, known)
    if options.limit:
        kept = {(item.op.__name__, item.case) for item in todo.items[: options.limit]}
        todo = Plan(todo.items[: options.limit], [r for r in todo.refusals if (r.op, r.case) in kept])
    settings = Settings(device, target, options.budget, options.timeout, options.workers, options.modules)
    records = execute_with_progress(todo, settings)
    _report(records, target, options.json)
    return int(any(record.status in FAILURES for record in records))


def _report(records: Sequence[Record], target: Path, as_json: bool) -> None:
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    findings: dict[tuple[str, ...], Record] = {}
    for record in records:
        counts[record.op, record.impl].update([record.status, *["timed"] * bool(record.timing)])
        if record.status not in ("pass", "unsupported"):
            findings.setdefault((record.op, record.impl, record.detail.partition(":")[0][:24]), record)
    shown = [status for status in STATUSES if status in ("pass", "fail") or any(c[status] for c in counts.values())]
    rows = [{"op": op, "backend": impl, **{s: c[s] for s in (*shown, "timed")}} for (op, impl), c in counts.items()]
    examples = [
        {"op": r.op, "backend": r.impl, "status": r.status, "detail": r.detail, "reproduce": _reproduction(r)}
        for r in findings.values()
    ]
    if as_json:
        return print_json({"store": str(target), "results": rows, "findings": examples})
    if not rows:
        return print("Nothing to measure: every case has a record.")
    print_rows(rows)
    for example in examples[:_MOST_FINDINGS]:
        print(table([("{op} {backend} {status}: {detail}".format(**example),), (f"   {example['reproduce']}",)]))
    return print(f"\n{len(records)} records are in {target}; `popcorn bench view` shows them.")


def _reproduction(record: Record) -> str:
    case = shlex.quote(str(record.case.having()))
    return f"popcorn bench run {record.op} --backend {record.impl} --device {record.stack.kind} --case {case}"
