"""Ranks ops by how much a new kernel could gain."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from popcorn._plans.format import Choice
from popcorn._records.record import FAILURES, REFERENCE, Record, stack_of
from popcorn._registry import default_device
from popcorn.bench._stores import is_stale, known_records
from popcorn.bench._timing.roofline import floor_ms
from popcorn.kernels._op import KERNELS, Op
from popcorn.spec._case import Case

Row = dict[str, Any]


def targets(hardware: str | None, workload: Sequence[Choice] | None) -> tuple[str, list[Row]]:
    """The device, and the ops with the most headroom on it first. Raises ValueError."""
    records = known_records(KERNELS)
    device = _device(hardware, records)
    by_op = defaultdict(list)
    for record in records:
        if record.stack.device == device and not is_stale(record):
            by_op[record.op].append(record)
    rows = [_row(op, by_op[name]) for name, op in KERNELS.items()]
    rows.sort(key=lambda row: (row["recorded_impls"] > 0, -_headroom(row), row["reg"]))
    if workload is None:
        return device, rows
    shares = _time_shares(workload)
    rows = [row | {"time_pct": 100 * shares[row["op"]]} for row in rows if row["op"] in shares]
    return device, sorted(rows, key=lambda row: -row["time_pct"] * _headroom(row))


def _device(hardware: str | None, records: Iterable[Record]) -> str:
    """By default this machine's GPU, or without one the device with the most records."""
    here = stack_of(default_device())
    counts = Counter(record.stack for record in records)
    stacks = [*[here] * (here.kind != "cpu"), *(stack for stack, _ in counts.most_common()), here]
    wanted = (hardware or "").lower()
    if found := next((stack for stack in stacks if wanted == stack.kind or wanted in stack.device.lower()), None):
        return found.device
    names = ", ".join(dict.fromkeys(stack.device for stack in stacks))
    raise ValueError(f"no device on record is called {hardware!r}; give a part of one of {names}")


def _percent(part: float, whole: float) -> float | None:
    return 100 * part / whole if whole else None


def _row(op: Op[Any], records: Sequence[Record]) -> Row:
    plain = [record for record in records if not record.case.traits]
    failed = {(record.impl, record.case) for record in plain if record.status in FAILURES}
    passes = [record for record in plain if record.status == "pass" and (record.impl, record.case) not in failed]
    # An "unsupported" record is written without a run, so it doesn't count as a test.
    tested = {record.case.having() for record in records if record.status != "unsupported"}
    passed = {record.case for record in passes if record.impl != REFERENCE}
    times: dict[Case, dict[str, float]] = defaultdict(dict)
    for record in passes:
        if record.timing:
            times[record.case][record.impl] = record.timing.cost_ms
    speedups = [
        found[REFERENCE] / min(ms for impl, ms in found.items() if impl != REFERENCE)
        for found in times.values()
        if REFERENCE in found and len(found) > 1
    ]
    served = [case for case, found in times.items() if found.keys() - {REFERENCE}] or list(times)
    floors = {case: floor for case in served if (floor := floor_ms(op._spec, case, records[0].stack))}
    # Weighted by size, as no kernel can bring a small case near the roofline.
    reached = sum(floor * floor / min(times[case].values()) for case, floor in floors.items())
    return {
        "op": op.__name__,
        "recorded_impls": len({record.impl for record in records} - {REFERENCE}),
        "tested": len(tested),
        "pass_pct": _percent(len(passed), len(tested)),
        "grad_pct": _percent(sum(case.grad for case in passed), sum(case.grad for case in tested)),
        "x_best": statistics.median(speedups) if speedups else None,
        "reg": len(op._router.implementations()) - 1,
        "limit_pct": _percent(reached, sum(floors.values())),
    }


def _headroom(row: Row) -> float:
    """From 0 to 1: the mean of what is missing in speed-up, in coverage and of the hardware's limit."""
    gaps = [1 / max(1.0, row["x_best"] or 1.0)]
    gaps += [max(0.0, 1 - row[name] / 100) for name in ("pass_pct", "grad_pct", "limit_pct") if row[name] is not None]
    return statistics.mean(gaps)


def _time_shares(workload: Sequence[Choice]) -> Mapping[str, float]:
    spent: dict[str, float] = defaultdict(float)
    for choice in workload:
        times = (cost.ms for cost in (choice.pinned, choice.untuned, choice.reference) if cost and cost.ms)
        spent[choice.op] += choice.calls * next(times, 0.0)
    if not (total := sum(spent.values())):
        raise ValueError("the workload holds no times; save one with popcorn.tune(workload).save(path)")
    return {op: ms / total for op, ms in spent.items()}
