"""A toy op with made-up records of every state, which live only in a test's memory or temporary folder."""

from dataclasses import replace

from popcorn._records.record import JOB, Record, Stack, Timing
from popcorn._registry import code_of
from popcorn.spec._case import Case
from support.records import H100
from support.toy import formula, make_op

UNKNOWN_GPU = Stack("cuda", "Another GPU", "sm_120", "2.11.0+cu130", "3.6.0")


def toy_op():
    op = make_op(shapes=[{"hidden": (1024, 4096), "rows": (8, 512, 32768)}])
    for name in ("nimble", "steady", "wrong"):
        op.register(name)(formula)
    return op


def case(rows, hidden=1024, dtype="bfloat16", grad=False):
    return Case.of({"rows": rows, "hidden": hidden}, {"x": dtype, "gain": dtype}, {}, grad)


def record(op, impl, case, ms=None, status="pass", peak=2**20, stack=H100, host=0.0, **fields):
    code = code_of(op._spec, op._router.implementations()[impl])
    timing = ms and Timing(ms, 0.0, 2 * ms * case.grad, 0.0, host, peak)
    return Record(op.__name__, impl, code, stack, case, status, timing=timing, **fields)


def stale(record):
    return replace(record, code=replace(record.code, fingerprint="earlier"))


def toy_records(op):
    """`nimble` wins small calls and `steady` large ones. `wrong` is the fastest wherever it must not count."""
    times = {"torch": (0.04, 0.08, 0.8), "nimble": (0.01, 0.02, 0.4), "steady": (0.02, 0.04, 0.1)}
    return [
        *(
            record(op, impl, case(rows), ms, peak=2**20 if impl == "torch" else 2**22)
            for impl, series in times.items()
            for rows, ms in zip((8, 512, 32768), series, strict=True)
        ),
        record(op, "wrong", case(8), 0.001),
        record(op, "wrong", case(8), status="fail", detail="the output is off"),
        stale(record(op, "wrong", case(512), 0.001)),
        record(op, "wrong", case(32768), status="unsupported", detail="takes few rows, got rows=32768"),
        record(op, "steady", case(8).having("strided"), status="crash", detail="an illegal address"),
        record(op, "torch", case(512, 4096), 0.5),
        record(op, "nimble", case(512, 4096), status="oom", detail="no room"),
        record(op, "steady", case(8, 4096), depth=JOB),
        *(record(op, impl, case(8, grad=True), ms) for impl, ms in (("torch", 1.0), ("steady", 0.5))),
        *(record(op, impl, case(8, dtype="float32"), ms) for impl, ms in (("torch", 1.0), ("nimble", 3.0))),
        *(record(op, impl, case(8), ms, stack=UNKNOWN_GPU) for impl, ms in (("torch", 1.0), ("steady", 0.2))),
    ]
