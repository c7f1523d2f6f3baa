"""What the benchmarks that time seeded workloads beside other libraries share: lengths, options, the run, the means."""

import argparse
import json
import random
import statistics
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from popcorn._records.record import stack_of
from popcorn._text import table
from popcorn.bench._devices import resolve_device
from popcorn.bench._workers.turns import Lost, Prepare, in_turns

OURS = "ours"
Arguments = dict[str, Any]
Row = dict[str, Any]
Job = tuple[str, tuple[Any, ...]]  # a library, and workloads that share its compiled kernels


class Lengths:
    """Seeded lengths of sequences. `scale` shrinks them, for a rehearsal."""

    def __init__(self, seed: int | str, scale: float) -> None:
        self._rng, self._scale = random.Random(seed), scale

    def about(self, tokens: int) -> int:
        return int(tokens * self._rng.uniform(0.85, 1.15))

    def sized(self, tokens: float) -> int:
        return max(1, int(tokens * self._scale))

    def rows(self, count: int, longest: int, least: float) -> tuple[int, ...]:
        """The first is the longest, and the others have at least the share `least` of it."""
        return self.sized(longest), *(self.sized(longest * self._rng.uniform(least, 1)) for _ in range(count - 1))

    def documents(self, total: int, mean: float, spread: float) -> tuple[int, ...]:
        """Log-normal, with `spread` as σ."""
        lengths = [self._rng.lognormvariate(0, spread) for _ in range(round(total / mean))]
        return tuple(self.sized(total * n / sum(lengths)) for n in lengths)


def parser_for(description: str | None, timeout: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="picks the lengths")
    parser.add_argument("--only", default="", metavar="TEXT", help="the workloads with this in their section or name")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every length")
    parser.add_argument("--device")
    parser.add_argument("--workers", type=int, help="processes that compile")
    parser.add_argument("--timeout", type=float, default=timeout, help="seconds for one job to compile")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every time here, as it is found")
    parser.add_argument("--load", type=Path, nargs="+", metavar="FILE", help="show what --json wrote; time nothing")
    return parser


def gpu(parser: argparse.ArgumentParser, options: argparse.Namespace) -> torch.device:
    if (device := resolve_device(options.device)).type != "cuda":
        parser.error("this needs a GPU; --load shows an earlier run")
    return device


def load(parser: argparse.ArgumentParser, files: Sequence[Path]) -> dict[str, Any]:
    """The parts of one run, joined."""
    parts = [json.loads(file.read_text()) for file in files]
    for key in ("device", "seed", "scale"):
        if len(values := {part[key] for part in parts}) > 1:
            parser.error(f"the files differ in {key} ({', '.join(sorted(map(str, values)))}); load them one by one")
    return parts[0] | {"times": [row for part in parts for row in part["times"]]}


def time_jobs(
    jobs: Sequence[Job], prepare: Prepare[Job, Row], device: torch.device, options: argparse.Namespace, **more: Any
) -> dict[str, Any]:
    """The run, with `more` and its rows under "times". A row with a "failure" is printed instead."""
    found = {"device": stack_of(device).device, "seed": options.seed, "scale": options.scale, **more, "times": []}
    torch.cuda.empty_cache()
    for row in in_turns(jobs, prepare, device, options.workers, options.timeout):
        if isinstance(row, Lost):
            library, (work, *_) = row.job
            print(f"{library} on {work.section}, {work.name}: {row.reason}", file=sys.stderr)
        elif "failure" in row:
            print(row["failure"], file=sys.stderr)
        else:
            found["times"].append(row)
            if options.json:
                options.json.write_text(json.dumps(found))
    return found


def lead(best: Mapping[str, Row], peers: Collection[str]) -> float | None:
    """The fastest of these peers' time over ours."""
    times = [best[peer]["ms"] for peer in peers if peer in best]
    return min(times) / best[OURS]["ms"] if times and OURS in best else None


def means(leads: Mapping[tuple[str, str], Sequence[float]]) -> str:
    """A line for each section and rival that has any ratios."""
    lines = [("section", "ours against", "cases", "geometric mean", "at worst")]
    for labels, ratios in leads.items():
        if ratios:
            lines.append((*labels, str(len(ratios)), f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"))
    return table(lines)
