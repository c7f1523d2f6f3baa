"""Compiles, without a GPU, the Triton and CUDA kernels that `popcorn bench fill` would compile on an H100 or H200.

    TRITON_CACHE_DIR=/tmp/kernels python tools/precompile.py OP... [--backend NAME] [--depth N] [--case CASE]

Copy that folder to the same path on the GPU's machine, and set the variable there too. Both need the same version of
Triton. CUDA kernels go to `cuda` in Popcorn's cache folder, and need the same version of NVRTC. The implementations'
host code runs on tensors without data, so a call that reads values is skipped.
"""

import argparse
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import popcorn
from popcorn._autograd import as_tuple
from popcorn._errors import one_line
from popcorn._records.record import Stack
from popcorn._registry import IMPLEMENTATIONS
from popcorn._runtime import launch, tensor_maps, tuning
from popcorn._runtime.nvrtc_kernel import Kernel, Variant
from popcorn.bench._cases.grid import TIERS, grid
from popcorn.bench._cases.inputs import Arguments, Layout
from popcorn.bench._cases.sizes import probe_case, racing_case, training_case
from popcorn.bench._cases.text import parse_case
from popcorn.bench._grading import probes as _probes
from popcorn.bench._grading.grader import _PROBE_WORK, Grader
from popcorn.bench._grading.problem import Problem
from popcorn.bench._grading.solution import Function
from popcorn.bench._workers.worker import _PRIMING_WORK
from popcorn.impls import _layout
from popcorn.impls.cuda.common import teams
from popcorn.spec._binding import differentiable
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

META = torch.device("meta")
HOPPER = Stack("cuda", "NVIDIA H100", "sm_90", "", "")
KINDS = ("scalars", "autograd", "shapes", "layouts")  # the other hazards compile nothing new
COMPILED: set[str] = set()


class NoLaunch:
    """Stands in for a CUDA kernel's `Launch`."""

    function = SimpleNamespace(device=0)

    def __call__(self, *arguments: object) -> None:
        pass


def pretend_to_be_on_hopper(with_fla: bool) -> None:
    """From here on, a launch only compiles, and an autotuner compiles each of its configurations."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from triton.runtime import Autotuner, JITFunction

    from backends.hopper import SHARED_MEMORY, stand_in_for_the_driver, without_data

    def compile_only(kernel: Any, *args: Any, warmup: bool, **options: Any) -> None:
        COMPILED.add(run(kernel, *args, warmup=True, **options).hash)

    def try_once(tuner: Any, *args: Any, config: Any, **options: Any) -> list[float]:
        if config.pre_hook:  # which may size tensor descriptors
            config.pre_hook({**tuner.nargs, **options, **config.all_kwargs()})
        tuner.fn.run(*args, **options, **config.all_kwargs())
        return [0.0, 0.0, 0.0]

    def build_only(kernel: Kernel, device: int, variant: Variant, *sizes: int, **options: Any) -> Any:
        COMPILED.add(kernel.build(variant, HOPPER.arch).symbol)
        return NoLaunch()

    warnings.simplefilter("ignore")
    if with_fla:  # first, as it would go on to ask CUDA about a GPU that Triton claims
        from backends.fla_on_hopper import import_as_on_hopper

        import_as_on_hopper()
    stand_in_for_the_driver()
    run, JITFunction.run, Autotuner._bench = JITFunction.run, compile_only, try_once
    Autotuner.check_disk_cache = lambda tuner, key, configs, tune: tune()  # these made-up times must not be saved
    torch.is_autocast_enabled = lambda *_: False  # it refuses the meta device
    _layout.multiprocessors, launch.can_start_early = lambda device: 132, lambda device: True
    Kernel.__call__, Kernel.resident = build_only, staticmethod(lambda launch: 2 * 132)
    teams.capacity, teams.multiprocessors = lambda device: teams.Capacity(16, SHARED_MEMORY), _layout.multiprocessors
    tensor_maps._operand = lambda *tensor_map: b""
    tuning.architecture = lambda device: HOPPER.arch
    _probes.Problem, _probes.draw = Rehearsal, without_data


class Rehearsal:
    """Stands in for a `Problem`: it makes the same call, and has no answers to compare with."""

    copies = Problem.copies

    def __init__(self, spec: Spec, arguments: Arguments, grad: bool, uniform: bool = False, **how: object) -> None:
        self.arguments, self._uniform = arguments, uniform
        self.tensors = [name for name in spec.tensors if arguments[name] is not None]
        self.trainable = list(differentiable(spec, arguments)) if grad else []
        self.upstream: Collection[int] = ()

    def attempt(self, fn: Function, arguments: Any = None, upstream: Layout = torch.Tensor.contiguous) -> float:
        arguments = arguments or self.copies()
        with torch.set_grad_enabled(bool(self.trainable)):
            outputs = [y for y in as_tuple(fn(*arguments.values())) if y is not None and y.requires_grad]
        seeds = [upstream(y.new_empty(() if self._uniform else y.shape).expand(y.shape)) for y in outputs]
        torch.autograd.backward(outputs, seeds)
        return 0.0


def trials(grader: Grader, cases: Sequence[Case]) -> dict[Hashable, Callable[[Function], float]]:
    """What a fill runs for these cases, by case and hazard."""
    spec, accepts = grader.spec, grader.accepts
    small = dict.fromkeys(probe_case(spec, case, _PROBE_WORK["cuda"], accepts) for case in cases)
    primers = [training_case(spec, case, _PRIMING_WORK) for case in cases]
    plain = filter(accepts, [*primers, *small, *cases, *(racing_case(spec, case, accepts) for case in small)])
    found: dict[Hashable, Callable[[Function], float]] = {
        case: Rehearsal(spec, _probes.draw(spec, case, META), case.grad).attempt for case in plain
    }
    for case in small:
        probes = (p for p in _probes.probes(spec, case, META, KINDS, accepts) if p.name != "a second backward")
        found |= {(case, probe.case, probe.name): probe.run for probe in probes if accepts(probe.case)}
    return found


def precompile(job: tuple[str, str, Sequence[str], int]) -> str:
    op, name, texts, depth = job
    spec, before = popcorn.KERNELS[op]._spec, len(COMPILED)
    grader = Grader(spec, IMPLEMENTATIONS[op][name], torch.device("cpu"))
    grader.stack = HOPPER
    cases = [parse_case(spec, text) for text in texts] or [c for c, tier in grid(spec, "cuda").items() if tier < depth]
    skipped = {}
    for trial in trials(grader, [*filter(grader.accepts, cases)]).values():
        try:
            trial(grader._function)
        except Exception as error:  # the GPU's run will meet it again, and record it
            skipped[one_line(error)] = None
    return "\n  skipped for ".join([f"{op} {name}: {len(COMPILED) - before} kernels", *skipped])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="+", metavar="OP", choices=list(popcorn.KERNELS))
    parser.add_argument("--backend", action="append", metavar="NAME", help="popcorn by default; may repeat")
    parser.add_argument("--depth", type=int, default=TIERS, help="how many tiers of the grid")
    parser.add_argument("--case", action="append", default=[], help="this case instead of the grid; may repeat")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    wanted = set(options.backend or ["popcorn"])
    impls = [i for op in options.ops for i in IMPLEMENTATIONS[op].values() if wanted & {i.name, i.backend.name}]
    if not impls:
        parser.error(f"{' and '.join(sorted(wanted))} has none of these ops; see `popcorn list`")
    jobs = [(impl.op, impl.name, options.case, options.depth) for impl in impls]
    with_fla, workers = any(impl.backend.name == "fla" for impl in impls), min(options.workers, len(jobs))
    with ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn"), pretend_to_be_on_hopper, [with_fla]
    ) as pool:
        for line in pool.map(precompile, jobs):
            print(line, flush=True)


if __name__ == "__main__":
    main()
