"""Times every recurrence that has a `chunked` implementation beside its reference, forward and backward.

    python benchmarks/recurrences.py [OP...] [--device D] [--json]

Each op runs on one sequence, with its commonest options, at the first model size that it declares.
"""

import argparse
import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import popcorn
from popcorn._errors import unknown
from popcorn._registry import IMPLEMENTATIONS, runner
from popcorn._text import duration, size, table
from popcorn.bench._cases.grid import template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.sizes import resize
from popcorn.bench._devices import resolve_device
from popcorn.bench._timing.timer import Step
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

SHORT, LONG = 2048, 20480
REPEATS = 5


def recurrences() -> dict[str, Spec]:
    specs = {name: op._spec for name, op in popcorn.KERNELS.items() if "chunked" in IMPLEMENTATIONS[name]}
    return {name: spec for name, spec in sorted(specs.items()) if "states" in spec.derived}


def case_at(spec: Spec, seq: int) -> Case:
    model: dict[str, Any] = dict(spec.shapes[0])
    model = {name: model[twin] for name, twin in spec.twins.items() if twin in model} | model
    return resize(spec, template(spec, spec.options[0], torch.float32), model | {"batch": 1, "seq": seq})


def milliseconds(step: Step) -> float:
    """The best of a few runs. It is wall time, because issuing the work is most of what a reference costs."""

    def once() -> float:
        start = time.perf_counter()
        step()
        if step.device.type == "cuda":
            torch.cuda.synchronize(step.device)
        return (time.perf_counter() - start) * 1e3

    return min([once() for _ in range(1 + REPEATS)][1:])


def peak_bytes(step: Step) -> int:
    """The most memory that tensors hold at once during a step, beyond its inputs and the upstream gradients."""
    if step.device.type == "cuda":
        before = torch.cuda.memory_allocated(step.device)
        torch.cuda.reset_peak_memory_stats(step.device)
        step()
        return torch.cuda.max_memory_allocated(step.device) - before
    # The CPU's allocator keeps no statistics, but it reports every allocation and release to the profiler.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def measure(spec: Spec, device: torch.device) -> dict[str, Any]:
    def step(fn: Callable[..., Any], seq: int) -> Step:
        return Step(spec, fn, draw(spec, case_at(spec, seq), device), grad=True)

    chunked = runner(spec, IMPLEMENTATIONS[spec.name]["chunked"])
    row: dict[str, Any] = {"op": spec.name, "sizes": dict(spec.model_dims(case_at(spec, SHORT)))}
    row["reference_ms"] = milliseconds(step(spec.reference, SHORT))
    for prefix, seq in (("chunked", SHORT), ("long", LONG)):
        run = step(chunked, seq)
        row |= {f"{prefix}_ms": milliseconds(run), f"{prefix}_peak_bytes": peak_bytes(run)}
    return row | {"speedup": row["reference_ms"] / row["chunked_ms"]}


def cells(row: dict[str, Any]) -> list[str]:
    return [
        row["op"],
        duration(row["reference_ms"]),
        duration(row["chunked_ms"]),
        f"{row['speedup']:.1f}x",
        f"{duration(row['long_ms'])} ({row['long_ms'] / row['chunked_ms']:.1f}x)",
        size(row["chunked_peak_bytes"]),
        f"{size(row['long_peak_bytes'])} ({row['long_peak_bytes'] / row['chunked_peak_bytes']:.1f}x)",
        " ".join(f"{name}={value}" for name, value in row["sizes"].items()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: every recurrence with a chunked implementation")
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--json", action="store_true")
    options, specs = parser.parse_args(), recurrences()
    for name in set(options.ops) - set(specs):
        parser.error(unknown("chunked recurrence", name, specs))
    try:
        device = resolve_device(options.device)
    except ValueError as error:
        parser.error(str(error))

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs every start and stop
    names, rows = options.ops or list(specs), []
    for done, name in enumerate(names):
        print(f"[{done + 1}/{len(names)}] {name}", file=sys.stderr)
        rows.append(measure(specs[name], device))
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, threads={torch.get_num_threads()}"
    if options.json:
        print(
            json.dumps({"device": machine, "torch": torch.__version__, "tokens": [SHORT, LONG], "ops": rows}, indent=2)
        )
        return
    print(
        f"{machine}, torch {torch.__version__}, float32, batch 1, forward and backward, {SHORT:,} tokens unless noted"
    )
    long = f"at {LONG:,}"
    print(table([["op", "reference", "chunked", "speedup", long, "peak memory", long, "sizes"], *map(cells, rows)]))


if __name__ == "__main__":
    main()
