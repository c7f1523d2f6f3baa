"""One op's records as the tables that the page decodes when the op is opened."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from popcorn._explorer.cases import describe
from popcorn._records.record import FAILURES, INCONCLUSIVE, Record, Stack
from popcorn.bench._cases.grid import grid
from popcorn.bench._coverage import _state
from popcorn.bench._stores import is_stale
from popcorn.bench._timing.roofline import LIMITS
from popcorn.kernels._op import Op

Row = Mapping[str, Any]


def measurements(op: Op[Any], records: Sequence[Record]) -> dict[str, Any]:
    """A result sums up the records of one implementation, case and stack. It names its stack and case by position."""
    spec = op._spec
    stacks = {stack: i for i, stack in enumerate(dict.fromkeys(record.stack for record in records))}
    grids = {kind: grid(spec, kind) for kind in dict.fromkeys(stack.kind for stack in stacks)}
    cases = {case: i for i, case in enumerate(dict.fromkeys(case for tiers in grids.values() for case in tiers))}
    groups: dict[tuple[int, str, int], list[Record]] = defaultdict(list)
    for record in records:
        case = record.case.having() if record.case.traits else record.case
        groups[stacks[record.stack], record.impl, cases.setdefault(case, len(cases))].append(record)

    results, failures = [], []
    for (stack, impl, position), group in groups.items():
        subject = {"stack": stack, "backend": impl, "case": position}
        current = [record for record in group if not is_stale(record)]
        results.append(subject | _result(group, current))
        failures += [subject | _failure(record) for record in current if record.status in FAILURES]
    timed = {result["case"] for result in results if "forward" in result}
    return {
        "stacks": [_stack(op, stack, {cases[c]: tier for c, tier in grids[stack.kind].items()}) for stack in stacks],
        "cases": _columns([describe(spec, case, position in timed) for case, position in cases.items()]),
        "results": _columns(results),
        "failures": _columns(failures),
    }


def _stack(op: Op[Any], stack: Stack, tiers: Mapping[int, int]) -> Row:
    impls, limits = op._router.implementations().values(), LIMITS.get(stack.device)
    return {
        **vars(stack),
        "limits": limits and {"bytes": limits.bytes_per_ms, "flops": limits.flops_per_ms},
        "backends": [impl.name for impl in impls if not impl.backend.devices or stack.kind in impl.backend.devices],
        "grid": _columns([{"case": case, "tier": tier} for case, tier in tiers.items()]),
    }


def _result(records: Sequence[Record], current: Sequence[Record]) -> dict[str, Any]:
    state = _state(records)
    # The times to show are those of today's code on plain inputs, where there are any.
    shown = max(current or records, key=lambda r: (r.timing is not None, r.status == "pass", not r.case.traits, r.date))
    if current and state in ("stale", "unmeasured") and shown.status == "pass":
        state = "checked"  # on a caller's tensors, without the hazards
    result = {"state": state, "date": shown.date.date().isoformat(), "error": _rounded(shown.error, 2)}
    if state == "unsupported":
        result["reason"] = next(record.detail for record in current if record.status == state)
    elif shown.status in INCONCLUSIVE:
        result["reason"] = f"{shown.status}: {shown.detail}".removesuffix(": ")
    if timing := shown.timing:
        spread = timing.spread_ms
        times = {"forward": timing.fwd_ms, "backward": timing.bwd_ms, "host": timing.host_ms, "spread": spread}
        result |= {name: _rounded(ms, 4) for name, ms in times.items()} | {"memory": timing.peak_bytes}
    return result


def _failure(record: Record) -> dict[str, Any]:
    return {"status": record.status, "traits": record.case.traits, "reason": record.detail}


def _rounded(value: float | None, digits: int) -> float | None:
    """Digits beyond the noise would be most of the page's size."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None


def _columns(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Columns compress far better than rows."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}
