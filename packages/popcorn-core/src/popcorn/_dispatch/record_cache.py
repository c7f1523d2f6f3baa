"""The records that this process dispatches from: the shipped, pulled and local ones, and its own new ones."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from popcorn._config import Policy
from popcorn._dispatch import earlier_code
from popcorn._errors import one_line, warn_once
from popcorn._records import pulled, store
from popcorn._records.catalogue import Catalogue
from popcorn._records.record import FAILURES, REFERENCE, Code, Record
from popcorn._registry import BACKENDS, IMPLEMENTATIONS, reference_of
from popcorn._selection.evidence import Evidence
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

_MOST_RECENT = 256


def stores(policy: Policy) -> list[Path]:
    reports = [] if policy.skip_reports else [*shipped_stores(), *pulled.stores(policy.cache_dir)]
    return [*reports, store.local_store(policy.cache_dir)]


def shipped_stores() -> list[Path]:
    return list(dict.fromkeys(Path(backend.records) for backend in BACKENDS.values() if backend.records))


class RecordCache:
    """One op's evidence, opened on first use."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._opened: dict[Path, list[Catalogue]] = {}
        self._recent: dict[Path, list[Record]] = {}  # by cache folder: added since it was opened
        self._evidence: dict[tuple[Path, bool, frozenset[str]], Evidence] = {}
        self._unwritable: set[Path] = set()
        self._reference = reference_of(spec)

    def evidence(self, policy: Policy, case: Case | None = None) -> Evidence:
        """Records from before the op gained an option count only for a `case` that leaves the option alone."""
        used = earlier_code.interchangeable(self._spec)  # the others are told apart by the case's variant
        used = used.intersection(dict(case.scalars)) if case else used
        key = policy.cache_dir, policy.skip_reports, used
        if evidence := self._evidence.get(key):
            return evidence

        def updated(name: str, code: Code) -> Code:
            impl = self._reference if name == REFERENCE else IMPLEMENTATIONS[self._spec.name].get(name)
            return earlier_code.updated(self._spec, impl, code, used) if impl else code

        folders = stores(policy)
        for folder in set(folders) - set(self._opened):
            self._opened[folder] = store.catalogues(folder, self._spec.name)
        catalogues = [replace(one, updated=updated) for folder in folders for one in self._opened[folder]]
        evidence = self._evidence[key] = Evidence(self._spec, self._recent.get(policy.cache_dir, ()), catalogues)
        return evidence

    def add(self, records: Sequence[Record], policy: Policy) -> None:
        """Keep records for this process, and on disk if the cache can be written."""
        local, recent = store.local_store(policy.cache_dir), self._recent.get(policy.cache_dir, [])
        if local not in self._unwritable and sum(record.status not in FAILURES for record in recent) > _MOST_RECENT:
            recent = [record for record in recent if record.status in FAILURES]
            self._opened.pop(local, None)
        self._recent[policy.cache_dir] = [*recent, *records]
        self._evidence.clear()
        try:
            store.append(local, records)
        except OSError as error:
            self._unwritable.add(local)
            warn_once(
                policy.cache_dir,
                f"cannot save records in {policy.cache_dir} ({one_line(error)}), so they last for this "
                "process only; set POPCORN_CACHE_DIR to a writable folder",
            )

    def forget(self) -> None:
        self._opened.clear()
        self._recent.clear()
        self._evidence.clear()
