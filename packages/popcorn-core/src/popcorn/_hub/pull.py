"""Replaces the cache's copy of some sources, or on any failure leaves every copy as it was."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from popcorn._hub.intake import fetch
from popcorn._hub.source import PREFIX, SharingError, Source
from popcorn._records import pulled, store


@dataclass(frozen=True)
class Pulled:
    source: str
    commits: Sequence[str]
    ops: int
    records: int


def pull(sources: Sequence[Source], cache_dir: Path) -> list[Pulled]:
    """Raises OSError. Files are rewritten here, because dispatch trusts a file's index without checking it."""
    revisions = defaultdict(list)  # two packages may pin one dataset at different revisions
    for source in sources:
        revisions[source.name].append(fetch(source))
    results = []
    with contextlib.ExitStack() as replacements:
        for name, snapshots in revisions.items():
            staged = replacements.enter_context(pulled.replacing(cache_dir, name))
            ops, count = sorted({op for snapshot in snapshots for op in snapshot.files}), 0
            if not ops:
                raise SharingError(f"{name} holds no records in {PREFIX}/<op>/; `popcorn bench push` adds some")
            for op in ops:
                records = store.distinct(record for snapshot in snapshots for record in snapshot.read(op))
                store.overwrite(staged, op, records)
                count += len(records)
            results.append(Pulled(name, [s.commit for s in snapshots if s.commit], len(ops), count))
    return results
