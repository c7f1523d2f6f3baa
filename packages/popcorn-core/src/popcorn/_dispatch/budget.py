"""When a kind of call has cost enough to be worth measuring, and when to try again what could not be measured."""

import math
import time
from dataclasses import dataclass
from typing import ClassVar

from popcorn._selection.contenders import LARGE_MS

_RECURRING = 4  # calls, after which a kind is taken to be part of a loop
_WORTH_A_WAIT_MS = 20.0  # what all unmeasured calls of the process must have cost before a small one is measured
_FIRST_RETRY_SECONDS, _MOST_RETRIES = 1.0, 5


class Budget:
    """What the unmeasured calls of one kind have cost, at any length."""

    total_ms: ClassVar[float] = 0.0

    def __init__(self, device_type: str) -> None:
        self._calls, self._least_ms = 0, math.inf
        self._warm_from = 1 if device_type == "cpu" else 2  # a GPU's first call also loads its kernels

    def spend(self, host_ms: float, expected_ms: float) -> None:
        self._calls += 1
        self._least_ms = min(self._least_ms, host_ms)
        if self._calls >= self._warm_from:
            Budget.total_ms += max(self._least_ms, expected_ms)

    @property
    def is_earned(self) -> bool:
        if self._calls >= self._warm_from and self._least_ms >= LARGE_MS:
            return True
        return self._calls >= _RECURRING and Budget.total_ms >= _WORTH_A_WAIT_MS


@dataclass(frozen=True)
class Retry:
    """When to try again. The first wait is twice what the attempt took, and each later one four times the last."""

    at: float
    count: int

    @staticmethod
    def after(earlier: "Retry | None", seconds_taken: float) -> "Retry":
        count = earlier.count + 1 if earlier else 0
        wait = max(_FIRST_RETRY_SECONDS, 2 * seconds_taken) * 4**count
        return Retry(time.monotonic() + wait if count < _MOST_RETRIES else math.inf, count)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.at


@dataclass(frozen=True)
class Review:
    """When a provisional choice is made again: once `budget` is earned, or at the time `at`."""

    budget: Budget | None
    at: float
    expected_ms: float  # of one call, whose device time the host's clock doesn't show

    @property
    def is_due(self) -> bool:
        return bool(self.budget and self.budget.is_earned) or time.monotonic() >= self.at
