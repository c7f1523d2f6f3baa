"""The file format. Changing a column means a new SCHEMA_VERSION and a migration from every older one."""

import dataclasses
import functools
import json
import math
import os
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from popcorn._records.record import STATUSES, Code, Record, Stack, Timing
from popcorn.spec._case import Case

SCHEMA_VERSION = 1
_VERSION_KEY = b"popcorn.schema"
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

    table = pa.Table.from_pylist([_row(record) for record in records], _schema())
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            pq.write_table(table, file, compression="zstd", write_statistics=False, write_page_checksum=True)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_file(path: Path) -> list[Record]:
    """Raises OSError or ValueError if the file is not a sound store of this version."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # No threads: a training job may fork its data loaders afterwards.
        file = pq.ParquetFile(pa.BufferReader(path.read_bytes()), page_checksum_verification=True)
        version = int((file.schema_arrow.metadata or {}).get(_VERSION_KEY, 0))
        if version > SCHEMA_VERSION:
            raise ValueError(f"it has format {version}, and this Popcorn reads {SCHEMA_VERSION}; upgrade it")
        if version < 1 or not file.schema_arrow.equals(_schema()):
            raise ValueError("its columns are not those of Popcorn's records")
        table = file.read(use_threads=False)
        # As integers, because pyarrow imports pandas to convert a zoned time.
        table = table.set_column(table.column_names.index("date"), "date", table["date"].cast(pa.int64()))
        return [_record(row) for row in table.to_pylist()]
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ValueError(str(error)) from error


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
