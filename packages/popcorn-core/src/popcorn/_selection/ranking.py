"""Orders an op's implementations for one call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from popcorn._records.hazards import exposure
from popcorn._records.record import HOST_DRIFT, REFERENCE, Record, Stack, cost
from popcorn._selection.estimate import Estimate
from popcorn._selection.evidence import (
    CARRIED,
    CHECKED,
    STALE,
    UNMEASURED,
    Candidate,
    Evidence,
    Standing,
    VariantEvidence,
)
from popcorn._selection.space import BRACKETED, EXACT, EXTRAPOLATED, Point
from popcorn.spec._case import Case

TRUSTED, STOCK = "reference", "stock"  # these two run without a pass
UNAVAILABLE, UNSUPPORTED = "unavailable", "unsupported"
NEEDS_CHECK = (EXTRAPOLATED, CARRIED, STALE)  # the first call checks a winner of these levels
_PASSED = (EXACT, BRACKETED, CHECKED)


@dataclass(frozen=True)
class Verdict:
    name: str
    level: str
    refusal: str = ""  # why it is unavailable or unsupported
    estimate: Estimate | None = None
    failure: Record | None = None
    graded: bool = False  # with every hazard, on this very case and stack
    timed: bool = False  # on this very case and stack
    is_guess: bool = False  # the estimate rests on no timing of a similar call on this device
    is_edited: bool = False  # every timing is of other code
    probed: bool = True  # a check can leave out the hazards

    @property
    def is_vouched(self) -> bool:
        return self.level in (TRUSTED, STOCK, *_PASSED)

    @property
    def ranked_ms(self) -> float:
        """Where the reference's host time is only estimated, it has the benefit of the doubt."""
        if not self.estimate:
            return math.inf
        doubt = HOST_DRIFT if self.name == REFERENCE and not self.timed else 0.0
        return cost(self.estimate.device_ms, (1 - doubt) * self.estimate.host_ms)


def judge(known: VariantEvidence, case: Case, at: Point, candidate: Candidate) -> Standing:
    if candidate.name == REFERENCE:
        return Standing(TRUSTED)
    standing = known.standing(case, at)
    if candidate.stock and standing.level in (*NEEDS_CHECK, UNMEASURED):
        return Standing(STOCK)
    return standing


def rank(
    evidence: Evidence, case: Case, at: Point, stack: Stack, candidates: Sequence[Candidate], objective: str
) -> list[Verdict]:
    """A verdict on each candidate, cheapest first. One with no timing comes after all that have one."""
    variant, exposed = evidence.spec.variant(case), exposure(evidence.spec, case)
    needs_peak = objective == "memory" and stack.kind == "cuda"
    verdicts = []
    for candidate in candidates:
        known = evidence.of_variant(candidate, case, stack, variant, exposed)
        standing, estimate = judge(known, case, at, candidate), known.estimate(at)
        is_measured = estimate and known.is_timed_nearby(case, at) and not (needs_peak and estimate.peak_bytes is None)
        verdicts.append(
            Verdict(
                candidate.name,
                standing.level,
                estimate=estimate,
                failure=standing.failure,
                graded=known.is_graded(at),
                timed=known.is_timed(at),
                is_guess=not is_measured,
                is_edited=known.is_edited,
                probed=standing.probed,
            )
        )

    def price(verdict: Verdict) -> tuple[float, float]:
        estimate = verdict.estimate
        if objective == "device":
            return 0, estimate.device_ms if estimate else math.inf
        peak = math.inf if estimate is None or estimate.peak_bytes is None else estimate.peak_bytes
        # Whole mebibytes, so that a few bytes of difference don't outweigh time.
        return 0 if objective == "time" else peak if peak == math.inf else peak // 2**20, verdict.ranked_ms

    by_name = {candidate.name: candidate for candidate in candidates}
    prices = {verdict.name: price(verdict) for verdict in verdicts}
    for verdict in verdicts:
        # PyTorch's own function stays ahead of the reference until both have been timed.
        if by_name[verdict.name].stock and verdict.is_guess and REFERENCE in prices:
            prices[verdict.name] = min(prices[verdict.name], prices[REFERENCE])
    # A guess goes behind the best measured candidate that can run. The reference counts only where it was timed on
    # this very case: interpolated, it would hold back every kernel whose timings come from another GPU.
    runnable = [v for v in verdicts if v.is_vouched or v.level in NEEDS_CHECK]
    measured = [prices[v.name] for v in runnable if not v.is_guess and (v.timed or v.name != REFERENCE)]
    limit = min(measured, default=(0, 0))

    def order(verdict: Verdict) -> tuple[object, ...]:
        candidate, own = by_name[verdict.name], prices[verdict.name]
        held_back = verdict.is_guess and not verdict.is_edited and own <= limit
        kind = verdict.name == REFERENCE, candidate.portable and not candidate.stock, candidate.stock
        return limit if held_back else own, held_back, own, kind, verdict.name

    return sorted(verdicts, key=order)
