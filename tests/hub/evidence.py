"""Made-up records of real code on this CPU, which live only in a test's temporary folder."""

from dataclasses import replace

import torch

import popcorn
from popcorn._config import current_policy
from popcorn._records import pulled, store
from popcorn._records.record import Record, Timing, stack_of
from popcorn._registry import code_of
from popcorn.spec._case import Case

CPU = stack_of(torch.device("cpu"))


def record(impl, rows, ms=None, status="pass", op="rms_norm", **changes):
    router = popcorn.KERNELS[op]._router
    tensors = [name for name, param in router.spec.tensors.items() if not param.type.optional]
    case = Case.of({"rows": rows, "hidden": 64}, dict.fromkeys(tensors, "float32"), {}, False)
    code, timing = code_of(router.spec, router.implementations()[impl]), ms and Timing(ms, 0.0, 0.0, 0.0, 0.0, None)
    return replace(Record(op, impl, code, CPU, case, status, timing=timing), **changes)


def crossing():
    """aten wins from 64 rows on, and is wrong at 4096."""
    sizes = (2, 16, 128, 1024)
    timed = [record("torch", rows, rows / 64) for rows in sizes] + [record("aten", rows, 1.0) for rows in sizes]
    return [*timed, record("aten", 4096, status="fail", detail="output 0 is off by 3")]


def choices():
    op = popcorn.KERNELS["rms_norm"]
    op._router.refresh()
    return [op.explain(torch.empty(rows, 64), torch.empty(64)).winner for rows in (2, 9, 128, 500, 1024, 4096)]


def keep(records):
    store.append(store.local_store(current_policy().cache_dir), records)


def pulled_records():
    folders = pulled.stores(current_policy().cache_dir)
    return {r for folder in folders for op in store.ops_in(folder) for r in store.read(folder, op)}


def dataset(folder, records):
    """The files of a dataset that holds the records, by name."""
    store.append(folder / "v1", records)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.parquet")}
