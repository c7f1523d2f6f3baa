"""Finds the sizes at which one more timing would say most about who is fastest."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from popcorn._records.record import Record, Stack
from popcorn.bench._cases.sizes import settle
from popcorn.bench._workers.schedule import series_of
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

_RESOLUTION = 3  # a crossover is located well enough once its neighbours' work is within this ratio
_LEAST_SLOWDOWN = 1.1  # the slowdown that the wrong choice must cause, at both neighbours


def crossovers(spec: Spec, records: Iterable[Record], stack: Stack) -> list[Case]:
    """The case midway between each two neighbouring sizes of one model that have different clear winners."""
    series: defaultdict[Hashable, defaultdict[Case, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for record in records:
        if record.timing and record.stack == stack and record.code.contract == spec.contract:
            series[series_of(spec, record.case), record.case.grad][record.case][record.impl] = record.timing.cost_ms
    found = []
    for costs in series.values():
        work = {case: spec.work(spec.facts(case)) for case in costs}
        for small, large in itertools.pairwise(sorted(costs, key=lambda case: (work[case], case.dims))):
            if work[large] > _RESOLUTION * work[small] and _winners_differ(costs[small], costs[large]):
                ends = zip(small.dims, large.dims, strict=True)
                middle = {name: round(math.sqrt(a * b)) for (name, a), (_, b) in ends if name in spec.varying}
                case = settle(spec, small, middle)
                if case and work[small] < spec.work(spec.facts(case)) < work[large]:
                    found.append(case)
    return found


def _winners_differ(here: Mapping[str, float], there: Mapping[str, float]) -> bool:
    if not (both := sorted(here.keys() & there.keys())):
        return False
    a, b = min(both, key=here.__getitem__), min(both, key=there.__getitem__)
    return here[b] > _LEAST_SLOWDOWN * here[a] and there[a] > _LEAST_SLOWDOWN * there[b]
