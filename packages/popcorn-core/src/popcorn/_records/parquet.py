"""The file format. Changing a column means a new SCHEMA_VERSION and a migration from every older one."""

import contextlib
import dataclasses
import functools
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from popcorn._files import written_whole
from popcorn._records.catalogue import Index, arrange
from popcorn._records.record import STATUSES, Code, Record, Stack, Timing
from popcorn.spec._case import Case

SCHEMA_VERSION = 1
_VERSION_KEY, _INDEX_KEY, _SEAL_KEY = b"popcorn.schema", b"popcorn.index", b"popcorn.seal"
_GROUP_ROWS = 4096
_STACK = ("device_type", "device", "arch", "torch", "triton")
_CODE = tuple(f.name for f in dataclasses.fields(Code))
_TIMING = tuple(f.name for f in dataclasses.fields(Timing))
_VERDICT = ("status", "detail", "error", "depth")


@functools.cache
def _schema() -> Any:
    import pyarrow as pa

    text = pa.string()
    required = {"op": text, "impl": text, **dict.fromkeys(_CODE, text), "rules": pa.int16()}
    required |= dict.fromkeys(_STACK, text)
    required |= {"dims": pa.map_(text, pa.int64()), "dtypes": pa.map_(text, text)}
    required |= {"scalars": pa.map_(text, text), "grad": pa.bool_(), "traits": pa.list_(text)}
    required |= {"status": text, "detail": text, "depth": text, "date": pa.timestamp("ms", tz="UTC")}
    optional = {"error": pa.float32(), **dict.fromkeys(_TIMING, pa.float32()), "peak_bytes": pa.int64()}
    fields = [pa.field(name, kind, nullable=False) for name, kind in required.items()]
    return pa.schema([*fields, *optional.items()], metadata={_VERSION_KEY: str(SCHEMA_VERSION)})


def write_file(path: Path, records: Sequence[Record]) -> None:
    """Write a whole file or nothing: readers never see part of one."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    ordered, index = arrange(records)
    text = json.dumps(index, separators=(",", ":")).encode()
    options = {"compression": "zstd", "write_statistics": False, "write_page_checksum": True}
    with written_whole(path) as file, pq.ParquetWriter(file, _schema(), **options) as writer:
        for start in range(0, len(ordered), _GROUP_ROWS):
            rows = [_row(record) for record in ordered[start : start + _GROUP_ROWS]]
            writer.write_table(pa.Table.from_pylist(rows, _schema()))
        writer.add_key_value_metadata({_INDEX_KEY: text, _SEAL_KEY: _seal(text, len(ordered))})


def _seal(index: bytes, rows: int) -> bytes:
    """A checksum of the index and the row count. They are in the footer, which Parquet's checksums leave out."""
    return b"%d %d" % (zlib.crc32(index), rows)


@contextlib.contextmanager
def _as_value_error() -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, TypeError, OverflowError, LookupError) as error:
        raise ValueError(str(error)) from error


class RecordFile:
    """Raises OSError or ValueError, at any step, if the file is not a sound store of this version.

    It holds the file's bytes, so it stays readable after a writer has joined the file with others.
    """

    def __init__(self, path: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with _as_value_error():
            self._file = pq.ParquetFile(pa.BufferReader(path.read_bytes()), page_checksum_verification=True)
            schema = self._file.schema_arrow
            version = int((schema.metadata or {}).get(_VERSION_KEY, 0))
        if version > SCHEMA_VERSION:
            raise ValueError(f"it has format {version}, and this Popcorn reads {SCHEMA_VERSION}; upgrade it")
        if version < 1 or not schema.equals(_schema()):
            raise ValueError("its columns are not those of Popcorn's records")
        self._op = path.parent.name
        self._group = functools.lru_cache(maxsize=4)(self._read_group)

    def index(self) -> Index | None:
        """None if the file has no index that fits it, as when another program has rewritten it."""
        metadata = self._file.metadata
        text, seal = ((metadata.metadata or {}).get(key, b"") for key in (_INDEX_KEY, _SEAL_KEY))
        if seal != _seal(text, metadata.num_rows) or metadata.num_row_groups != -(-metadata.num_rows // _GROUP_ROWS):
            return None
        return json.loads(text)

    def _read_group(self, number: int) -> Any:
        import pyarrow as pa

        # No threads: a training job may fork its data loaders afterwards.
        table = self._file.read_row_group(number, use_threads=False)
        # As integers, because pyarrow imports pandas to convert a zoned time.
        return table.set_column(table.column_names.index("date"), "date", table["date"].cast(pa.int64()))

    def _records(self, table: Any) -> list[Record]:
        records = [_record(row) for row in table.to_pylist()]
        if any(record.op != self._op for record in records):
            raise ValueError(f"it holds records of other ops than {self._op}")
        return records

    def rows(self, start: int, count: int) -> list[Record]:
        """`count` records from row `start`. Only a file with an index has the fixed row groups that this assumes."""
        records: list[Record] = []
        with _as_value_error():
            for number in range(start // _GROUP_ROWS, -(-(start + count) // _GROUP_ROWS)):
                skipped = max(0, start - number * _GROUP_ROWS)
                records += self._records(self._group(number).slice(skipped, count - len(records)))
        return records

    def all(self) -> list[Record]:
        with _as_value_error():
            return [r for number in range(self._file.num_row_groups) for r in self._records(self._read_group(number))]


def _row(record: Record) -> dict[str, Any]:
    case = record.case
    return {
        **{name: getattr(record, name) for name in ("op", "impl", "date", *_VERDICT)},
        **vars(record.code),
        **dict(zip(_STACK, vars(record.stack).values(), strict=True)),
        **(vars(record.timing) if record.timing else {}),
        **vars(case),
        "scalars": [(name, json.dumps(value)) for name, value in case.scalars],
    }


def _record(row: dict[str, Any]) -> Record:
    times = [row[name] for name in _TIMING]
    timed = times[0] is not None
    if timed and not (times[0] > 0 and all(0 <= t < math.inf for t in times[:-1]) and (times[-1] or 0) >= 0):
        raise ValueError(f"a row has the impossible times {times}")
    if row["status"] not in STATUSES or any(size < 0 for _, size in row["dims"]):
        raise ValueError(f"a row has status {row['status']!r} and dimensions {row['dims']}")
    scalars = {name: json.loads(text) for name, text in row["scalars"]}
    case = Case.of(dict(row["dims"]), dict(row["dtypes"]), scalars, row["grad"]).having(*row["traits"])
    hash(case)
    return Record(
        row["op"],
        row["impl"],
        Code(*(row[name] for name in _CODE)),
        Stack(*(row[name] for name in _STACK)),
        case,
        **{name: row[name] for name in _VERDICT},
        timing=Timing(*times) if timed else None,
        date=datetime.fromtimestamp(row["date"] // 1000, UTC),
    )
