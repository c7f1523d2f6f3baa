"""`popcorn bench submit`."""

import argparse
import contextlib
import functools
import importlib
import importlib.util
import math
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from popcorn._cli import measure
from popcorn._cli.common import UsageError, check_backends, command, find_ops, positive, warn
from popcorn._config import current_policy
from popcorn._records import store
from popcorn.bench import _stores
from popcorn.bench._cases.grid import TIERS
from popcorn.bench._workers.cluster import Resources, run_jobs
from popcorn.bench._workers.gpus import free_gpus, only
from popcorn.bench._workers.process import START_SECONDS, Ended, Raised, Worker

GROUP = "bench"

_RESERVED = ("array", "job_name", "output", "error", "signal", "time")


def add_to(commands: Any) -> None:
    parser = command(commands, "submit", submit)
    measure.add_work_options(parser)
    number: dict[str, Any] = {"type": positive(int), "metavar": "N"}
    parser.add_argument("--shards", **number, default=8, help="how many jobs; 8 by default")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="what the jobs measure on")
    parser.add_argument("--gpus", **number, default=1, help="for each job; 1 by default")
    parser.add_argument("--cpus", **number, help="for each job; 8 for each GPU by default")
    parser.add_argument("--minutes", **number, default=120, help="after which a job queues again; 120 by default")
    parser.add_argument(
        "--sbatch",
        type=_sbatch_option,
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="an option of sbatch, such as partition=gpu or exclusive; may repeat",
    )
    parser.add_argument("--folder", type=Path, metavar="DIR", help="for logs and shards; every node must see it")
    parser.add_argument("--cluster", choices=("slurm", "local"), default="slurm", help="local runs the jobs here")


def _sbatch_option(text: str) -> tuple[str, str | bool]:
    if not (found := re.fullmatch(r"(?:--)?([a-z][a-z-]*)(?:=(.+))?", text)):
        raise argparse.ArgumentTypeError(f"write NAME or NAME=VALUE, such as partition=gpu; got {text!r}")
    if (name := found[1].replace("-", "_")) in _RESERVED:
        raise argparse.ArgumentTypeError(f"Popcorn sets {found[1]} itself; see --minutes, --shards and --folder")
    return name, found[2] or True


def submit(options: argparse.Namespace) -> int:
    """Spread `fill` over the jobs of a Slurm cluster, wait for them and merge their records.

    A job that is pre-empted or out of time queues again and resumes. Exits with 1 if a kernel fails or a job doesn't
    finish; running the command again measures what is left.
    """
    ops = find_ops(options.ops)
    check_backends(options.backend, ops)
    measure.named_cases(ops, options.case)
    _require_tools(options.cluster)
    gpus = options.gpus * (options.device == "cuda")
    environment = _local_gpus(gpus) if gpus and options.cluster == "local" else {}
    target = measure.target_of(options).absolute()
    measure.require_writable(target)
    parent = (options.folder or current_policy().cache_dir / "jobs").absolute()
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
    shards = [folder / "shards" / str(index) for index in range(options.shards)]
    cpus = options.cpus or 8 * options.gpus
    shared = {"workers": options.workers or max(1, cpus // options.gpus), "limit": None, "budget": math.inf}
    works = [
        functools.partial(_fill, {**vars(options), **shared, "out": out, "shard": (i, len(shards))}, target, sys.path)
        for i, out in enumerate(shards)
    ]
    resources = Resources(options.cluster, options.minutes, cpus, gpus, dict(options.sbatch), environment)
    by_hand = f"popcorn bench merge --out {shlex.quote(str(target))} {shlex.quote(str(folder))}/shards/*"
    warn(f"Submitting {len(works)} jobs. If this process is lost, merge them later with\n  {by_hand}")
    unfinished = 0
    try:
        with contextlib.closing(run_jobs(works, resources, folder / "logs")) as outcomes:
            for done, problem in enumerate(outcomes, 1):
                unfinished += bool(problem)
                warn(f"{done} of {len(works)}: {problem or 'a job has finished'}")
    finally:
        _stores.merge(shards, target)
    records = store.distinct(r for shard in shards for op in store.ops_in(shard) for r in store.read(shard, op))
    status = measure.report(records, target, options.json, options.modules) if records or not unfinished else 1
    if unfinished:
        raise OSError(f"{unfinished} of {len(works)} jobs did not finish; run the command again to do what is left")
    return status


def _require_tools(cluster: str) -> None:
    if not importlib.util.find_spec("submitit"):
        raise UsageError("`bench submit` needs the core's slurm extra; run `pip install submitit`")
    if cluster == "slurm" and not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
        raise UsageError("Slurm's commands are not on the PATH; use a login node, or `popcorn bench fill` on this one")


def _local_gpus(wanted: int) -> dict[str, str]:
    """The environment that gives a local job some of the GPUs that this process may use, free ones first."""
    if (count := torch.cuda.device_count()) < wanted:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        limit = "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible!r}"
        step = "lower --gpus" if count else "use --device cpu"
        raise UsageError(f"each job needs {wanted} of this machine's GPUs, and it has {count}{limit}; {step}")
    free = _free_indices() if count > wanted else []
    return only(sorted(range(count), key=lambda index: index not in free)[:wanted])


def _free_indices() -> list[int]:
    """The indices of the free GPUs. A subprocess asks, because asking leaves a CUDA context on each GPU."""
    with Worker() as worker, contextlib.suppress(Ended, Raised):
        worker.send(free_gpus)
        return [device.index for device in worker.receive(START_SECONDS)]
    return []


def _fill(options: dict[str, Any], target: Path, path: Sequence[str]) -> None:
    """What one cluster job runs: `fill` on its shard of the grid."""
    sys.path += [entry for entry in map(os.path.abspath, path) if entry not in sys.path]
    for module in options["modules"]:
        importlib.import_module(module)
    devices, depth = measure.every_device(options["device"]), TIERS if options["depth"] is None else options["depth"]
    measure.measured(argparse.Namespace(**options), devices, depth, resume=True, also_known=[target])
