"""What dispatch itself costs: a warm call, a new size, and the import.

python benchmarks/overhead.py [--device D]
"""

import argparse
import statistics
import subprocess
import sys
import time
import timeit
import warnings
from collections.abc import Callable
from typing import Any

import torch
from dispatch import OPS

import popcorn
from popcorn._text import table
from popcorn.bench._devices import resolve_device
from popcorn.bench._grid import dtypes_for, template
from popcorn.bench._inputs import draw
from popcorn.bench._sizes import edge

_IMPORTS = (
    "import time; a = time.perf_counter(); import torch; b = time.perf_counter(); import popcorn; "
    "print(b - a, time.perf_counter() - b)"
)


def microseconds(fn: Callable[..., Any], *args: Any) -> float:
    return min(timeit.repeat(lambda: fn(*args), number=2000, repeat=15)) / 2000 * 1e6


def nothing(*args: Any) -> None:
    pass


def overheads(name: str, device: torch.device) -> tuple[float, float]:
    """Microseconds that dispatch adds to a warm call, and that it takes to decide on a new size."""
    op = popcorn.KERNELS[name]
    spec, router = op._spec, op._router
    case = edge(spec, template(spec, spec.options[0], dtypes_for(device.type)[0]), "aligned")
    assert case
    values = tuple(draw(spec, case, device).values())
    op(*values)
    op(*values)
    # The real key and lookup, ending in a function that does nothing, so that the kernel's noise stays out.
    router.cache.update(dict.fromkeys(router.cache, nothing))
    warm = microseconds(op, *values) - microseconds(nothing, *values)
    router.cache.clear()
    misses = []
    for _ in range(50):
        start = time.perf_counter()
        router.explain(values, None, None, None)
        misses.append((time.perf_counter() - start) * 1e6)
    return warm, statistics.median(misses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    device = resolve_device(parser.parse_args().device)
    warnings.simplefilter("ignore", popcorn.UnvalidatedWarning)
    one = torch.ones(1, device=device)
    add = microseconds(torch.add, one, one) - microseconds(nothing, one, one)
    rows = [("op", "warm call adds", "times torch.add", "new size")]
    for name in OPS:
        warm, miss = overheads(name, device)
        rows.append((name, f"{warm:.2f} us", f"{warm / add:.2f}", f"{miss:.0f} us"))
    print(f"torch.add on one element on {device}: {add:.2f} us\n{table(rows)}")
    runs = [subprocess.check_output([sys.executable, "-c", _IMPORTS], text=True).split() for _ in range(3)]
    for_torch, for_popcorn = (min(float(run[i]) for run in runs) for i in (0, 1))
    print(f"import torch: {for_torch:.3f} s; then popcorn: {for_popcorn:.3f} s ({for_popcorn / for_torch:.1%})")


if __name__ == "__main__":
    main()
