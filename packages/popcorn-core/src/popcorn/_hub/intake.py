"""Reads untrusted records: checks the files' names and sizes and every row, and ignores their indexes."""

import json
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from popcorn._errors import one_line
from popcorn._hub import client, expanded_size
from popcorn._hub.source import PREFIX, SharingError, Source
from popcorn._records import store
from popcorn._records.parquet import SCHEMA_VERSION, RecordFile
from popcorn._records.record import CALL, FAILURES, JOB, PROBED, SLICE, Record
from popcorn._selection.space import Point
from popcorn._text import printable, size
from popcorn.kernels._op import KERNELS
from popcorn.spec._binding import checked_scalar
from popcorn.spec._case import TRAITS

MOST_FILES = 10_000
MOST_STORED_BYTES = 256 * 2**20
MOST_EXPANDED_BYTES = 1024 * 2**20
MOST_EXPANDED_BYTES_OF_AN_OP = 64 * 2**20  # about 200,000 records, which are in memory together
_LONGEST_NAME, _LONGEST_TEXT = 200, 4000


@dataclass(frozen=True)
class Snapshot:
    source: Source
    commit: str | None
    files: Mapping[str, Sequence[Path]]  # by op; each op's name is safe as a folder's

    def read(self, op: str) -> list[Record]:
        """The op's failures and fully probed records. Raises SharingError if any row is unsound."""
        records: list[Record] = []
        for path in self.files.get(op, ()):
            try:
                records += filter(_fits_its_op, map(_checked, RecordFile(path).all()))
            except (OSError, ValueError, RecursionError) as error:
                raise _refusal(self.source, f"{op}/{path.name} is unsound ({one_line(error)!r})") from error
        return store.distinct(r for r in records if r.depth == PROBED or r.status in FAILURES)


def fetch(source: Source) -> Snapshot:
    """Raises SharingError."""
    if source.folder:
        commit, sizes = None, dict(_listing(source.folder))
    else:
        commit, sizes = client.listing(source)
    names = _record_files(source, sizes)
    _require_small(source, [sizes[name] for name in names])
    paths = client.download(source, commit, names) if commit else [Path(source.name, name) for name in names]
    _require_small(source, [path.stat().st_size for path in paths])
    _require_small_when_expanded(source, paths)
    files = defaultdict(list)
    for path in paths:
        files[path.parent.name].append(path)
    return Snapshot(source, commit, dict(files))


def _listing(folder: Path) -> Iterator[tuple[str, int]]:
    if not folder.is_dir():
        raise SharingError(f"{folder} is not a folder; give a store or a copy of a dataset")
    for pattern in ("*/*.parquet", "v*/*/*.parquet", f"{PREFIX}/records/*/*.parquet"):
        for path in filter(Path.is_file, folder.glob(pattern)):
            yield path.relative_to(folder).as_posix(), path.stat().st_size


def _record_files(source: Source, sizes: Mapping[str, int]) -> list[str]:
    """The names of the record files. A folder may be laid out as a dataset, a cache or a plain store."""
    parquet = sorted(name for name in sizes if name.endswith(".parquet"))
    versions = {int(found[1]) for name in parquet if (found := re.match(r"v(\d{1,6})/.*/", name))}
    if versions and min(versions) > SCHEMA_VERSION:
        raise SharingError(f"{source} has format {min(versions)}, and this Popcorn reads {SCHEMA_VERSION}; upgrade it")
    names = [name for name in parquet if name.startswith(f"{PREFIX}/") or (source.folder and not versions)]
    for name in names:
        found = re.fullmatch(rf"(?:{PREFIX}/(?:records/)?)?(\w{{1,100}})/\w[\w.-]{{0,100}}", name)
        if not (found and found[1].isidentifier()):
            raise _refusal(source, f"{name!r:.200} is not named {PREFIX}/<op>/<file>.parquet")
    return names


def _require_small(source: Source, sizes: Sequence[int]) -> None:
    if len(sizes) > MOST_FILES:
        raise _refusal(source, f"it has {len(sizes)} files, and the limit is {MOST_FILES}")
    if sum(sizes) > MOST_STORED_BYTES:
        raise _refusal(source, f"it takes {size(sum(sizes))}, and the limit is {size(MOST_STORED_BYTES)}")


def _require_small_when_expanded(source: Source, paths: Sequence[Path]) -> None:
    sizing = subprocess.run(
        [sys.executable, "-P", expanded_size.__file__, str(8 * MOST_EXPANDED_BYTES_OF_AN_OP)],
        input=json.dumps([str(path) for path in paths]),
        capture_output=True,
        text=True,
        errors="replace",
    )
    sizes = [int(line) for line in sizing.stdout.split()]
    if len(sizes) < len(paths):
        path, reason = paths[len(sizes)], sizing.stderr.strip().rpartition("\n")[2]
        raise _refusal(source, f"{path.parent.name}/{path.name} is damaged or expands too far ({reason!r:.200})")
    totals: Counter[str] = Counter()
    for path, count in zip(paths, sizes, strict=True):
        totals[path.parent.name] += count
    limits = [(op, total, MOST_EXPANDED_BYTES_OF_AN_OP) for op, total in totals.items()]
    for what, total, limit in (*limits, ("it", totals.total(), MOST_EXPANDED_BYTES)):
        if total > limit:
            raise _refusal(source, f"{what} expands to {size(total)}, and the limit is {size(limit)}")


def _checked(record: Record) -> Record:
    """Raises ValueError for unprintable names, which would reach the terminal, and for unknown dtypes or traits."""
    case, code = record.case, record.code
    names = [record.impl, code.fingerprint, code.library, code.contract, *vars(record.stack).values()]
    names += [name for name, _ in (*case.dims, *case.dtypes, *case.scalars)]
    for text, longest in (*((name, _LONGEST_NAME) for name in names), (str(case), _LONGEST_TEXT)):
        if len(text) > longest or not text.isprintable():
            raise ValueError(f"the text {text!r:.60} is too long or has control characters")
    if not all(isinstance(vars(torch).get(dtype), torch.dtype) for _, dtype in case.dtypes):
        raise ValueError(f"the case {case} has an unknown dtype")
    if record.depth not in (PROBED, JOB, CALL, SLICE) or not set(case.traits) <= set(TRAITS):
        raise ValueError(f"a row has the depth {record.depth!r:.60} and the traits {case.traits}")
    return replace(record, detail=printable(record.detail[:_LONGEST_TEXT]))


def _fits_its_op(record: Record) -> bool:
    """Whether dispatch can evaluate the case. One that it cannot is dropped, or an error if its contract is current."""
    if record.op not in KERNELS:
        return True
    spec, case = KERNELS[record.op]._spec, record.case
    try:
        for name, value in case.scalars:
            checked_scalar(spec, spec.scalars[name], list(value) if isinstance(value, tuple) else value)
        Point.of(spec, case, spec.facts(case))
    except (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError) as error:
        if record.code.contract == spec.contract:
            raise ValueError(f"{case} is not a case of {record.op}") from error
        return False
    return True


def _refusal(source: Source, reason: str) -> SharingError:
    return SharingError(f"refusing {source}: {reason}; tell its maintainers, or use an earlier revision")
