"""Predicts an implementation's cost at one size from its timings at others."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from popcorn._records.record import Record, Timing, cost
from popcorn._selection.space import NEAR, Point

_NEIGHBOURS = 4
_SMALL_WORK = 2**16  # at this size a call's time is all latency
_STEADY_WORK = 2**22  # from this size on, time is roughly proportional to the work
# Share of the nearest timing's distance that is subtracted from every distance. An unseen hidden size is far from
# all timings, so they would otherwise get equal weights.
_SHARED_DISTANCE = 0.8
_LEAST_MS = 1e-9  # a CPU's timings have no host time


@dataclass(frozen=True)
class Sample:
    record: Record
    timing: Timing
    point: Point
    remoteness: float  # added to the distance, for a timing from another stack, code or variant


@dataclass(frozen=True)
class Estimate:
    device_ms: float
    host_ms: float
    peak_bytes: float | None
    nearest: Record
    least_ms: float = math.inf  # where only much smaller calls were timed: their cost, which a large one may be near

    @property
    def cost_ms(self) -> float:
        return cost(self.device_ms, self.host_ms)


class Timings:
    def __init__(self, samples: Sequence[Sample]) -> None:
        best: dict[tuple[int, ...], Sample] = {}
        for sample in sorted(samples, key=lambda s: (-s.remoteness, s.record.date, s.timing.fwd_ms)):
            best[sample.point.sizes] = sample
        self._samples = [best[sizes] for sizes in sorted(best)]
        self._features = [s.point.features for s in self._samples]
        self._remoteness = [s.remoteness for s in self._samples]
        small = [s.timing.device_ms for s in self._samples if s.point.work < _SMALL_WORK]
        self._latency = min(small, default=0.0)
        self._most_work = max((s.point.work for s in self._samples), default=0.0)

    def estimate(self, at: Point) -> Estimate | None:
        """A weighted geometric mean of the nearest timings. The device's are scaled by the ratio of the work."""
        if not self._samples:
            return None
        apart = map(math.dist, itertools.repeat(at.features), self._features)
        distances = list(map(operator.add, apart, self._remoteness))
        nearest = sorted(range(len(distances)), key=distances.__getitem__)[:_NEIGHBOURS]
        shared = _SHARED_DISTANCE * distances[nearest[0]]
        # Beyond the largest timing, at most half of a time counts as latency, so that the cost grows with the work.
        fixed_share = 0.5 if at.work > self._most_work else 1.0
        total = log_device = log_host = 0.0
        peaks = []
        for index in nearest:
            sample, weight = self._samples[index], (distances[index] - shared + 1e-6) ** -2
            timing, ratio = sample.timing, at.work / sample.point.work
            latency = min(self._latency, fixed_share * timing.device_ms)
            log_device += weight * math.log(latency + (timing.device_ms - latency) * ratio)
            log_host += weight * math.log(max(timing.host_ms, _LEAST_MS))
            total += weight
            if timing.peak_bytes is not None:
                peaks.append((weight, ratio * timing.peak_bytes))
        first = self._samples[nearest[0]]
        is_far_beyond = self._most_work < min(_STEADY_WORK, at.work / NEAR)
        return Estimate(
            math.exp(log_device / total),
            math.exp(log_host / total),
            sum(weight * peak for weight, peak in peaks) / sum(weight for weight, _ in peaks) if peaks else None,
            first.record,
            first.timing.cost_ms if is_far_beyond else math.inf,
        )
