"""What an op's records say about one implementation on one call."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from popcorn._records.blame import is_doubtful
from popcorn._records.catalogue import Catalogue, family_of, take
from popcorn._records.hazards import lacking_hazards
from popcorn._records.record import FAILURES, JOB, PROBED, REFERENCE, Code, Record, Stack
from popcorn._selection.estimate import Estimate, Sample, Timings
from popcorn._selection.space import BRACKETED, EXACT, EXTRAPOLATED, NEAR, Passes, Point
from popcorn.spec._case import AUTOCAST, DETERMINISTIC, FROZEN, Case
from popcorn.spec._contract import Spec

CHECKED = "checked"  # a running job has graded calls like this one, here
CARRIED = "carried"  # passed on another stack
STALE = "stale"  # other code passed, a hazard is newer than the pass, or portable code passed with other options
SUSPECT = "suspect"  # failed with other code, on another stack or perhaps through no fault of its own
FAILED = "failed"
UNMEASURED = "unmeasured"

_MOST_PASSES = 512  # that are read for one implementation, stack and family; a grid has about a hundred
_OTHER_TRAITS, _OTHER_VARIANT = 0.005, 2.0  # the remoteness of such timings

Placed = tuple[Record, Point]


@dataclass(frozen=True)
class Candidate:
    name: str
    code: Code
    portable: bool = False
    stock: bool = False


@dataclass(frozen=True)
class Standing:
    level: str
    failure: Record | None = None
    probed: bool = True  # this code has passed the hazards that bear on the call, so a check can leave them out


class _Source:
    """The verdicts on one version of the code on one stack, as they bear on calls with certain traits."""

    def __init__(self, spec: Spec, rows: Sequence[Placed], case: Case, portable: bool) -> None:
        self._spec, traits = spec, case.traits
        passes = [(r, p) for r, p in rows if r.status == "pass" and _covers(r, traits)]
        failures = [(r, p) for r, p in rows if r.status in FAILURES and set(r.case.traits) <= set(traits)]
        self.failures = [(r, p) for r, p in failures if not is_doubtful(r)]
        self.doubts = [(r, p) for r, p in failures if is_doubtful(r)]
        failed = {point.sizes for _, point in self.failures}
        passes = [(r, p) for r, p in passes if p.sizes not in failed]
        self.points = [point for _, point in passes]  # one that lacks a newer hazard still fences off a failure
        self.passed = [(r, p) for r, p in passes if not lacking_hazards(spec, r, case)]
        self.region = Passes([point for record, point in self.passed if record.depth == PROBED], portable)
        self.by_model: dict[Hashable, list[Placed]] = defaultdict(list)
        for record, point in self.passed:
            self.by_model[spec.model_dims(record.case)].append((record, point))

    def judge(self, case: Case, at: Point) -> Standing:
        for record, point in sorted(self.failures, key=lambda row: math.dist(row[1].logs, at.logs)):
            if not at.is_shielded(point, self.points):
                return Standing(FAILED, record)
        level = self.region.cover(at)
        if level not in (EXACT, BRACKETED) and (alike := self.by_model.get(self._spec.model_dims(case))):
            # At its real size, a call with fewer traits may take other code, such as a path for contiguous tensors.
            same = [point for record, point in alike if record.depth == PROBED or record.case.traits == case.traits]
            return Standing(CHECKED if at.is_closely_bracketed(same) else EXTRAPOLATED)
        return Standing(level or UNMEASURED)

    def has_overruled(self, failure: Record, place: Point, case: Case, at: Point) -> bool:
        """Whether the failed case has passed since, or a job has graded this call again with that failure in view."""
        if any(point.sizes == place.sizes and record.date >= failure.date for record, point in self.passed):
            return True
        alike = self.by_model.get(self._spec.model_dims(case), ())
        return at.is_closely_bracketed([p for r, p in alike if r.depth == JOB and r.date >= failure.date])


def _covers(record: Record, traits: tuple[str, ...]) -> bool:
    """Whether a pass bears on calls with these traits. Older stores' passes on one caller's values never do."""
    return record.depth == PROBED or (record.depth == JOB and set(traits) <= set(record.case.traits))


class VariantEvidence:
    """One implementation's evidence for one variant, arranged so that judging a new size is quick."""

    def __init__(self, evidence: "Evidence", candidate: Candidate, case: Case, stack: Stack) -> None:
        spec = self._spec = evidence.spec
        self._stack = stack
        rows = evidence.placed(candidate, case, stack)
        groups = defaultdict(list)
        for record, point in rows:
            groups[record.code, record.stack].append((record, point))
        self._native = _Source(spec, groups.pop((candidate.code, stack), []), case, candidate.portable)
        self._graded = {point.sizes for point in self._native.region.points}

        sources = [(code, _Source(spec, group, case, candidate.portable)) for (code, _), group in groups.items()]
        self._same_code = [source for code, source in sources if code == candidate.code]
        self._other_code = [source for code, source in sources if code != candidate.code]
        self._suspicions = [(r, p, self._native) for r, p in self._native.doubts]
        self._suspicions += [(r, p, source) for _, source in sources for r, p in source.failures + source.doubts]

        samples = _samples(rows, candidate, case, stack)
        self._timed = {s.point.sizes for s in samples if s.remoteness == 0}
        local = [s for s in samples if s.record.stack.device == stack.device and _costs_alike(spec, s.record, case)]
        local = [s for s in local if s.record.code.fingerprint == candidate.code.fingerprint]
        self._grid_work = sorted(s.point.work for s in local if s.record.depth == PROBED)
        self._job_timings = [(spec.model_dims(s.record.case), s.point) for s in local if s.record.depth == JOB]
        self.is_edited = bool(samples) and all(s.record.code.fingerprint != candidate.code.fingerprint for s in samples)
        self._borrows = False
        if not samples:
            samples = _samples(evidence.placed_alike(candidate, case, stack), candidate, case, stack, _OTHER_VARIANT)
            self._borrows = candidate.portable and bool(samples)
        self._timings = Timings(samples)

    def estimate(self, at: Point) -> Estimate | None:
        return self._timings.estimate(at)

    def is_graded(self, at: Point) -> bool:
        return at.sizes in self._graded

    def is_timed(self, at: Point) -> bool:
        return at.sizes in self._timed

    def is_timed_nearby(self, case: Case, at: Point) -> bool:
        """With this code and variant on this device. Otherwise an estimate is a guess."""
        if self._grid_work and self._grid_work[0] / NEAR <= at.work <= self._grid_work[-1] * NEAR:
            return True
        model = self._spec.model_dims(case)
        return any(dims == model and at.is_near(point) for dims, point in self._job_timings)

    def standing(self, case: Case, at: Point) -> Standing:
        here = self._native.judge(case, at)
        if here.level == FAILED:
            return here
        is_vouched = here.level in (EXACT, BRACKETED, CHECKED)
        if failure := self._suspicion(case, at, this_device_only=is_vouched):
            return Standing(SUSPECT, failure, probed=False)
        if here.level != UNMEASURED:
            return here
        if self._native.region.points:  # but none past 2³¹ elements
            return Standing(EXTRAPOLATED)
        if any(source.judge(case, at).level not in (FAILED, UNMEASURED) for source in self._same_code):
            # Whether a kernel repeats itself bit for bit depends on the stack.
            return Standing(CARRIED, probed=DETERMINISTIC not in case.traits)
        has_passed = any(source.points for source in (self._native, *self._same_code, *self._other_code))
        return Standing(STALE if has_passed or self._borrows else UNMEASURED, probed=False)

    def _suspicion(self, case: Case, at: Point, this_device_only: bool) -> Record | None:
        """A failure that doesn't bar the call for good, but does until the kernel has been graded again."""
        for failure, place, source in self._suspicions:
            if this_device_only and failure.stack.device != self._stack.device:
                continue
            shields = [point for point in (*source.points, *self._native.points) if point.sizes != place.sizes]
            if not at.is_shielded(place, shields) and not self._native.has_overruled(failure, place, case, at):
                return failure
        return None


def _remoteness(source: tuple[Code, Stack], candidate: Candidate, stack: Stack) -> float:
    code, measured_on = source
    differences = (
        (measured_on != stack, 0.01),
        (code != candidate.code, 0.25),
        (measured_on.device != stack.device, 0.5),
        (measured_on.arch != stack.arch, 1.0),
    )
    return sum(penalty for differs, penalty in differences if differs)


def _costs_alike(spec: Spec, record: Record, case: Case) -> bool:
    """Autocast moves the products of float32 inputs to 16 bits."""
    casts = spec.flops and AUTOCAST in case.traits and any(dtype == "float32" for _, dtype in case.dtypes)
    return not casts or AUTOCAST in record.case.traits


def _samples(rows: Iterable[Placed], candidate: Candidate, case: Case, stack: Stack, base: float = 0.0) -> list[Sample]:
    cheaper = {AUTOCAST, FROZEN} - set(case.traits)  # a timing with one of these would flatter the implementation

    def remoteness(record: Record) -> float:
        traits = _OTHER_TRAITS * (record.case.traits != case.traits)
        return base + traits + _remoteness((record.code, record.stack), candidate, stack)

    timed = [(r, r.timing, p) for r, p in rows if r.timing and r.status == "pass" and cheaper.isdisjoint(r.case.traits)]
    return [Sample(record, timing, point, remoteness(record)) for record, timing, point in timed]


class Evidence:
    """All the records of one op, each read when a call first needs it. New records make a new one."""

    def __init__(self, spec: Spec, records: Iterable[Record], catalogues: Sequence[Catalogue] = ()) -> None:
        self.spec = spec
        self._catalogues = [Catalogue.of(records), *catalogues]
        self._variants: dict[Hashable, VariantEvidence] = {}

    def of_variant(
        self, candidate: Candidate, case: Case, stack: Stack, variant: Hashable, exposure: Hashable
    ) -> VariantEvidence:
        """The last two are the case's, which callers have at hand."""
        key = candidate, variant, case.traits, stack, exposure
        if (known := self._variants.get(key)) is None:
            known = self._variants[key] = VariantEvidence(self, candidate, case, stack)
        return known

    def has_passed_on(self, candidate: Candidate, stack: Stack) -> bool:
        """Whether this code has any pass on a device of that architecture."""
        return any(
            shelf.passes
            and (shelf.stack.kind, shelf.stack.arch) == (stack.kind, stack.arch)
            and (shelf.code.fingerprint, shelf.code.library) == (candidate.code.fingerprint, candidate.code.library)
            for catalogue in self._catalogues
            for family in catalogue.families(candidate.name)
            for shelf in catalogue.shelves(candidate.name, family)
        )

    def _nearest(self, candidate: Candidate, family: str, stack: Stack, same_kind: bool = True) -> list[Record]:
        """This code's records on this stack, passes of the most similar ones until there are plenty, and failures."""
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
            elif source[1].device == stack.device:
                records += take([shelf for shelf in sources[source] if shelf.failures], 0)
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
        # Only the same plain PyTorch code says anything about another type of device.
        kinds = (True, False) if candidate.portable or candidate.name == REFERENCE else (True,)
        for same_kind, family in itertools.product(kinds, sorted(families, key=unlikeness)):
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
