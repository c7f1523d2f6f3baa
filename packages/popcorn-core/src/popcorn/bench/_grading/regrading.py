"""Brings an older pass up to the present rules, by trying only the hazards that it lacks."""

from dataclasses import replace

from popcorn._records.hazards import ALIASING, lacking_hazards
from popcorn._records.record import RULES, Record, now
from popcorn.bench._cases.sizes import is_valid, resize, shrink
from popcorn.bench._grading.grader import Grader, Outcome
from popcorn.bench._grading.probes import OWN_MEMORY, STATE
from popcorn.spec._case import Case
from popcorn.spec._values import LONG_MEMORY

_MOST_WORK = 2**22
_KINDS = {ALIASING: OWN_MEMORY, LONG_MEMORY: STATE}


def probe_for(grader: Grader, case: Case, hazard: str) -> Case:
    """Where the hazard is tried. Cases that differ only in their lengths share it, unless a length of 1 matters."""
    probe = grader.probe_case(case)
    if hazard != ALIASING:
        return probe
    probe = resize(grader.spec, probe, {name: 1 for name, size in case.dims if size == 1})
    if is_valid(grader.spec, probe) and grader.accepts(probe):
        return probe
    return shrink(grader.spec, case, _MOST_WORK, grader.accepts)


class Regrader:
    def __init__(self, grader: Grader) -> None:
        self._grader = grader
        self._tried: dict[tuple[str, Case], list[Outcome]] = {}

    def records(self, passed: Record) -> list[Record]:
        """The pass under the present rules, with its timing; or what went wrong."""
        grader, outcomes = self._grader, [Outcome("pass", error=passed.error)]
        for hazard in lacking_hazards(grader.spec, passed):
            outcomes += self._outcomes(hazard, probe_for(grader, passed.case, hazard))
        records = grader.records(passed.case, outcomes)
        if records[0].status == "pass":
            records[0] = replace(passed, code=replace(passed.code, rules=RULES), error=records[0].error, date=now())
        return records

    def _outcomes(self, hazard: str, probe: Case) -> list[Outcome]:
        if (hazard, probe) in self._tried:
            return self._tried[hazard, probe]
        outcomes = self._grader.hazards(probe, _KINDS[hazard])
        if all(outcome.status != "oom" for outcome in outcomes):
            self._tried[hazard, probe] = outcomes
        return outcomes
