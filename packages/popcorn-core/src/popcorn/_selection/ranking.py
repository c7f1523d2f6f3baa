"""Orders an op's implementations for one call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from popcorn._records.record import HOST_DRIFT, REFERENCE, Record, Stack, cost
from popcorn._selection.estimate import Estimate
from popcorn._selection.evidence import CARRIED, CHECKED, STALE, Candidate, Evidence
from popcorn._selection.space import BRACKETED, EXACT, EXTRAPOLATED, Point
from popcorn.spec._case import Case

TRUSTED = "reference"
UNAVAILABLE, UNSUPPORTED = "unavailable", "unsupported"
NEEDS_CHECK = (CARRIED, STALE)
_VOUCHED = (TRUSTED, EXACT, BRACKETED, CHECKED)


@dataclass(frozen=True)
class Verdict:
    name: str
    level: str
    refusal: str = ""  # why it is unavailable or unsupported
    estimate: Estimate | None = None
    failure: Record | None = None
    graded: bool = False  # on this very case and stack
    timed: bool = False

    def is_vouched(self, strict: bool) -> bool:
        return self.level in _VOUCHED or (self.level == EXTRAPOLATED and not strict)

    @property
    def ranked_ms(self) -> float:
        """Where the reference's host time is only estimated, it has the benefit of the doubt."""
        if not self.estimate:
            return math.inf
        doubt = HOST_DRIFT if self.name == REFERENCE and not self.timed else 0.0
        return cost(self.estimate.device_ms, (1 - doubt) * self.estimate.host_ms)


def rank(
    evidence: Evidence, case: Case, at: Point, stack: Stack, candidates: Sequence[Candidate], objective: str
) -> list[Verdict]:
    """A verdict on each candidate, cheapest first. One with no timing comes after all that have one."""
    variant = evidence.spec.variant(case)
    verdicts = []
    for candidate in candidates:
        known = evidence.of_variant(candidate, case, variant, stack)
        standing = None if candidate.name == REFERENCE else known.standing(case, at)
        verdicts.append(
            Verdict(
                candidate.name,
                standing.level if standing else TRUSTED,
                estimate=known.estimate(at),
                failure=standing.failure if standing else None,
                graded=known.is_graded(at),
                timed=known.is_timed(at),
            )
        )

    def order(verdict: Verdict) -> tuple[float, float, bool, str]:
        estimate = verdict.estimate
        peak = math.inf if estimate is None or estimate.peak_bytes is None else estimate.peak_bytes
        # Whole mebibytes, so that a few bytes of difference don't outweigh time.
        memory = 0 if objective == "time" else peak if peak == math.inf else peak // 2**20
        return memory, verdict.ranked_ms, verdict.name == REFERENCE, verdict.name

    return sorted(verdicts, key=order)
