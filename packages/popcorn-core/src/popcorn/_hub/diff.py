"""What some new records of one op change, for a reviewer. It compares measured cases, device by device."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from popcorn._records.record import FAILURES, Record
from popcorn.bench._cases.text import reproduction
from popcorn.bench._timing.roofline import floor_ms, impossible_below_ms
from popcorn.kernels._op import KERNELS
from popcorn.spec._case import Case

Row = dict[str, Any]
Timed = Mapping[tuple[str, Case], Mapping[str, Record]]
SECTIONS = ("winners", "regressions", "failures", "implausible", "removed_failures")
_SLOWER = 1.2


def changes(old: Sequence[Record], new: Sequence[Record], replaces: Sequence[Record] = ()) -> dict[str, list[Row]]:
    """`new` holds no row of `old`. `replaces` are the rows of `old` that go away."""
    gone = set(replaces)
    before, after = _timed(old), _timed([*(record for record in old if record not in gone), *new])
    failed = {record.subject for record in old if record.status in FAILURES}
    still_failing = {r.subject for r in (*old, *new) if r.status in FAILURES and r not in gone}
    return {
        "winners": list(_winners(before, after)),
        "regressions": list(_regressions(before, after)),
        "failures": [_failure(r) for r in new if r.status in FAILURES and r.subject not in failed],
        "implausible": [row for record in new if (row := _implausible(record))],
        "removed_failures": [_failure(r) for r in replaces if r.status in FAILURES and r.subject not in still_failing],
    }


def _timed(records: Sequence[Record]) -> Timed:
    """For each device and case, each implementation's newest timed pass, unless that code or a later one failed."""
    failed = {record.subject for record in records if record.status in FAILURES}
    timed: dict[tuple[str, Case], dict[str, Record]] = defaultdict(dict)
    for record in sorted(records, key=lambda r: r.date):
        passes = timed[record.stack.device, record.case]
        if record.subject in failed:
            passes.pop(record.impl, None)
        elif record.timing and record.status == "pass":
            passes[record.impl] = record
    return timed


def _cost(record: Record | None) -> float | None:
    return record.timing.cost_ms if record and record.timing else None


def _location(record: Record) -> Row:
    return {"op": record.op, "device": record.stack.device, "case": str(record.case)}


def _winners(before: Timed, after: Timed) -> Iterator[Row]:
    """A case that is measured for the first time had no winner to change."""
    for key in before:
        was, now = (min(t.get(key, {}).values(), key=lambda r: _cost(r) or 0, default=None) for t in (before, after))
        if was and was.impl != (now and now.impl):
            names = {"was": was.impl, "now": now and now.impl}
            yield {**_location(was), **names, "before_ms": _cost(was), "after_ms": _cost(now)}


def _regressions(before: Timed, after: Timed) -> Iterator[Row]:
    for key, passes in before.items():
        for impl, was in passes.items():
            now = after.get(key, {}).get(impl)
            if now and now.timing and was.timing:
                noise = was.timing.spread_ms + now.timing.spread_ms
                if now.timing.cost_ms > _SLOWER * was.timing.cost_ms + noise:
                    yield {**_location(now), "backend": impl, "before_ms": _cost(was), "after_ms": _cost(now)}


def _failure(record: Record) -> Row:
    found = {"backend": record.impl, "status": record.status, "detail": record.detail}
    return {**_location(record), **found, "reproduce": reproduction(record)}


def _implausible(record: Record) -> Row | None:
    """A time below the roofline may be a better algorithm's. One too short to move the data is impossible."""
    if not record.timing or record.op not in KERNELS:
        return None
    spec, took = KERNELS[record.op]._spec, record.timing.device_ms
    if record.code.contract != spec.contract:
        return None
    floor = floor_ms(spec, record.case, record.stack)
    if floor is None or took >= floor:
        return None
    verdict = (
        "impossible" if took < (impossible_below_ms(spec, record.case, record.stack) or 0) else "below the roofline"
    )
    return {**_location(record), "backend": record.impl, "time_ms": took, "floor_ms": floor, "verdict": verdict}
