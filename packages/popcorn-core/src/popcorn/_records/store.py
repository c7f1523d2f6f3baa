"""A store is a folder with one subfolder of Parquet files for each op. Files are added whole, never edited."""

import os
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from popcorn._errors import one_line, warn_once
from popcorn._files import PARTIAL
from popcorn._records.catalogue import Catalogue
from popcorn._records.parquet import SCHEMA_VERSION, RecordFile, write_file
from popcorn._records.record import FAILURES, INCONCLUSIVE, Record

# A writer joins an op's files once one size class has more than this many. Files above the largest class are left
# alone, as joining them would stall a running job.
_MOST_FILES = 16
_SIZE_CLASSES = (2**16, 2**20)
_ABANDONED_SECONDS = 24 * 3600

_Content = TypeVar("_Content")


def local_store(cache_dir: Path) -> Path:
    return cache_dir / f"v{SCHEMA_VERSION}" / "records"


def ops_in(store: Path) -> list[str]:
    return sorted({path.parent.name for path in store.glob("*/*.parquet")})


def read(store: Path, op: str) -> list[Record]:
    return [record for records in _read_folder(store / op, _everything).values() for record in records]


def catalogues(store: Path, op: str) -> list[Catalogue]:
    """The op's files, with no row read yet."""
    return list(_read_folder(store / op, _catalogue).values())


def _everything(path: Path) -> list[Record]:
    return RecordFile(path).all()


def _catalogue(path: Path) -> Catalogue:
    file = RecordFile(path)

    def rows(start: int, count: int) -> list[Record]:
        return _unless_spoilt(path, lambda path: file.rows(start, count)) or []

    index = file.index()
    return Catalogue(index, rows) if index else Catalogue.of(file.all())


def _unless_spoilt(path: Path, reader: Callable[[Path], _Content]) -> _Content | None:
    try:
        return reader(path)
    except FileNotFoundError:  # joined with others meanwhile
        return None
    except (OSError, ValueError) as error:
        warn_once(path, f"skipping the records in {path}: {one_line(error)}")
        return None


def _read_folder(folder: Path, reader: Callable[[Path], _Content]) -> dict[Path, _Content]:
    """The sound files. Lists until nothing is new, as another process may be joining them meanwhile."""
    found: dict[Path, _Content | None] = {}
    while paths := [path for path in _files(folder) if path not in found]:
        found.update((path, _unless_spoilt(path, reader)) for path in paths)
    return {path: content for path, content in found.items() if content is not None}


def _files(folder: Path) -> list[Path]:
    try:
        return sorted(folder / name for name in os.listdir(folder) if name.endswith(".parquet"))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        warn_once(folder.parent, f"skipping the records in {folder.parent}: {one_line(error)}")
        return []


def append(store: Path, records: Iterable[Record]) -> None:
    """Raises OSError if the store cannot be written."""
    by_op = defaultdict(list)
    for record in records:
        by_op[record.op].append(record)
    for op, rows in by_op.items():
        write_file(store / op / f"{uuid.uuid4().hex}.parquet", rows)
        smaller = 0
        for limit in _SIZE_CLASSES:
            alike = [path for path in _files(store / op) if smaller <= _status(path).st_size < limit]
            if len(alike) > _MOST_FILES:
                _join({path: sound for path in alike if (sound := _unless_spoilt(path, _everything))})
            smaller = limit


def _status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except FileNotFoundError:
        return os.stat_result((0,) * 10)


def compact(store: Path, op: str) -> None:
    """Join all of an op's files, and clear away what killed writers left."""
    _join(_read_folder(store / op, _everything))
    for path in filter(is_abandoned, (store / op).glob(f".*{PARTIAL}")):
        path.unlink(missing_ok=True)


def is_abandoned(partial: Path) -> bool:
    return time.time() - _status(partial).st_mtime > _ABANDONED_SECONDS


def _join(files: Mapping[Path, Sequence[Record]]) -> None:
    """The joined file exists before any other goes, so a killed writer loses nothing."""
    if len(files) > 1:
        joined = distinct(record for records in files.values() for record in records)
        write_file(next(iter(files)).with_name(f"{uuid.uuid4().hex}.parquet"), joined)
        for path in files:
            path.unlink(missing_ok=True)


def overwrite(store: Path, op: str, records: Sequence[Record]) -> None:
    """Make `records` the op's only file, under a fixed name that suits version control."""
    target = store / op / "records.parquet"
    if records:
        write_file(target, records)
    for path in _files(store / op):
        if path != target or not records:
            path.unlink()


def distinct(records: Iterable[Record]) -> list[Record]:
    """The newest record of each outcome, a timed one first, in a fixed order. No pass displaces a failure."""
    best: dict[tuple[Hashable, str, str, int], Record] = {}
    for record in sorted(records, key=lambda r: (r.timing is not None, r.date, r.timing and r.timing.fwd_ms)):
        best[record.subject, record.status, record.depth, record.code.rules] = record
    for (subject, status, depth, rules), record in list(best.items()):
        for older in range(rules):  # a pass under older rules is kept only if it alone has a timing
            if (old := best.get((subject, status, depth, older))) and (record.timing or not old.timing):
                del best[subject, status, depth, older]
    settled = {r.subject for r in best.values() if r.timing or r.status in FAILURES}
    kept = [r for r in best.values() if r.status not in INCONCLUSIVE or r.subject not in settled]
    return sorted(kept, key=lambda r: (r.op, r.stack.device, r.impl, str(r.case), r.date, r.status))


def require_writable(store: Path) -> None:
    """Raises OSError now, so that a long run doesn't find out at its end."""
    store.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=store).close()
