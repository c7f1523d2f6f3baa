"""Predicts an implementation's cost at one size from its timings at others."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from popcorn._records.record import Record, Timing, cost
from popcorn._selection.space import Point

_NEIGHBOURS = 4
_SMALL_WORK = 2**16  # at this size a call's time is all latency
# A new model is far from every timing. Unless most of that distance is taken off, a short call counts as a long one.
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

    def estimate(self, at: Point) -> Estimate | None:
        """A weighted geometric mean of the nearest timings. The device's are scaled by the ratio of the work."""
        if not self._samples:
            return None
        # No loop in Python, as decoding asks this of every implementation for each token.
        apart = map(math.dist, itertools.repeat(at.features), self._features)
        distances = list(map(operator.add, apart, self._remoteness))
        nearest = sorted(range(len(distances)), key=distances.__getitem__)[:_NEIGHBOURS]
        shared = _SHARED_DISTANCE * distances[nearest[0]]
        total = log_device = log_host = peak = 0.0
        for index in nearest:
            sample, weight = self._samples[index], (distances[index] - shared + 1e-6) ** -2
            timing, ratio = sample.timing, at.work / sample.point.work
            latency = min(self._latency, timing.device_ms)
            log_device += weight * math.log(latency + (timing.device_ms - latency) * ratio)
            log_host += weight * math.log(max(timing.host_ms, _LEAST_MS))
            peak += weight * ratio * (math.nan if timing.peak_bytes is None else timing.peak_bytes)
            total += weight
        return Estimate(
            math.exp(log_device / total),
            math.exp(log_host / total),
            None if math.isnan(peak) else peak / total,
            self._samples[nearest[0]].record,
        )
