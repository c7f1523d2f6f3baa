"""A store is a folder with one subfolder of Parquet files for each op. Files are added whole, never edited."""

import os
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from popcorn._errors import one_line, warn_once
from popcorn._records.parquet import SCHEMA_VERSION, read_file, write_file
from popcorn._records.record import FAILURES, INCONCLUSIVE, Record

# Past this many files for one op, a writer joins them.
_MOST_FILES = 16


def local_store(cache_dir: Path) -> Path:
    return cache_dir / f"v{SCHEMA_VERSION}" / "records"


def ops_in(store: Path) -> list[str]:
    return sorted({path.parent.name for path in store.glob("*/*.parquet")})


def read(store: Path, op: str) -> list[Record]:
    return [record for records in _read_folder(store / op).values() for record in records]


def _read_folder(folder: Path) -> dict[Path, list[Record]]:
    """The sound files. Lists until nothing is new, as another process may be joining them meanwhile."""
    found: dict[Path, list[Record]] = {}
    tried: set[Path] = set()
    while paths := [path for path in _files(folder) if path not in tried]:
        for path in paths:
            tried.add(path)
            try:
                records = read_file(path)
                if any(record.op != folder.name for record in records):
                    raise ValueError(f"it holds records of other ops than {folder.name}")
                found[path] = records
            except FileNotFoundError:
                continue
            except (OSError, ValueError) as error:
                warn_once(path, f"skipping the records in {path}: {one_line(error)}")
    return found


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
        if len(_files(store / op)) > _MOST_FILES:
            compact(store, op)


def compact(store: Path, op: str) -> None:
    """Join an op's files. The joined one exists before any other goes, so a killed writer loses nothing."""
    files = _read_folder(store / op)
    if len(files) > 1:
        joined = distinct(record for records in files.values() for record in records)
        write_file(store / op / f"{uuid.uuid4().hex}.parquet", joined)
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
    best: dict[Hashable, Record] = {}
    for record in sorted(records, key=lambda r: (r.timing is not None, r.date, r.timing and r.timing.fwd_ms)):
        best[record.subject, record.status, record.depth] = record
    settled = {r.subject for r in best.values() if r.timing or r.status in FAILURES}
    kept = [r for r in best.values() if r.status not in INCONCLUSIVE or r.subject not in settled]
    return sorted(kept, key=lambda r: (r.op, r.stack.device, r.impl, str(r.case), r.date, r.status))


def require_writable(store: Path) -> None:
    """Raises OSError now, so that a long run doesn't find out at its end."""
    store.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=store).close()
