import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from popcorn._records import parquet, store
from popcorn._records.catalogue import family_of, take
from popcorn._records.record import STATUSES
from popcorn.kernels import rms_norm
from support.records import H100, case, record


def test_every_field_survives_the_file(tmp_path):
    fancy = replace(case(3, grad=True), scalars=(("a", None), ("b", (1, 2)), ("c", "sum"), ("d", 1e-5), ("e", True)))
    records = [replace(record("k", 8, status), detail="naïve\n") for status in STATUSES]
    records.append(replace(record("k", 8, ms=0.5, peak=2**40), case=fancy.having("strided"), error=0.25))
    store.append(tmp_path, records)
    assert Counter(store.read(tmp_path, "rms_norm")) == Counter(records)


def test_joining_files_keeps_failures_and_the_newest_timing(tmp_path):
    old = record("k", 8, ms=4.0)
    new = replace(record("k", 8, ms=2.0), date=old.date.replace(year=old.date.year + 4))
    failure = record("k", 8, "fail")
    for one in [failure, new, *[old, record("k", 8), record("k", 8, "oom")] * 6]:
        store.append(tmp_path, [one])
    assert len(list(tmp_path.rglob("*.parquet"))) < 16
    store.compact(tmp_path, "rms_norm")
    assert store.read(tmp_path, "rms_norm") == [failure, new]


def newer(table):
    return table.replace_schema_metadata({"popcorn.schema": "2"})


def negative_time(table):
    index = table.column_names.index("fwd_ms")
    return table.set_column(index, table.field(index), pa.array([-1.0], pa.float32()))


SPOILERS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "empty": lambda path: path.write_bytes(b""),
    "foreign": lambda path: pq.write_table(pa.table({"a": [1]}), path),
    "newer": lambda path: pq.write_table(newer(pq.read_table(path)), path),
    "impossible": lambda path: pq.write_table(negative_time(pq.read_table(path)), path),
    "folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("how", SPOILERS)
def test_a_bad_file_costs_one_warning_and_is_left_alone(tmp_path, how, recwarn):
    local = store.local_store(tmp_path / "cache")
    store.append(local, [record("k", 8, ms=1.0)])
    (bad,) = local.rglob("*.parquet")
    SPOILERS[how](bad)
    for rows in (16, 32):
        store.append(local, [record("k", rows)])
    assert rms_norm(torch.ones(2, 4), torch.ones(4), eps=0.0).sum() == 8
    store.compact(local, "rms_norm")
    assert sum(r.impl == "k" for r in store.read(local, "rms_norm")) == 2  # the call may have added a first-call check
    assert bad.exists()
    assert sum(bad.name in str(warning.message) for warning in recwarn) == 1


def test_no_flipped_byte_gets_past_the_warning(tmp_path):
    store.append(tmp_path, [record("k", rows, ms=1.0) for rows in range(1, 9)])
    (path,) = tmp_path.rglob("*.parquet")
    sound, expected, rng = path.read_bytes(), store.read(tmp_path, "rms_norm"), random.Random(0)
    with pytest.warns(RuntimeWarning, match="skipping the records"):  # noqa: PT031
        for position in rng.sample(range(len(sound)), 200):
            path.write_bytes(sound[:position] + bytes([sound[position] ^ 0x55]) + sound[position + 1 :])
            assert store.read(tmp_path, "rms_norm") in ([], expected)
            assert shelved(tmp_path, 99) in ([], expected)


def shelved(folder, passes):
    catalogues = store.catalogues(folder, "rms_norm")
    return take([shelf for one in catalogues for shelf in one.shelves("k", family_of(case(1)))], passes)


@pytest.mark.parametrize("seed", range(3))
def test_a_few_rows_of_a_large_store_hold_every_failure_and_every_scale(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 64)
    rng = random.Random(seed)
    failures = [record("k", rng.randrange(1, 2000), "fail") for _ in range(9)]
    passes = [record("k", rows) for rows in range(1, 2000)]
    others = [record("other", 5), record("k", 5, "oom"), replace(record("k", 5), case=case(5, grad=True))]
    store.append(tmp_path, rng.sample(everything := failures + passes + others, len(everything)))
    found = shelved(tmp_path, 20)
    assert Counter(found[:9]) == Counter(failures)
    assert len(found) == 29
    assert {dict(r.case.dims)["rows"].bit_length() for r in found[9:]} == set(range(1, 12))
    assert Counter(shelved(tmp_path, 10**6)) == Counter(failures + passes)


def test_a_file_that_another_program_rewrote_is_read_without_its_index(tmp_path):
    store.append(tmp_path, [record("k", rows, stack=replace(H100, torch=str(rows % 3))) for rows in range(1, 9)])
    (path,) = tmp_path.rglob("*.parquet")
    footer = pq.read_metadata(path).metadata
    pq.write_table(pq.read_table(path).slice(3).replace_schema_metadata(footer), path)
    assert Counter(shelved(tmp_path, 99)) == Counter(store.read(tmp_path, "rms_norm"))
    assert len(shelved(tmp_path, 99)) == 5


WRITERS = """
import itertools, os, sys
from pathlib import Path
from popcorn._records import store
from support.records import record
import pyarrow.parquet

for writer in range(8):
    if os.fork() == 0:
        for rows in itertools.count(1):
            store.append(Path(sys.argv[1]), [record(str(writer), rows)])
            os.write(1, f"{os.getpid()} {writer} {rows}\\n".encode())
"""


def test_writers_killed_at_random_lose_no_finished_record(tmp_path, recwarn):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    command = [sys.executable, "-c", WRITERS, tmp_path]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        lines, rng = [], random.Random(0)
        while len({line[0] for line in lines}) < 8 or len(lines) < 60:
            lines.append(process.stdout.readline().split())
        for pid in {line[0] for line in lines}:
            time.sleep(rng.uniform(0, 0.1))
            os.kill(int(pid), signal.SIGKILL)
        lines += [line.split() for line in process.stdout]
    stored = {(r.impl, dict(r.case.dims)["rows"]) for r in store.read(tmp_path, "rms_norm")}
    assert stored >= {(writer, int(rows)) for _, writer, rows in lines}
    assert not recwarn
