"""One experiment: runs the candidate, decides between KEEP and REVERT, and logs it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from popcorn._loop import log, trial
from popcorn._loop.child import Job
from popcorn._loop.verdict import REVERT, judge, total_ms
from popcorn._records.record import now, stack_of
from popcorn.bench._devices import isolated
from popcorn.kernels._op import KERNELS
from popcorn.spec._case import Case


class NoVerdict(Exception):
    """The machine or the harness kept a case from being judged, and no other case shows a fault."""


def experiment(
    job: Job, cases: Sequence[Case], reps: int, peer: str | None, path: Path, tag: str, note: str
) -> log.Entry:
    with isolated(job.device):
        results, fingerprint = trial.run(job, cases, reps, peer)
    if {result.status for result in results} - {"pass"} == {"bench_error"}:
        raise NoVerdict(next(f"on {r.case}: {r.detail}" for r in results if r.status != "pass"))
    results = [replace(r, status="error") if r.status == "bench_error" else r for r in results]
    stack, peer_times = stack_of(job.device), [result.vs_ms for result in results if result.vs_ms]
    entry = log.Entry(
        op=job.op,
        date=now().isoformat(),
        contract=KERNELS[job.op]._spec.contract,
        device=stack.device,
        backward=any(case.grad for case in cases),
        reps=reps,
        cases=results,
        verdict=REVERT,
        total_ms=total_ms(results),
        vs=peer,
        vs_total_ms=sum(peer_times) if len(peer_times) == len(results) else None,
        tag=tag,
        note=note,
        candidate=str(job.path.relative_to(Path.cwd()) if job.path.is_relative_to(Path.cwd()) else job.path),
        fingerprint=fingerprint,
        torch=stack.torch,
        triton=stack.triton,
    )
    best = log.best_kept(log.read(path, job.op), entry.series)
    entry = replace(entry, **asdict(judge(results, best.cases if best else None)))
    log.append(path, entry)
    return entry
