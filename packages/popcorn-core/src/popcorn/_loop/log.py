"""The log of experiments: a line of JSON for each, as docs/loop.md describes it.

Logs must open in every later release. So fields may be added, and are ignored by releases that don't know them; a
field's meaning only changes with `VERSION`, and the reader of each earlier version stays.
"""

import dataclasses
import errno
import json
import math
import os
import types
import typing
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from popcorn._dispatch import earlier_code
from popcorn._errors import warn_once
from popcorn._loop.verdict import KEEP, Result, total_ms
from popcorn._records.parquet import SCHEMA_VERSION
from popcorn.kernels._op import KERNELS
from popcorn.spec._contract import SPECS

VERSION = 1


@dataclass(frozen=True)
class Entry:
    op: str
    date: str
    contract: str
    device: str
    backward: bool
    reps: int
    cases: list[Result]
    verdict: str
    reason: str = ""
    total_ms: float | None = None
    best_ms: float | None = None
    noise_ms: float | None = None
    vs: str | None = None
    vs_total_ms: float | None = None
    tag: str = ""
    note: str = ""
    candidate: str = ""
    fingerprint: str = ""
    torch: str = ""
    triton: str = ""

    @property
    def series(self) -> Hashable:
        """What two runs must share to be compared."""
        cases = tuple(r.case for r in self.cases)
        return self.op, _present_contract(self.op, self.contract), self.device, self.backward, self.reps, cases


def _present_contract(op: str, contract: str) -> str:
    if op not in KERNELS:
        return contract
    spec = KERNELS[op]._spec
    changed = earlier_code.gained_by_op(spec, contract) is None
    return contract if changed and earlier_code.differs(contract, spec.contract, op in SPECS) else spec.contract


def default_path(cache_dir: Path, op: str) -> Path:
    return cache_dir / f"v{SCHEMA_VERSION}" / "loop" / f"{op}.jsonl"


def as_json(entry: Entry) -> dict[str, Any]:
    return {"version": VERSION, **dataclasses.asdict(entry)}


def require_writable(path: Path) -> None:
    """Raises OSError now, so that a run doesn't find out at its end."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("ab").close()


def append(path: Path, entry: Entry) -> None:
    """One write, so that processes can share a log. It starts a new line if the last one was left unfinished."""
    with path.open("a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        line = b"\n" * torn + json.dumps(as_json(entry)).encode() + b"\n"
        if file.write(line) < len(line):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))


def read(path: Path, op: str) -> list[Entry]:
    """The op's entries, oldest first. Lines that cannot be read are skipped, with one warning."""
    entries = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        try:
            entries += [_entry(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError, RecursionError) as error:
            warn_once(path, f"skipping line {number} of {path}, and any others like it: {error}")
    return [entry for entry in entries if entry.op == op]


def _entry(fields: Any) -> Entry:
    version = fields.get("version") if isinstance(fields, dict) else None
    if version != VERSION:
        raise ValueError(f"its version is {version!r}, and this release reads {VERSION}")
    entry = _typed(fields, Entry)
    if any(r.time and not (r.time.time_ms and r.time.anchor_ms) for r in entry.cases):
        raise ValueError("it has a time of zero")
    return entry


def _typed(value: Any, kind: Any) -> Any:
    if isinstance(kind, types.UnionType):
        return None if value is None else _typed(value, typing.get_args(kind)[0])
    if typing.get_origin(kind) is list and isinstance(value, list):
        return [_typed(item, *typing.get_args(kind)) for item in value]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return kind(**{f.name: _typed(value[f.name], f.type) for f in dataclasses.fields(kind) if f.name in value})
    if (type(value) in (int, float) and 0 <= value < math.inf) if kind is float else type(value) is kind:
        return value
    raise ValueError(f"expected {kind.__name__}, got {json.dumps(value):.40}")


def best_kept(entries: Sequence[Entry], series: Hashable) -> Entry | None:
    kept = [entry for entry in entries if entry.series == series and entry.verdict == KEEP and total_ms(entry.cases)]
    return min(kept, key=lambda entry: total_ms(entry.cases) or math.inf, default=None)
