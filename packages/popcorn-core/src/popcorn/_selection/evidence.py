"""What an op's records say about one implementation on one call."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from popcorn._records.record import FAILURES, PROBED, SLICE, Code, Record, Stack
from popcorn._selection.estimate import Estimate, Sample, Timings
from popcorn._selection.space import BRACKETED, EXACT, EXTRAPOLATED, Passes, Point
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

CHECKED = "checked"  # passed elsewhere, and confirmed here by a first-call check
CARRIED = "carried"  # passed elsewhere; a first-call check may admit it
STALE = "stale"  # other code or another variant passed; a first-call check with every hazard may admit it
FAILED = "failed"
UNMEASURED = "unmeasured"

Placed = tuple[Record, Point]


@dataclass(frozen=True)
class Candidate:
    name: str
    code: Code
    portable: bool = False


@dataclass(frozen=True)
class Standing:
    level: str
    failure: Record | None = None


class _Source:
    """The verdicts on one version of the code on one stack, as they bear on calls with certain traits."""

    def __init__(self, rows: Sequence[Placed], traits: tuple[str, ...], portable: bool) -> None:
        self.failures = [(r, p) for r, p in rows if r.status in FAILURES and set(r.case.traits) <= set(traits)]
        failed = {point.sizes for _, point in self.failures}
        self.passed = [(r, p) for r, p in rows if r.status == "pass" and p.sizes not in failed]
        self.region = Passes([point for record, point in self.passed if record.depth == PROBED], portable)

    def judge(self, at: Point) -> Standing:
        for record, point in sorted(self.failures, key=lambda row: math.dist(row[1].logs, at.logs)):
            if not self.region.shield(at, point):
                return Standing(FAILED, record)
        return Standing(self.region.cover(at) or UNMEASURED)


class Dossier:
    """One implementation's evidence for one variant, arranged so that judging a new size is quick."""

    def __init__(self, evidence: "Evidence", candidate: Candidate, case: Case, stack: Stack) -> None:
        spec = self._spec = evidence.spec
        rows = evidence.placed(candidate.name, spec.variant(case), stack.kind)
        groups = defaultdict(list)
        for record, point in rows:
            groups[record.code, record.stack].append((record, point))
        self._native = _Source(groups.pop((candidate.code, stack), []), case.traits, candidate.portable)
        self._checked = {spec.model_dims(record.case) for record, _ in self._native.passed}
        self._graded = {p.sizes: r.depth for r, p in sorted(self._native.passed, key=lambda x: x[0].depth != SLICE)}

        sources = [(code, _Source(group, case.traits, candidate.portable)) for (code, _), group in groups.items()]
        sources = [(code, source) for code, source in sources if source.failures or source.region.points]
        same_code = [source for code, source in sources if code == candidate.code]
        self._foreign = same_code or [source for _, source in sources]
        self._unconfirmed = CARRIED if same_code else STALE

        samples = _samples(rows, candidate, stack)
        self._borrows = False
        if not samples and (candidate.portable or self._native.passed or self._foreign):
            samples = _samples(evidence.placed_alike(candidate.name, case, stack.kind), candidate, stack, 2.0)
            self._borrows = candidate.portable and bool(samples) and not self._foreign
        self._timings = Timings(samples)
        self._timed = {s.point.sizes for s in samples if s.remoteness == 0}

    def estimate(self, at: Point) -> Estimate | None:
        return self._timings.estimate(at)

    def is_graded(self, at: Point) -> bool:
        return at.sizes in self._graded

    def is_timed(self, at: Point) -> bool:
        return at.sizes in self._timed

    def standing(self, case: Case, at: Point) -> Standing:
        here = self._native.judge(at)
        if here.level in (FAILED, EXACT, BRACKETED):
            return here
        elsewhere = [source.judge(at) for source in self._foreign]
        levels = {standing.level for standing in elsewhere}
        within = bool(levels & {EXACT, BRACKETED}) or self._borrows
        if not within and EXTRAPOLATED not in levels:
            failure = next((standing.failure for standing in elsewhere if standing.failure), None)
            if failure and (here.level == UNMEASURED or self._unconfirmed == CARRIED):
                return Standing(UNMEASURED, failure)
            return here
        if self._spec.model_dims(case) not in self._checked:
            return Standing(self._unconfirmed)
        if self._graded.get(at.sizes, SLICE) != SLICE:
            return Standing(EXACT)
        return Standing(CHECKED if within else EXTRAPOLATED)


def _samples(rows: Iterable[Placed], candidate: Candidate, stack: Stack, base: float = 0.0) -> list[Sample]:
    def remoteness(record: Record) -> float:
        differences = (
            (record.stack != stack, 0.01),
            (record.code != candidate.code, 0.25),
            (record.stack.device != stack.device, 0.5),
            (record.stack.arch != stack.arch, 1.0),
        )
        return base + sum(penalty for differs, penalty in differences if differs)

    return [Sample(r, r.timing, point, remoteness(r)) for r, point in rows if r.timing and r.status == "pass"]


class Evidence:
    """All the records of one op. It never changes; new records make a new one."""

    def __init__(self, spec: Spec, records: Sequence[Record]) -> None:
        self.spec, self.records = spec, records
        self._dossiers: dict[Hashable, Dossier] = {}
        self._by_impl: defaultdict[str, list[Record]] = defaultdict(list)
        for record in records:
            self._by_impl[record.impl].append(record)

    def dossier(self, candidate: Candidate, case: Case, variant: Hashable, stack: Stack) -> Dossier:
        key = candidate, variant, case.traits, stack
        if key not in self._dossiers:
            self._dossiers[key] = Dossier(self, candidate, case, stack)
        return self._dossiers[key]

    def placed(self, impl: str, variant: Hashable, kind: str) -> list[Placed]:
        records = (r for r in self._by_impl[impl] if r.stack.kind == kind)
        return self._place(r for r in records if self.spec.variant(r.case) == variant)

    def placed_alike(self, impl: str, case: Case, kind: str) -> list[Placed]:
        """The timed records of the variant and device type that are most like the call's."""

        def unlikeness(record: Record) -> tuple[bool, bool, int]:
            differing = set(record.case.dtypes + record.case.scalars) ^ set(case.dtypes + case.scalars)
            return record.stack.kind != kind, record.case.grad != case.grad, len(differing)

        timed = [(unlikeness(r), r) for r in self._by_impl[impl] if r.timing]
        least = min((score for score, _ in timed), default=None)
        return self._place(record for score, record in timed if score == least)

    def _place(self, records: Iterable[Record]) -> list[Placed]:
        placed = []
        for record in records:
            try:
                placed.append((record, Point.of(self.spec, record.case, self.spec.facts(record.case))))
            except (ArithmeticError, AttributeError, LookupError, NameError, TypeError):
                continue  # a case of an earlier declaration of the op, which this one cannot place
        return placed
