"""What dispatch itself costs: a warm call, a new size, and the import. On a GPU, also the wall time of small calls.

python benchmarks/overhead.py [--device D] [--rows N] [OP...]
"""

import argparse
import functools
import statistics
import subprocess
import sys
import time
import timeit
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

import popcorn
from popcorn._autograd import as_tuple
from popcorn._registry import IMPLEMENTATIONS
from popcorn._text import table
from popcorn.bench._cases.grid import dtypes_for, modes, real_cases, template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.sizes import edge, is_valid, resize
from popcorn.bench._devices import resolve_device
from popcorn.impls import FIRST_PARTY
from popcorn.spec._binding import differentiable
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

OPS = ("softmax", "rms_norm", "add_rms_norm", "swiglu", "rope", "linear_cross_entropy", "attn", "gated_delta_rule")
PEERS = ("aten", "liger")
_SMALL_ROW = 2**20  # elements; large weights take the device longer to read than the call takes the host
_CHAIN = 16  # calls under one backward pass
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
    misses = []
    for _ in range(50):
        router.cache.clear()
        first, second = (timeit.timeit(lambda: op(*values), number=1) for _ in range(2))
        misses.append((first - second) * 1e6)
    return warm, statistics.median(misses)


def wall_microseconds(fn: Callable[[], Any], calls: int = 200) -> float:
    """Back to back, so it is the longer of the host's time and the device's."""
    samples = []
    for _ in range(6):  # the first compiles, and records the replay
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            fn()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(samples[1:])


def training_microseconds(fn: Callable[..., Any], spec: Spec, arguments: dict[str, Any]) -> float:
    """Forward and backward. Several calls share the start of autograd's engine, as a model's do."""
    copies = [{k: x.detach() if torch.is_tensor(x) else x for k, x in arguments.items()} for _ in range(_CHAIN)]
    leaves = [x.requires_grad_() for copy in copies for x in differentiable(spec, copy).values()]
    calls = [tuple(copy.values()) for copy in copies]
    live = [i for i, y in enumerate(as_tuple(fn(*calls[0]))) if y is not None and y.requires_grad]
    seeds = [torch.randn_like(as_tuple(fn(*calls[0]))[i]).contiguous() for i in live] * _CHAIN

    def step() -> None:
        results = [as_tuple(fn(*values)) for values in calls]
        torch.autograd.grad([outputs[i] for outputs in results for i in live], leaves, seeds, allow_unused=True)

    return wall_microseconds(step, calls=4) / _CHAIN


def small_case(spec: Spec, rows: int) -> Case | None:
    """The first real model's sizes, with one token for each of `rows` sequences. None if that isn't small."""
    case = real_cases(spec, template(spec, spec.options[0], torch.bfloat16), "cuda")[0]
    small = resize(spec, case, {**dict.fromkeys(spec.varying, 1), spec.outermost: rows})
    return small if is_valid(spec, small) and sum(spec.elements(spec.facts(small))) <= rows * _SMALL_ROW else None


def small_call(name: str, backend: str, case: Case, device: torch.device) -> str:
    op = popcorn.KERNELS[name]
    arguments = draw(op._spec, case, device)
    values = tuple(arguments.values())
    # Called as a model would call it, with the backend in place of what the records would choose.
    call = eval(f"lambda {', '.join(arguments)}: op({', '.join(arguments)}, backend={backend!r})", {"op": op})
    try:
        with torch.no_grad():
            forward = wall_microseconds(functools.partial(call, *values))
        trains = modes(op._spec, case)[0].grad
        return f"{forward:.1f}" + (f" / {training_microseconds(call, op._spec, arguments):.0f}" if trains else "")
    except popcorn.DispatchError:
        return "-"


def small_calls(names: Sequence[str], rows: int, device: torch.device) -> str:
    x = torch.randn(rows, 4096, device=device, dtype=torch.bfloat16)
    pair = {"a": x, "b": x.clone()}
    add = wall_microseconds(functools.partial(torch.add, x, x))
    product = training_microseconds(torch.mul, popcorn.KERNELS["swiglu"]._spec, pair)
    lines = [("op", *FIRST_PARTY, *PEERS)]
    for name in names:
        if case := small_case(popcorn.KERNELS[name]._spec, rows):
            lines.append((name, *(small_call(name, backend, case, device) for backend in (*FIRST_PARTY, *PEERS))))
    heading = f"Wall time in us for {rows} rows of bfloat16, dispatch included: forward / forward and backward"
    return f"{heading}\ntorch.add: {add:.1f}; torch.mul with its backward: {product:.0f}\n{table(lines)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--rows", type=int, default=8, help="of a small call")
    parser.add_argument("ops", nargs="*", help="for the small calls; by default all that have a first-party kernel")
    given = parser.parse_args()
    device = resolve_device(given.device)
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
    if device.type == "cuda":
        names = given.ops or sorted(name for name, impls in IMPLEMENTATIONS.items() if FIRST_PARTY[0] in impls)
        with torch.cuda.device(device):
            print(small_calls(names, given.rows, device))


if __name__ == "__main__":
    main()
