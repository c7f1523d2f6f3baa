"""Made-up records, which live only in a test's memory or temporary folder."""

from popcorn._records.record import Code, Record, Stack, Timing
from popcorn.spec._case import Case

H100 = Stack("cuda", "NVIDIA H100 80GB HBM3", "sm_90", "2.11.0+cu130", "3.6.0")
CODE = Code("fingerprint", "", "contract")


def case(rows, hidden=1024, grad=False):
    return Case.of({"rows": rows, "hidden": hidden}, {"x": "bfloat16", "weight": "bfloat16"}, {}, grad)


def record(impl, rows, status="pass", ms=None, hidden=1024, host=0.0, peak=None, stack=H100, code=CODE):
    timing = None if ms is None else Timing(ms, 0.0, 0.0, 0.0, host, peak)
    return Record("rms_norm", impl, code, stack, case(rows, hidden), status, timing=timing)
