"""Runs resumable jobs through submitit, and starts them again when they are pre-empted or out of time."""

import contextlib
import shlex
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_MOST_TIME_LIMITS = 24  # that one job may run into; pre-emptions are not counted
_POLL_SECONDS = {"slurm": 10.0, "local": 0.2}
_LAST_SIGNAL_SECONDS = 120  # Slurm kills a job 30 seconds after SIGTERM, unless a site has changed that


@dataclass(frozen=True)
class Resources:
    cluster: str  # "slurm", or "local" for this machine
    minutes: int
    cpus: int
    gpus: int
    sbatch: Mapping[str, str | bool] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)  # for local jobs


class _Terminated(BaseException):
    pass


@dataclass(frozen=True)
class _Job:
    work: Callable[[], object]  # saves its progress, also when an exception stops it, and resumes from there

    def __call__(self) -> None:
        signal.signal(signal.SIGTERM, _terminate)
        try:
            self.work()
        except _Terminated:
            # Progress is saved by now. Wait for Slurm to requeue the job, or to signal submitit to do so.
            time.sleep(_LAST_SIGNAL_SECONDS)
            raise SystemExit(128 + signal.SIGTERM) from None

    def checkpoint(self) -> Any:
        """Called by submitit before it requeues the job, which makes Slurm send SIGTERM."""
        from submitit.helpers import DelayedSubmission

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return DelayedSubmission(self)


def _terminate(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Terminated


def run_jobs(
    works: Sequence[Callable[[], object]], resources: Resources, logs: Path
) -> Generator[str | None, None, None]:
    """Yields, as each job ends, what went wrong with it or None. Closing the iterator cancels the rest.

    Raises OSError if the jobs cannot be submitted.
    """
    name = f"popcorn-{uuid.uuid4().hex[:8]}"
    # Local jobs would share the GPUs and spoil each other's timings, so they take turns.
    for batch in [works] if resources.cluster == "slurm" else [[work] for work in works]:
        jobs = _submit([_Job(work) for work in batch], resources, logs, name)
        try:
            while jobs:
                time.sleep(_POLL_SECONDS[resources.cluster])
                for job in _ended(jobs, resources.cluster, name):
                    jobs.remove(job)
                    yield _problem(job)
        finally:
            for job in jobs:
                job.cancel(check=False)


def _submit(jobs: Sequence[_Job], resources: Resources, logs: Path, name: str) -> list[Any]:
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    options: dict[str, Any] = {f"{resources.cluster}_max_num_timeout": _MOST_TIME_LIMITS}
    if resources.environment:
        # submitit overwrites CUDA_VISIBLE_DEVICES with 0, 1, ..., and its own option for that takes no UUIDs.
        assignments = [f"{name}={value}" for name, value in resources.environment.items()]
        options["local_python"] = shlex.join(["env", *assignments, sys.executable])
    try:
        executor = submitit.AutoExecutor(logs, resources.cluster, **options)
        executor.update_parameters(
            name=name,
            timeout_min=resources.minutes,
            cpus_per_task=resources.cpus,
            tasks_per_node=1,
            stderr_to_stdout=True,
            slurm_additional_parameters={"requeue": True, **resources.sbatch},
            **({"gpus_per_node": resources.gpus} if resources.gpus else {}),
        )
        with executor.batch():
            submitted = [executor.submit(job) for job in jobs]
    except (FailedJobError, FailedSubmissionError, RuntimeError) as error:
        raise OSError(f"cannot submit the jobs: {error}") from error
    return submitted


def _ended(jobs: Sequence[Any], cluster: str, name: str) -> list[Any]:
    if cluster != "slurm":
        return [job for job in jobs if job.done()]
    # submitit asks sacct, which knows nothing on a cluster without accounting.
    command = ["squeue", "--noheader", "--all", "--array", "--format=%i", f"--name={name}"]
    queue = subprocess.run(command, capture_output=True, text=True)
    return [] if queue.returncode else [job for job in jobs if job.job_id not in queue.stdout.split()]


def _problem(job: Any) -> str | None:
    from submitit.core.utils import pickle_load

    outcome, trace = "", "it was cancelled, killed or not requeued"
    with contextlib.suppress(FileNotFoundError):
        next(job.paths.folder.iterdir(), None)  # refreshes a network file system's cached listing
        outcome, trace = pickle_load(job.paths.result_pickle)
    if outcome == "success":
        return None
    return f"job {job.job_id} did not finish ({trace.strip().splitlines()[-1]}); see {job.paths.stdout}"
