"""Orders records so that a call can read the few that bear on it, however many there are.

A shelf holds the records of one implementation, version of its code, stack, set of dtypes and gradient mode.
Its failures come first. Its passes follow so that any leading part of them is spread over the sizes and options.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from popcorn._records.record import FAILURES, PROBED, Code, Record, Stack
from popcorn.spec._case import Case

# {"sources": [[code, stack]], "shelves": {implementation: {family: [[source, first row, failures, passes]]}}}
Index = dict[str, Any]


def family_of(case: Case) -> str:
    """The index key of a case: its dtypes and gradient mode. int32 counts as int64, as the hazards try both."""
    words = [f"{name}={'int64' if dtype == 'int32' else dtype}" for name, dtype in case.dtypes]
    return " ".join(words + ["grad"] * case.grad)


@dataclass(frozen=True)
class Shelf:
    code: Code
    stack: Stack
    failures: int
    passes: int
    read: Callable[[int], Sequence[Record]]  # reads the first n records of the shelf


@dataclass(frozen=True)
class Catalogue:
    index: Index
    rows: Callable[[int, int], Sequence[Record]]  # by first row and count
    updated: Callable[[str, Code], Code] = lambda impl, code: code  # maps a stored fingerprint to its successor

    @staticmethod
    def of(records: Iterable[Record]) -> "Catalogue":
        ordered, index = arrange(records)
        return Catalogue(index, lambda start, count: ordered[start : start + count])

    def families(self, impl: str) -> Iterable[str]:
        return self.index["shelves"].get(impl, {}).keys()

    def shelves(self, impl: str, family: str) -> list[Shelf]:
        return [self._shelf(impl, family, *entry) for entry in self.index["shelves"].get(impl, {}).get(family, ())]

    def _shelf(self, impl: str, family: str, source: int, start: int, failures: int, passes: int) -> Shelf:
        def read(count: int) -> list[Record]:
            rows = (r for r in self.rows(start, count) if r.impl == impl and family_of(r.case) == family)
            return [r if r.code == code else replace(r, code=replace(code, rules=r.code.rules)) for r in rows]

        stored, stack = self.index["sources"][source]
        code = self.updated(impl, Code(*stored))
        return Shelf(code, Stack(*stack), failures, passes, read)


def arrange(records: Iterable[Record]) -> tuple[list[Record], Index]:
    """The records in the order of their shelves, and where each shelf is."""
    groups = defaultdict(list)
    for record in records:
        groups[family_of(record.case), record.stack, record.impl, record.code].append(record)
    ordered: list[Record] = []
    sources: dict[tuple[Code, Stack], int] = {}
    shelves: dict[str, dict[str, list[list[int]]]] = {}
    for family, stack, impl, code in sorted(groups, key=repr):
        group = groups[family, stack, impl, code]
        failures = [r for r in group if r.status in FAILURES]
        passes = _spread([r for r in group if r.status == "pass"])
        entry = [sources.setdefault((code, stack), len(sources)), len(ordered), len(failures), len(passes)]
        shelves.setdefault(impl, {}).setdefault(family, []).append(entry)
        ordered += [*failures, *passes, *(r for r in group if r.status not in ("pass", *FAILURES))]
    return ordered, {"sources": [[astuple(code), astuple(stack)] for code, stack in sources], "shelves": shelves}


def _spread(passes: Sequence[Record]) -> list[Record]:
    """Orders passes so that any prefix is a spread sample.

    Passes are bucketed by their options and the powers of two of their sizes, and the buckets take turns.
    """
    cells: defaultdict[Hashable, list[Record]] = defaultdict(list)
    for record in passes:
        cells[record.case.scalars, *(size.bit_length() for _, size in record.case.dims)].append(record)
    ranked = []
    for key, cell in cells.items():
        cell.sort(key=lambda r: (r.depth == PROBED, r.timing is not None, r.case.dims, r.date), reverse=True)
        shuffle = zlib.crc32(repr(key).encode())
        ranked += [((r.depth != PROBED, turn, shuffle), r) for turn, r in enumerate(cell)]
    return [record for _, record in sorted(ranked, key=lambda pair: pair[0])]


def take(shelves: Sequence[Shelf], passes: int) -> list[Record]:
    """Every failure, and at most that many passes, shared evenly."""
    records: list[Record] = []
    for done, shelf in enumerate(sorted(shelves, key=lambda s: s.passes)):
        share = min(shelf.passes, passes // (len(shelves) - done))
        records += shelf.read(shelf.failures + share)
        passes -= share
    return records
