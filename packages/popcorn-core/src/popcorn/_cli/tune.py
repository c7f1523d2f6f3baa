"""`popcorn bench tune`."""

import argparse
from pathlib import Path
from typing import Any

from tqdm import tqdm

from popcorn._cli.common import (
    UsageError,
    command,
    find_device,
    find_ops,
    positive,
    print_json,
    print_rows,
    require_writable_file,
    warn,
)
from popcorn._records.record import stack_of
from popcorn._runtime import tuning
from popcorn.bench._timing import tuner
from popcorn.bench._workers.turns import Lost, in_turns
from popcorn.impls import FIRST_PARTY

GROUP = "bench"


def add_to(commands: Any) -> None:
    parser = command(commands, "tune", tune)
    parser.add_argument("ops", nargs="*", metavar="OP", help="all of them by default")
    parser.add_argument("--device", metavar="D", help="the GPU by default")
    parser.add_argument("--workers", type=positive(int), metavar="N", help="by default they fill the cores")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the table here, and leave Popcorn's as it is")


def tune(options: argparse.Namespace) -> int:
    """Measure the launch settings of Popcorn's own kernels, and update its table for this architecture.

    The kernels whose settings change are new code, so run `popcorn bench fill` afterwards.
    """
    device = find_device(options.device)
    series = tuner.series_for(find_ops(options.ops), FIRST_PARTY, stack_of(device))
    if not series:
        raise UsageError(f"no kernel of Popcorn's own runs these ops on {device}; see `popcorn list`")
    arch = tuning.architecture(-1 if device.type == "cpu" else device.index)
    target, shipped = options.out or tuning.TABLES / f"{arch}.json", tuning.tables().get(arch, {})
    require_writable_file(target)
    sweeps, lost = [], 0
    for found in tqdm(in_turns(series, tuner.prepare, device, options.workers), unit="sweep", disable=None):
        if isinstance(found, Lost):
            lost += 1
            warn(f"{found.job.op} {found.job.impl} on {found.job.cases[0]}: {found.reason}")
        else:
            sweeps.append(found)
    best = tuner.best_of(sweeps)
    tuning.write(target, tuner.updated(shipped, best))
    rows = [
        {"tunable": sweep.name, "key": sweep.key, "setting": setting, "over_default": round(ratio, 3)}
        for sweep in best
        for setting, ratio in sweep.ratios.items()
    ]
    if options.json:
        print_json({"table": str(target), "results": rows})
    elif rows:
        print_rows(rows)
        print(f"\nThe table is in {target}.")
    else:
        print("These kernels have no settings to choose from.")
    return int(lost > 0)
