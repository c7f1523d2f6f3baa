"""How an op's first call grows with the number of records.

    python benchmarks/records.py [--rows N]

It writes made-up records of rms_norm into temporary stores, N of them and ten times as many, and times the first
call in new processes. They are either one machine's, at ever new lengths, or those of many machines.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

import popcorn
from popcorn._records import store
from popcorn._records.record import Record, Timing, stack_of
from popcorn._registry import code_of
from popcorn._text import table
from popcorn.spec._case import Case

_FIRST_CALL = """
import time, warnings, torch, popcorn
warnings.simplefilter("ignore")
x, weight = torch.randn(64, 1024), torch.randn(1024)
start = time.process_time()
popcorn.kernels.rms_norm(x, weight)
took = time.process_time() - start
assert popcorn.kernels.rms_norm.explain(x, weight).winner == "aten"
print(took)
"""


def made_up(count: int, machines: int) -> Iterator[Record]:
    op, here = popcorn.KERNELS["rms_norm"], stack_of(torch.device("cpu"))
    impls = op._router.implementations()
    codes = {name: code_of(op._spec, impls[name]) for name in ("aten", "torch")}
    for stack in [here, *(replace(here, device=f"processor {n}") for n in range(1, machines))]:
        for rows in range(1, count // machines // len(codes) + 1):
            case = Case.of({"rows": rows, "hidden": 1024}, {"x": "float32", "weight": "float32"}, {}, grad=False)
            for slowness, (name, code) in enumerate(codes.items(), 1):
                timing = Timing(slowness * rows / 1000, 0.0, 0.0, 0.0, 0.0, None)
                yield Record("rms_norm", name, code, stack, case, "pass", timing=timing)


def first_call(count: int, machines: int) -> float:
    with tempfile.TemporaryDirectory() as cache:
        store.append(store.local_store(Path(cache)), made_up(count, machines))
        environment = {**os.environ, "POPCORN_CACHE_DIR": cache, "POPCORN_SKIP_REPORTS": "1"}
        return min(float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment)) for _ in "123")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000, metavar="N")
    count = parser.parse_args().rows
    rows = [("records of", f"{count:,}", f"{10 * count:,}", "ratio")]
    for label, machines in (("one machine", (1, 1)), ("1,000 a machine", (count // 1000, count // 100))):
        few, many = first_call(count, machines[0]), first_call(10 * count, machines[1])
        rows.append((label, f"{few * 1e3:.0f} ms", f"{many * 1e3:.0f} ms", f"{many / few:.2f}"))
    print(table(rows))


if __name__ == "__main__":
    main()
