"""Runs a candidate on the whole grid."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from popcorn._loop import candidate
from popcorn._loop.child import Job
from popcorn._records.record import FAILURES, INCONCLUSIVE, PROBED, Record, stack_of
from popcorn._registry import IMPLEMENTATIONS, code_of, runner, unavailable
from popcorn.bench._cases.grid import TIERS
from popcorn.bench._fill import Request, fill
from popcorn.bench._grading.tiling import is_at_a_limit
from popcorn.bench._stores import known_records
from popcorn.bench._workers.run import Settings
from popcorn.bench._workers.schedule import Schedule
from popcorn.kernels._op import KERNELS
from popcorn.plugin import Implementation

BARRING = (*FAILURES, "bench_error")


def register(op: str, path: Path) -> Implementation:
    """Register the candidate in this process, if nothing has. Raises whatever importing it does."""
    impl = candidate.load(KERNELS[op], path)
    runner(KERNELS[op]._spec, impl)
    IMPLEMENTATIONS[op][impl.name] = impl
    return impl


def whole_grid(
    job: Job,
    impl: Implementation,
    out: Path | None,
    workers: int | None,
    execute: Callable[[Schedule, Settings], list[Record]],
) -> list[Record]:
    """The records of the candidate's current code on this stack. Cases that have one are not measured again."""
    op = KERNELS[job.op]
    if reason := unavailable(impl.backend, job.device.type):
        raise ValueError(f"{job.op}: {job.path} is registered as {impl.name}, which {reason}")
    with tempfile.TemporaryDirectory() as scratch:
        store, setup = out or Path(scratch), functools.partial(register, job.op, job.path)
        settings = Settings(job.device, store, timeout=job.timeout, workers=workers, modules=job.modules, setup=setup)
        fill(Request([op], [impl.name], TIERS), settings, execute)
        records = known_records([job.op], [store])
    subject = impl.name, code_of(op._spec, impl), stack_of(job.device)
    own = [r for r in records if (r.impl, r.code, r.stack) == subject and (r.status != "pass" or r.depth == PROBED)]
    # A store drops an inconclusive record once its case is timed. Cases at a size limit are graded but never timed,
    # so their inconclusive records are dropped here.
    settled = {r.case for r in own if r.status == "pass" and is_at_a_limit(op._spec, r.case)}
    return [r for r in own if r.status not in INCONCLUSIVE or r.case not in settled]


def is_promoted(records: list[Record]) -> bool:
    statuses = {record.status for record in records}
    return "pass" in statuses and not statuses.intersection(BARRING)
