"""`popcorn bench status`, `popcorn bench view` and `popcorn bench merge`."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from popcorn._cli.common import UsageError, command, find_ops, print_json, print_rows, warn
from popcorn._config import current_policy
from popcorn._records import store
from popcorn._records.record import STATUSES, Record, Stack, stack_of
from popcorn._registry import default_device, why_not_among
from popcorn._text import duration, size
from popcorn.bench import _stores
from popcorn.bench._coverage import coverage, standings

GROUP = "bench"


def add_to(commands: Any) -> None:
    for name, handler in (("status", status), ("view", view)):
        parser = command(commands, name, handler)
        parser.add_argument("ops", nargs="*", metavar="OP")
        parser.add_argument("--backend", metavar="NAME")
        parser.add_argument("--device", metavar="D", help="a device type or part of a name, such as cuda or H100")
        if handler is view:
            parser.add_argument("--cases", action="store_true", help="a row for each record instead of a summary")
            parser.add_argument("--status", choices=STATUSES, help="only these records, a row for each")
    parser = command(commands, "merge", merge)
    parser.add_argument("sources", nargs="+", type=Path, metavar="STORE")
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--out", type=Path, metavar="DIR", help="the cache by default")
    target.add_argument("--ship", action="store_true", help="write into the backends' packages")


def status(options: argparse.Namespace) -> None:
    """Show how much of each grid is measured, for each backend, on this machine and the devices on record.

    A "limited" case passed, but failed a hazard that only some calls meet, such as strided input.
    """
    records = {op: _stores.known_records([op.__name__]) for op in find_ops(options.ops)}
    stacks = dict.fromkeys([stack_of(default_device()), *(r.stack for own in records.values() for r in own)])
    devices = _on(options.device, stacks)
    _show([row for op, own in records.items() for row in coverage(op, own, devices)], options)


def view(options: argparse.Namespace) -> None:
    """Show the shipped and local records.

    "fastest" counts the cases that a backend wins, and "speedup" is the geometric mean over the reference.
    """
    records = _stores.known_records([op.__name__ for op in find_ops(options.ops)])
    devices = set(_on(options.device, dict.fromkeys(record.stack for record in records)))
    records = [record for record in records if record.stack in devices]
    if options.cases or options.status:
        return _show([_detail(r) for r in records if options.status in (None, r.status)], options)
    return _show(list(standings(records)), options)


def _on(device: str | None, stacks: Collection[Stack]) -> list[Stack]:
    wanted = (device or "").lower().partition(":")[0]
    found = [stack for stack in stacks if wanted == stack.kind or wanted in stack.device.lower()]
    if stacks and not found:
        known = sorted({f"{stack.device!r} ({stack.kind})" for stack in stacks})
        warn(f"No device matches {device!r}; choose from {', '.join(known)}.")
    return found


def _show(rows: Sequence[dict[str, Any]], options: argparse.Namespace) -> None:
    impls = [*(row["backend"] for row in rows), *(name for op in find_ops([]) for name in op._router.implementations())]
    names = {name for impl in impls for name in (impl, impl.partition(":")[0])}
    if options.backend not in (None, *names):
        raise UsageError(why_not_among(options.backend, names, "any op"))
    rows = [row for row in rows if options.backend in (None, row["backend"], row["backend"].partition(":")[0])]
    if options.json:
        print_json(rows)
    elif not rows:
        print("No records match; `popcorn bench run OP` makes some.")
    else:
        times = dict.fromkeys(("forward_ms", "backward_ms", "spread_ms", "host_ms"), duration)
        print_rows(rows, **times, peak_bytes=size, speedup=lambda ratio: f"{ratio:.2f}x" if ratio else "-")


def _detail(record: Record) -> dict[str, Any]:
    timing = record.timing
    return {
        "op": record.op,
        "device": record.stack.device,
        "case": str(record.case),
        "backend": record.impl,
        "status": record.status,
        "stale": _stores.is_stale(record),
        "forward_ms": timing and timing.fwd_ms,
        "backward_ms": timing.bwd_ms if timing and record.case.grad else None,
        "spread_ms": timing and timing.spread_ms,
        "host_ms": timing and timing.host_ms,
        "peak_bytes": timing and timing.peak_bytes,
        "detail": record.detail,
    }


def merge(options: argparse.Namespace) -> None:
    """Join record stores, such as those that `--out` wrote on other machines."""
    for source in options.sources:
        if not store.ops_in(source):
            raise UsageError(f"{source} holds no records; give the folder that has a subfolder for each op")
    target = options.out or store.local_store(current_policy().cache_dir)
    count = _stores.ship(options.sources) if options.ship else _stores.merge(options.sources, target)
    where = "the backends' packages" if options.ship else str(target)
    if options.json:
        print_json({"records": count, "store": where})
    else:
        print(f"Merged {count} records into {where}.")
