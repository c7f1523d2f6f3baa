"""What an op's records say about one implementation on one call."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from popcorn._records.catalogue import Catalogue, family_of, take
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

_MOST_PASSES = 512  # that are read for one implementation, stack and family; a grid has about a hundred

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


class VariantEvidence:
    """One implementation's evidence for one variant, arranged so that judging a new size is quick."""

    def __init__(self, evidence: "Evidence", candidate: Candidate, case: Case, stack: Stack) -> None:
        spec = self._spec = evidence.spec
        rows = evidence.placed(candidate, case, stack)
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
            samples = _samples(evidence.placed_alike(candidate, case, stack), candidate, stack, 2.0)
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


def _remoteness(source: tuple[Code, Stack], candidate: Candidate, stack: Stack) -> float:
    code, measured_on = source
    differences = (
        (measured_on != stack, 0.01),
        (code != candidate.code, 0.25),
        (measured_on.device != stack.device, 0.5),
        (measured_on.arch != stack.arch, 1.0),
    )
    return sum(penalty for differs, penalty in differences if differs)


def _samples(rows: Iterable[Placed], candidate: Candidate, stack: Stack, base: float = 0.0) -> list[Sample]:
    return [
        Sample(r, r.timing, point, base + _remoteness((r.code, r.stack), candidate, stack))
        for r, point in rows
        if r.timing and r.status == "pass"
    ]


class Evidence:
    """All the records of one op, each read when a call first needs it. New records make a new one."""

    def __init__(self, spec: Spec, records: Iterable[Record], catalogues: Sequence[Catalogue] = ()) -> None:
        self.spec = spec
        self._catalogues = [Catalogue.of(records), *catalogues]
        self._variants: dict[Hashable, VariantEvidence] = {}

    def of_variant(self, candidate: Candidate, case: Case, variant: Hashable, stack: Stack) -> VariantEvidence:
        key = candidate, variant, case.traits, stack
        if key not in self._variants:
            self._variants[key] = VariantEvidence(self, candidate, case, stack)
        return self._variants[key]

    def _nearest(self, candidate: Candidate, family: str, stack: Stack, same_kind: bool = True) -> list[Record]:
        """The records of this code on this stack, and then those of the most similar ones, until there are plenty."""
        sources = defaultdict(list)
        for catalogue in self._catalogues:
            for shelf in catalogue.shelves(candidate.name, family):
                if (shelf.stack.kind == stack.kind) == same_kind:
                    sources[shelf.code, shelf.stack].append(shelf)
        records = take(sources.pop((candidate.code, stack), []), _MOST_PASSES)
        enough = len(records) + _MOST_PASSES // 2
        ordered = sorted(sources, key=lambda s: (s[0] != candidate.code, _remoteness(s, candidate, stack), repr(s)))
        for source in ordered:
            if len(records) < enough:
                records += take(sources[source], _MOST_PASSES)
        return records

    def placed(self, candidate: Candidate, case: Case, stack: Stack) -> list[Placed]:
        variant = self.spec.variant(case)
        return self._place(
            r for r in self._nearest(candidate, family_of(case), stack) if self.spec.variant(r.case) == variant
        )

    def placed_alike(self, candidate: Candidate, case: Case, stack: Stack) -> list[Placed]:
        """The timed records of the device type, dtypes and options that are most like the call's."""
        words = set(family_of(case).split())

        def unlikeness(family: str) -> tuple[bool, int, str]:
            differing = words ^ set(family.split())
            return "grad" in differing, len(differing), family

        families = {family for catalogue in self._catalogues for family in catalogue.families(candidate.name)}
        for same_kind, family in itertools.product((True, False), sorted(families, key=unlikeness)):
            if timed := [r for r in self._nearest(candidate, family, stack, same_kind) if r.timing]:
                scores = [len(set(r.case.scalars) ^ set(case.scalars)) for r in timed]
                least = min(scores)
                return self._place(r for r, score in zip(timed, scores, strict=True) if score == least)
        return []

    def _place(self, records: Iterable[Record]) -> list[Placed]:
        placed = []
        for record in records:
            try:
                placed.append((record, Point.of(self.spec, record.case, self.spec.facts(record.case))))
            except (ArithmeticError, AttributeError, LookupError, NameError, TypeError):
                continue  # a case of an earlier declaration of the op, which this one cannot place
        return placed
