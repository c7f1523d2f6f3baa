"""Notes the distinct calls that a piece of code makes."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from popcorn import _config
from popcorn._dispatch import peers
from popcorn._dispatch.call import Call
from popcorn._dispatch.explanation import Explanation
from popcorn._dispatch.metadata import CallMeta
from popcorn._dispatch.router import ROUTERS
from popcorn._text import duration, table


class Workload:
    """Calls, how often each was made and what it ran. It holds their shapes, layouts and options, and no tensors."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[CallMeta, str, str]] = Counter()  # with the implementation and its evidence
        self._lock = threading.Lock()  # checkpoints recompute on autograd's threads

    def _note(self, meta: CallMeta, decision: Explanation) -> None:
        with self._lock:
            self._counts[meta, decision.winner, decision._evidence] += 1

    def _distinct(self) -> list[tuple[CallMeta, int]]:
        """One call for each case, which is all that dispatch tells apart, in the order they first came."""
        found: dict[object, tuple[CallMeta, int]] = {}
        with self._lock:
            for (meta, _, _), count in self._counts.items():
                key = meta.spec, meta.case, meta.device.type
                first, before = found.get(key, (meta, 0))
                found[key] = first, before + count
        return list(found.values())

    def __len__(self) -> int:
        return len(self._distinct())

    def __repr__(self) -> str:
        """Calls that differ only in their lengths share a row, which shows the longest."""
        groups: dict[tuple[str, str, object], list[tuple[CallMeta, int]]] = {}
        with self._lock:
            for (meta, winner, evidence), count in self._counts.items():
                kind = peers.kind_of(meta.spec, meta.case), meta.case.scalars, meta.device
                groups.setdefault((winner, evidence, kind), []).append((meta, count))
        rows = []
        for (winner, evidence, _), calls in groups.items():
            meta = max((meta for meta, _ in calls), key=lambda meta: meta.case.dims)
            others = len({meta.case for meta, _ in calls}) - 1
            case = f"{meta.case}{f' and {others} shorter' * bool(others)}"
            total = sum(count for _, count in calls)
            rows.append((total, meta.spec.name, winner, evidence, _cost(meta, winner), meta.device.type, case))
        heading = "calls", "op", "ran", "evidence", "each", "device", "case"
        return table([heading, *rows]) if rows else "a workload with no calls"


def _cost(meta: CallMeta, winner: str) -> str:
    """What the records say that one call takes."""
    call = Call.at(meta.spec, {}, meta.case, meta.device, None)
    verdicts = ROUTERS[meta.spec.name].decider.survey.verdicts(
        call, replace(_config.current_policy(), bench=True), None
    )
    estimate = next((v.estimate for v in verdicts if v.name == winner and not v.is_guess), None)
    return duration(estimate.cost_ms if estimate else None)


@contextlib.contextmanager
def record() -> Iterator[Workload]:
    """Note the op calls of a `with` block, in this thread or task, to print or for `popcorn.tune`."""
    workload = Workload()
    _config.enter(listeners=(workload._note,))
    try:
        yield workload
    finally:
        _config.leave()
