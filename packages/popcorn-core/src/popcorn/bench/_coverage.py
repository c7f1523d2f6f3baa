"""Summaries of the records: how much of each grid they settle, and who wins."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from popcorn._records.hazards import lacking_hazards
from popcorn._records.record import FAILURES, PROBED, REFERENCE, Record, Stack
from popcorn.bench._cases.grid import grid
from popcorn.bench._stores import is_stale
from popcorn.kernels._op import KERNELS, Op
from popcorn.spec._case import Case

_STATES = ("passed", "limited", "failed", "unsupported", "stale", "unmeasured")


def coverage(op: Op[Any], records: Sequence[Record], devices: Iterable[Stack]) -> Iterator[dict[str, Any]]:
    """For each device and implementation, how many cases of the grid or on record are in each state."""
    impls = op._router.implementations().values()
    for kind, device in dict.fromkeys((stack.kind, stack.device) for stack in devices):
        cases: dict[str, dict[Case, list[Record]]] = defaultdict(lambda: defaultdict(list))
        for record in records:
            if record.stack.device == device:
                cases[record.impl][record.case.having()].append(record)
        registered = [impl.name for impl in impls if not impl.backend.devices or kind in impl.backend.devices]
        for impl in dict.fromkeys([*registered, *cases]):
            if impl != REFERENCE:
                counts = Counter(state_of_case(cases[impl][case]) for case in {*grid(op._spec, kind), *cases[impl]})
                yield {"op": op.__name__, "device": device, "backend": impl, **{s: counts[s] for s in _STATES}}


def state_of_case(records: Sequence[Record]) -> str:
    current = [r for r in records if not (is_stale(r) or lacking_hazards(KERNELS[r.op]._spec, r))]
    failures = [record for record in current if record.status in FAILURES]
    if any(not failure.case.traits for failure in failures):
        return "failed"
    if any(record.status == "pass" and record.depth == PROBED for record in current):
        return "limited" if failures else "passed"
    if any(record.status == "unsupported" for record in current):
        return "unsupported"
    return "stale" if len(current) < len(records) else "unmeasured"


def standings(records: Iterable[Record]) -> Iterator[dict[str, Any]]:
    """For each op, device and implementation: its current verdicts, its wins and its speed-up over the reference."""
    groups = defaultdict(list)
    for record in records:
        if not is_stale(record):
            groups[record.op, record.stack.device].append(record)
    for (op, device), group in groups.items():
        costs: dict[tuple[Stack, Case], dict[str, float]] = defaultdict(dict)
        for record in group:
            if record.timing:
                costs[record.stack, record.case][record.impl] = record.timing.cost_ms
        wins = Counter(min(times, key=times.__getitem__) for times in costs.values() if len(times) > 1)
        for impl in dict.fromkeys(record.impl for record in group):
            counts = Counter(record.status for record in group if record.impl == impl)
            ratios = [times[REFERENCE] / times[impl] for times in costs.values() if {REFERENCE, impl} <= times.keys()]
            yield {
                "op": op,
                "device": device,
                "backend": impl,
                "passed": counts["pass"],
                "failed": sum(counts[status] for status in FAILURES),
                "unsupported": counts["unsupported"],
                "fastest": wins[impl],
                "speedup": statistics.geometric_mean(ratios) if ratios else None,
            }
