"""Works out what a measuring run has to do, most valuable first."""

import itertools
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from popcorn._records.blame import is_doubtful
from popcorn._records.hazards import lacking_hazards
from popcorn._records.record import FAILURES, PROBED, REFERENCE, Record, Stack
from popcorn._registry import code_of, limit_facts, load_failure, unavailable, unsupported
from popcorn.bench._grading.tiling import is_at_a_limit
from popcorn.kernels._op import Op
from popcorn.plugin import Implementation
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

# A backend that takes seconds to compile is measured on real shapes in the usual dtype, unless it is named.
_SLOW_START_TIERS = 1
_SLOW_REFERENCE_MS = 50.0


@dataclass
class Item:
    """The work on one case."""

    op: Op[object]
    case: Case
    series: int
    timed: bool  # a case at a limit is only graded
    to_grade: list[str] = field(default_factory=list)
    to_time: list[Record] = field(default_factory=list)
    earlier: tuple[Record, ...] = ()  # if given, a pass for each of `to_grade`, which only needs the hazards it lacks


@dataclass
class Schedule:
    items: list[Item]
    refusals: list[Record]  # declared limits, which need no run


def series_of(spec: Spec, case: Case) -> int:
    """The same in every process, for cases that differ only in their gradient mode and the sizes that vary by call."""
    return zlib.crc32(repr((spec.name, case.dtypes, case.scalars, spec.model_dims(case))).encode())


def is_slow_reference(record: Record) -> bool:
    return record.impl == REFERENCE and bool(record.timing and record.timing.cost_ms > _SLOW_REFERENCE_MS)


def is_too_slow(case: Case, slow: Iterable[Record]) -> bool:
    """Whether to skip timing the reference, as it was already slow on a smaller case.

    A loop over tokens would otherwise take most of a run's time. Fewer, longer sequences count as larger.
    """
    sizes = dict(case.dims)
    alike = (r.case for r in slow if replace(r.case, dims=case.dims) == case)
    return any(
        all(size <= sizes.get(name, 0) for name, size in other.dims if name != "batch")
        and math.prod(size for _, size in other.dims) <= math.prod(sizes.values())
        for other in alike
    )


def _settles(record: Record) -> bool:
    return bool(record.timing) or (record.status in FAILURES and not is_doubtful(record))


def runnable(op: Op[object], kind: str, backends: Sequence[str]) -> list[Implementation]:
    """The implementations to measure. The reference is always timed beside them."""
    return [
        impl
        for impl in op._router.implementations().values()
        if not backends or {impl.name, impl.backend.name} & {*backends, REFERENCE}
        if not (unavailable(impl.backend, kind) or load_failure(op._spec, impl))
    ]


def plan(
    cases: Mapping[Op[object], Mapping[Case, int]], stack: Stack, backends: Sequence[str], known: Iterable[Record]
) -> Schedule:
    """Schedules the cases that `known` doesn't settle. Ops take turns, so that a run cut short covers each of them."""
    settled = defaultdict(list)
    for record in known:
        if record.stack == stack and (record.status != "pass" or record.depth == PROBED):
            settled[record.subject].append(record)
    slow = [record for records in settled.values() for record in records if is_slow_reference(record)]
    refusals: list[Record] = []
    ranked = []
    for op, tiers in cases.items():
        spec, impls = op._spec, runnable(op, stack.kind, backends)
        own_slow = [r for r in slow if r.op == spec.name and r.code.contract == spec.contract]
        series = defaultdict(list)
        for case, tier in tiers.items():
            item = Item(op, case, series_of(spec, case), timed=not is_at_a_limit(spec, case))
            facts = limit_facts(spec.facts(case), stack)
            for impl in impls:
                too_slow = impl.backend.slow_start and tier >= _SLOW_START_TIERS and not backends
                if too_slow or (impl.name == REFERENCE and (not item.timed or is_too_slow(case, own_slow))):
                    continue
                blank = Record(spec.name, impl.name, code_of(spec, impl), stack, case, "unsupported")
                earlier = settled.get(blank.subject, [])
                passes = [record for record in earlier if record.status == "pass"]
                if reason := unsupported(spec, impl, facts):
                    refusals += [] if earlier else [replace(blank, detail=reason)]
                elif any(_settles(record) for record in earlier) or (passes and not item.timed):
                    continue
                elif passes:
                    item.to_time.append(max(passes, key=lambda record: record.code.rules))
                else:
                    item.to_grade.append(impl.name)
            if item.to_grade or item.to_time:
                series[tier, item.series].append((spec.work(facts), item))
        for tier, groups in itertools.groupby(sorted(series.items(), key=lambda pair: pair[0][0]), lambda p: p[0][0]):
            ladders = [sorted(items, key=lambda pair: pair[0]) for _, items in groups]
            ranked += [((tier, turn / len(ladders)), ladder) for turn, ladder in enumerate(ladders)]
    ranked.sort(key=lambda pair: pair[0])
    return Schedule([item for _, ladder in ranked for _, item in ladder], refusals)


def regrading(ops: Sequence[Op[object]], stack: Stack, backends: Sequence[str], known: Iterable[Record]) -> Schedule:
    """Schedules the newer hazards for the current passes that lack them, even for cases outside the grids."""
    subjects = defaultdict(list)
    for record in known:
        if record.stack == stack and (record.status in FAILURES or (record.status, record.depth) == ("pass", PROBED)):
            subjects[record.op, record.impl, record.code, record.case].append(record)
    items = []
    for op in ops:
        spec, earlier = op._spec, defaultdict(list)
        impls = {impl.name: impl for impl in runnable(op, stack.kind, backends)}
        for (name, impl, code, case), records in subjects.items():
            if name != spec.name or impl not in impls or code != code_of(spec, impls[impl]):
                continue
            is_taken = not unsupported(spec, impls[impl], limit_facts(spec.facts(case), stack))
            if is_taken and all(lacking_hazards(spec, record) for record in records):
                earlier[case].append(max(records, key=lambda record: (record.timing is not None, record.date)))
        items += [
            Item(op, case, series_of(spec, case), False, [record.impl for record in passes], earlier=tuple(passes))
            for case, passes in earlier.items()
        ]
    # Series with the most passes go first, in case the run is cut short: they are those of real models.
    sizes = Counter(item.series for item in items for _ in item.earlier)
    return Schedule(sorted(items, key=lambda item: (-sizes[item.series], item.series)), [])
