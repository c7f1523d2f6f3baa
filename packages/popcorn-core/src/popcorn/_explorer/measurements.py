"""One op's records as the tables that the page decodes when the op is opened."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from popcorn._explorer.cases import describe
from popcorn._records.hazards import lacking_hazards
from popcorn._records.record import FAILURES, JOB, PROBED, Record, Stack
from popcorn.bench._cases.grid import MODEL_TIER, grid
from popcorn.bench._coverage import state_of_case
from popcorn.bench._stores import is_stale
from popcorn.bench._timing.roofline import limits_for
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
        # Traits such as autocast change a call's time, so a pass that has some is a case of its own.
        case = record.case if record.status == "pass" else record.case.having()
        groups[stacks[record.stack], record.impl, cases.setdefault(case, len(cases))].append(record)

    results, failures = [], []
    for (stack, impl, position), group in groups.items():
        subject = {"stack": stack, "backend": impl, "case": position}
        case = group[0].case
        if case.traits and group[0].status == "pass":
            plain = groups.get((stack, impl, cases.get(case.having(), -1)), [])
            if any({*failure.case.traits} <= {*case.traits} for failure in _failures(plain)):
                continue
        results.append(subject | _result(op, group))
        failures += [subject | _failure(record) for record in _failures(group)]
    timed = {result["case"] for result in results if "forward" in result}
    return {
        "stacks": [_stack(op, stack, {cases[c]: tier for c, tier in grids[stack.kind].items()}) for stack in stacks],
        "cases": _columns([describe(spec, case, position in timed) for case, position in cases.items()]),
        "results": _columns(results),
        "failures": _columns(failures),
    }


def _stack(op: Op[Any], stack: Stack, tiers: Mapping[int, int]) -> Row:
    impls, limits = op._router.implementations().values(), limits_for(op._spec, stack)
    return {
        **vars(stack),
        "limits": limits and {"bytes": limits.bytes_per_ms, "flops": limits.flops_per_ms},
        "backends": [impl.name for impl in impls if not impl.backend.devices or stack.kind in impl.backend.devices],
        "grid": _columns([{"case": case, "tier": tier - MODEL_TIER} for case, tier in tiers.items()]),
    }


def _result(op: Op[Any], records: Sequence[Record]) -> dict[str, Any]:
    current = [record for record in records if not is_stale(record)]
    shown = max(current or records, key=lambda r: (r.timing is not None, r.status == "pass", r.date))
    state, reason = state_of_case(records), None
    if state == "unsupported":
        reason = next(record.detail for record in current if record.status == state)
    elif state in ("stale", "unmeasured") and current:
        state, reason = _short_of_a_pass(op, current)
    result = {
        "state": state,
        "reason": reason,
        "date": shown.date.date().isoformat(),
        "error": _rounded(shown.error, 2),
    }
    if timing := shown.timing:
        spread = timing.spread_ms
        times = {"forward": timing.fwd_ms, "backward": timing.bwd_ms, "host": timing.host_ms, "spread": spread}
        result |= {name: _rounded(ms, 4) for name, ms in times.items()} | {"memory": timing.peak_bytes}
    return result


def _short_of_a_pass(op: Op[Any], current: Sequence[Record]) -> tuple[str, str | None]:
    """The state of today's code, and its reason, where no pass covers every hazard."""
    best = max(current, key=lambda r: (r.status == "pass", r.depth == PROBED, r.depth == JOB, r.date))
    has_passed = best.status == "pass" and best.depth in (PROBED, JOB)
    if _failures(current):
        return "limited" if has_passed else "failed", None
    if not has_passed:
        old = "passed only on one caller's values, which may have been zeros"
        return "unmeasured", old if best.status == "pass" else f"{best.status}: {best.detail}".removesuffix(": ")
    if best.depth == JOB:
        return "checked", "passed on first use, with only the hazards that bear on such a call"
    return "checked", f"passed before these hazards were added: {', '.join(lacking_hazards(op._spec, best))}"


def _failures(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.status in FAILURES and not is_stale(record)]


def _failure(record: Record) -> dict[str, Any]:
    return {"status": record.status, "traits": record.case.traits, "reason": record.detail}


def _rounded(value: float | None, digits: int) -> float | None:
    """Rounded to significant digits, as the rest are noise and would be most of the page's size."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None


def _columns(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Columns compress far better than rows."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}
