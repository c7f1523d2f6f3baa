"""From timings to KEEP or REVERT. docs/loop.md gives the rule."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from popcorn._records.record import DEVICE_DRIFT, HOST_DRIFT, Timing
from popcorn._text import duration

KEEP, REVERT = "KEEP", "REVERT"
_LEAST_GAIN = 0.01


@dataclass(frozen=True)
class Time:
    """One case's medians over the repetitions."""

    time_ms: float  # the device's or the host's, whichever is longer, as they overlap
    noise_ms: float
    forward_ms: float
    backward_ms: float
    host_ms: float
    anchor_ms: float  # of a fixed piece of host work, which shows how fast the machine was
    host_bound: bool


@dataclass(frozen=True)
class Result:
    case: str
    status: str
    detail: str = ""
    output: str = ""  # the end of what a failing candidate printed
    error: float | None = None  # the worst error, as a share of what is allowed
    time: Time | None = None
    floor_ms: float | None = None
    vs_ms: float | None = None


@dataclass(frozen=True)
class Verdict:
    verdict: str
    reason: str
    best_ms: float | None = None
    noise_ms: float | None = None


def _spread(values: Sequence[float]) -> float:
    if len(values) < 2:
        return 0.0
    low, _, high = statistics.quantiles(values, n=4, method="inclusive")
    return high - low


def summarize(timings: Sequence[Timing], anchor_ms: float, kind: str) -> Time:
    devices, hosts = [t.device_ms for t in timings], [t.host_ms for t in timings]
    device, host = statistics.median(devices), statistics.median(hosts)
    within = statistics.median(t.spread_ms for t in timings) / math.sqrt(len(timings))
    drift = DEVICE_DRIFT if kind == "cuda" else HOST_DRIFT
    slowest = max(device * (1 + drift) + max(_spread(devices), within), host * (1 + HOST_DRIFT) + _spread(hosts))
    forward, backward = statistics.median(t.fwd_ms for t in timings), statistics.median(t.bwd_ms for t in timings)
    time = max(device, host)
    return Time(time, slowest - time, forward, backward, host, anchor_ms, kind != "cuda" or host > device)


def total_ms(results: Sequence[Result]) -> float | None:
    """None unless every case passed."""
    times = [result.time.time_ms for result in results if result.status == "pass" and result.time]
    return sum(times) if times and len(times) == len(results) else None


def _noise_ms(now: Time, best: Time) -> float:
    """Both runs' noise, plus the part of a host-bound gain that a faster machine explains, going by the anchor.

    A slower anchor gives no credit, or a candidate could gain by slowing it down.
    """
    explained = best.time_ms * max(0.0, 1 - now.anchor_ms / best.anchor_ms) * best.host_bound
    return math.hypot(now.noise_ms, best.noise_ms) + explained


def judge(results: Sequence[Result], best: Sequence[Result] | None) -> Verdict:
    """`best` is the best kept run on the same sample."""
    total, to_beat = total_ms(results), total_ms(best or ())
    if total is None:
        failed = sum(result.status != "pass" for result in results)
        return Verdict(REVERT, f"{failed} of {len(results)} cases did not pass", to_beat)
    if not best or to_beat is None:
        return Verdict(KEEP, "the first passing run is the baseline")
    # Drift moves the cases together, so their noise adds up in full.
    noise = sum(_noise_ms(a.time, b.time) for a, b in zip(results, best, strict=True) if a.time and b.time)
    gain = to_beat - total
    change = f"{abs(gain) / to_beat:.1%} {'faster' if gain > 0 else 'slower'} than the best, {duration(to_beat)}"
    if gain >= _LEAST_GAIN * to_beat and gain > noise:
        return Verdict(KEEP, change, to_beat, noise)
    needed = max(_LEAST_GAIN, noise / to_beat)
    return Verdict(REVERT, f"{change}; a gain must exceed {needed:.1%}", to_beat, noise)
