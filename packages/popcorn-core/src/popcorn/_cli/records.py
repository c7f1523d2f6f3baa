"""`popcorn bench view` and `popcorn bench merge`."""

import argparse
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from popcorn._cli.common import UsageError, command, find_ops, print_json, print_rows
from popcorn._config import current_policy
from popcorn._errors import unknown
from popcorn._records import store
from popcorn._records.record import FAILURES, INCONCLUSIVE, REFERENCE, STATUSES, Record
from popcorn._text import duration, size
from popcorn.bench import _stores
from popcorn.bench._grid import grid


def add_to(commands: Any) -> None:
    parser = command(commands, "view", view)
    parser.add_argument("ops", nargs="*", metavar="OP")
    parser.add_argument("--backend", metavar="NAME")
    parser.add_argument("--device", metavar="D", help="a device type or part of a name, such as cuda or H100")
    parser.add_argument("--cases", action="store_true", help="a row for each record instead of a summary")
    parser.add_argument("--status", choices=STATUSES, help="only these records, a row for each")
    parser = command(commands, "merge", merge)
    parser.add_argument("sources", nargs="+", type=Path, metavar="STORE")
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--out", type=Path, metavar="DIR", help="the cache by default")
    target.add_argument("--ship", action="store_true", help="write into the backends' packages, dropping stale records")


def view(options: argparse.Namespace) -> None:
    """Show the shipped and local records.

    The summary counts each backend's cases on each device. "unmeasured" are grid cases with no current verdict,
    and "speed-up" is the geometric mean over the reference.
    """
    ops = [op.__name__ for op in find_ops(options.ops)]
    records = _stores.known_records(ops)
    if options.device:
        wanted = options.device.lower().partition(":")[0]
        records = [r for r in records if wanted == r.stack.kind or wanted in r.stack.device.lower()]
    names = {name for r in records for name in (r.impl, r.impl.partition(":")[0])}
    if options.backend and names and options.backend not in names:
        raise UsageError(unknown("backend with records", options.backend, names))
    if options.cases or options.status:
        rows = [_detail(r) for r in records if options.status in (None, r.status)]
    else:
        rows = _summary(records)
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
        "spread_ms": timing and timing.fwd_spread_ms + timing.bwd_spread_ms,
        "host_ms": timing and timing.host_ms,
        "peak_bytes": timing and timing.peak_bytes,
        "detail": record.detail,
    }


def _summary(records: Sequence[Record]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.op, record.stack.kind, record.stack.device].append(record)
    rows = []
    for (name, kind, device), group in groups.items():
        (op,) = find_ops([name])
        cases = set(grid(op._spec, kind))
        reference = {(r.stack, r.case): r.timing.cost_ms for r in group if r.impl == REFERENCE and r.timing}
        impls = op._router.implementations().values()
        registered = [impl.name for impl in impls if not impl.backend.devices or kind in impl.backend.devices]
        for impl in dict.fromkeys([*registered, *(r.impl for r in group)]):
            own = [r for r in group if r.impl == impl]
            current = [r for r in own if not _stores.is_stale(r)]
            counts = Counter("fail" if r.status in FAILURES else r.status for r in current)
            timed = [(reference.get((r.stack, r.case)), r.timing.cost_ms) for r in current if r.timing]
            ratios = [baseline / ours for baseline, ours in timed if baseline]
            rows.append(
                {
                    "op": name,
                    "device": device,
                    "backend": impl,
                    "passed": counts["pass"],
                    "failed": counts["fail"],
                    "unsupported": counts["unsupported"],
                    "stale": len(own) - len(current),
                    "unmeasured": len(cases - {r.case for r in current if r.status not in INCONCLUSIVE}),
                    "speedup": statistics.geometric_mean(ratios) if ratios else None,
                }
            )
    return rows


def merge(options: argparse.Namespace) -> None:
    """Join record stores, such as those that `--out` wrote on other machines."""
    for source in options.sources:
        if not store.ops_in(source):
            raise UsageError(f"{source} holds no records; give the folder that has a subfolder for each op")
    target = options.out or store.local_store(current_policy().cache_dir)
    count = _stores.ship(options.sources) if options.ship else _stores.merge(options.sources, target)
    where = "the backends' packages" if options.ship else str(target)
    print_json({"records": count, "store": where}) if options.json else print(f"Merged {count} records into {where}.")
