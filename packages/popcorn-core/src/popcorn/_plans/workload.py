"""Notes the distinct calls that a piece of code makes."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch

from popcorn import _config
from popcorn._dispatch.call import Call
from popcorn._dispatch.explanation import Explanation
from popcorn._dispatch.metadata import CallMeta
from popcorn._dispatch.router import ROUTERS
from popcorn._text import duration, table
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec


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
        counts: Counter[tuple[Spec, Case, torch.device, str, str]] = Counter()
        with self._lock:
            for (meta, winner, evidence), count in self._counts.items():
                counts[meta.spec, meta.case, meta.device, winner, evidence] += count
        rows = [
            (count, spec.name, winner, evidence, _cost(spec, case, device, winner), device.type, case)
            for (spec, case, device, winner, evidence), count in counts.items()
        ]
        heading = "calls", "op", "ran", "evidence", "each", "device", "case"
        return table([heading, *rows]) if rows else "a workload with no calls"


def _cost(spec: Spec, case: Case, device: torch.device, winner: str) -> str:
    """What the records say that one call takes."""
    call = Call.at(spec, {}, case, device, None)
    verdicts = ROUTERS[spec.name].decider.survey.verdicts(call, replace(_config.current_policy(), bench=True), None)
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
