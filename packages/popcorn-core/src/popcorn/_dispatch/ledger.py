"""The records that this process dispatches from: the shipped ones, the local ones and its own new ones."""

from collections.abc import Sequence
from pathlib import Path

from popcorn._config import Policy
from popcorn._errors import one_line, warn_once
from popcorn._records import store
from popcorn._records.record import Record
from popcorn._registry import BACKENDS
from popcorn._selection.evidence import Evidence
from popcorn.spec._contract import Spec


def stores(policy: Policy) -> list[Path]:
    shipped = [] if policy.skip_reports else [Path(b.records) for b in BACKENDS.values() if b.records]
    return [*dict.fromkeys(shipped), store.local_store(policy.cache_dir)]


class Ledger:
    """One op's evidence, read on first use."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._loaded: dict[tuple[Path, bool], Evidence] = {}

    def evidence(self, policy: Policy) -> Evidence:
        key = policy.cache_dir, policy.skip_reports
        if key not in self._loaded:
            records = [record for folder in stores(policy) for record in store.read(folder, self._spec.name)]
            self._loaded[key] = Evidence(self._spec, records)
        return self._loaded[key]

    def add(self, records: Sequence[Record], policy: Policy) -> None:
        """Keep records for this process, and on disk if the cache can be written."""
        self.evidence(policy)
        for key, known in self._loaded.items():
            if key[0] == policy.cache_dir:
                self._loaded[key] = Evidence(self._spec, [*known.records, *records])
        try:
            store.append(store.local_store(policy.cache_dir), records)
        except OSError as error:
            warn_once(
                policy.cache_dir,
                f"cannot save records in {policy.cache_dir} ({one_line(error)}), so they last for this "
                "process only; set POPCORN_CACHE_DIR to a writable folder",
            )

    def forget(self) -> None:
        self._loaded.clear()
