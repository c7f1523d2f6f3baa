"""Cases as points, so that evidence can speak about sizes that lie between them."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from popcorn.spec._case import Case
from popcorn.spec._contract import Spec
from popcorn.spec._rules import Facts

EXACT, BRACKETED, EXTRAPOLATED = "exact", "bracketed", "extrapolated"
# Past this many elements a 32-bit index wraps, which no smaller pass can rule out.
INDEX_LIMIT = 2**31
NEAR = 4  # sizes within this factor of each other count as similar


@dataclass(frozen=True)
class Point:
    spec: Spec
    sizes: tuple[int, ...]  # each dimension, then the largest tensor's element count
    work: float
    logs: tuple[float, ...]  # where it lies, for failures

    @staticmethod
    def of(spec: Spec, case: Case, facts: Facts) -> "Point":
        given, counts = dict(case.dims), spec.indexed(facts)
        dims = [given.get(name, 0) for name in spec.dims]
        logs = tuple([math.log2(size or 0.5) for size in dims])
        return Point(spec, (*dims, max(counts)), spec.work(facts, counts[:-1]), logs)

    @cached_property
    def features(self) -> tuple[float, ...]:
        """Where it lies, for timings."""
        # Time follows the total work first, then the sizes that kernels are compiled for, and whether
        # those allow vector loads.
        features = [math.log2(self.work)]
        for name, size, log in zip(self.spec.dims, self.sizes, self.logs, strict=False):
            if name not in self.spec.varying:
                features += [log, 2.0 * bool(size % 8)]
            elif name == self.spec.outermost:
                features += [log / 2]
            else:
                features += [log / 2, 16.0 * (size == 1)]  # a decoding step runs no loop over tokens
        return tuple(features)

    def is_near(self, other: "Point") -> bool:
        return all(a <= NEAR * b and b <= NEAR * a for a, b in zip(self.sizes[:-1], other.sizes[:-1], strict=True))

    def is_closely_bracketed(self, passes: Sequence["Point"]) -> bool:
        """By a pass that is nowhere larger, and a similar one that is nowhere smaller."""
        below = any(all(map(operator.le, point.sizes, self.sizes)) for point in passes)
        return below and any(all(map(operator.ge, p.sizes, self.sizes)) and self.is_near(p) for p in passes)

    def is_shielded(self, failure: "Point", passes: Sequence["Point"]) -> bool:
        """Whether a pass lies between this call and the failure: in the ball that has them as its poles."""
        middle = [(a + b) / 2 for a, b in zip(self.logs, failure.logs, strict=True)]
        radius = math.dist(middle, self.logs)
        return any(point.sizes == self.sizes or math.dist(middle, point.logs) <= radius for point in passes)


class Passes:
    """The region that some passing cases cover."""

    def __init__(self, points: Sequence[Point], indexes_in_64_bits: bool) -> None:
        self._limit = math.inf if indexes_in_64_bits else INDEX_LIMIT
        self.points = list({point.sizes: point for point in points}.values())
        self._exact = {point.sizes for point in points}
        axes = list(zip(*self._exact, strict=True))
        self._lows, self._highs = [min(axis) for axis in axes], [max(axis) for axis in axes]
        if axes and self._highs[-1] >= INDEX_LIMIT:  # its indices are 64 bits wide, so any count will do
            self._highs[-1] = math.inf

    def cover(self, at: Point) -> str | None:
        if at.sizes in self._exact:
            return EXACT
        if not self._exact or at.sizes[-1] >= self._limit > self._highs[-1]:
            return None
        inside = all(map(operator.le, self._lows, at.sizes)) and all(map(operator.le, at.sizes, self._highs))
        return BRACKETED if inside else EXTRAPOLATED
