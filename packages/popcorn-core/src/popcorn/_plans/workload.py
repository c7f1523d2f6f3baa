"""Notes the distinct calls that a piece of code makes."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

from popcorn import _config
from popcorn._dispatch.metadata import CallMeta
from popcorn._text import table


class Workload:
    """Calls and how often each was made. It holds their shapes, layouts and options, and no tensors."""

    def __init__(self) -> None:
        self._counts: Counter[CallMeta] = Counter()
        self._lock = threading.Lock()  # checkpoints recompute on autograd's threads

    def _note(self, meta: CallMeta) -> None:
        with self._lock:
            self._counts[meta] += 1

    def _distinct(self) -> list[tuple[CallMeta, int]]:
        """One call for each case, which is all that dispatch tells apart, in the order they first came."""
        found: dict[object, tuple[CallMeta, int]] = {}
        with self._lock:
            for meta, count in self._counts.items():
                key = meta.spec, meta.case, meta.device.type
                first, before = found.get(key, (meta, 0))
                found[key] = first, before + count
        return list(found.values())

    def __len__(self) -> int:
        return len(self._distinct())

    def __repr__(self) -> str:
        rows = [(count, s.spec.name, s.device.type, s.case) for s, count in self._distinct()]
        return table([("calls", "op", "device", "case"), *rows]) if rows else "a workload with no calls"


@contextlib.contextmanager
def record() -> Iterator[Workload]:
    """Note the op calls of a `with` block, in this thread or task, for `popcorn.tune`. They run as they always do."""
    workload = Workload()
    _config.enter(listeners=(workload._note,))
    try:
        yield workload
    finally:
        _config.leave()
