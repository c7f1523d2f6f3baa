"""What the pool's worker processes run: they grade or time one case at a time."""

import contextlib
import functools
import gc
import importlib
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from popcorn._records.record import REFERENCE, Record
from popcorn._registry import runner
from popcorn._runtime.replay import is_first_party
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.sizes import training_case
from popcorn.bench._devices import isolated
from popcorn.bench._grading.grader import Grader, Outcome, is_alive, problem_for, timed_record
from popcorn.bench._grading.probes import Solved
from popcorn.bench._grading.regrading import Regrader
from popcorn.bench._grading.solution import Function
from popcorn.bench._timing.timer import Step, measure_steadily
from popcorn.bench._workers.schedule import is_slow_reference, is_too_slow
from popcorn.kernels._op import KERNELS
from popcorn.spec._case import Case

BEGIN, RESULT, DONE = "begin", "result", "done"
_PRIMING_WORK = 2**26
_FOR_LIFE = contextlib.ExitStack()  # never closed
_all_threads = functools.cache(torch.get_num_threads)  # first called before a task lowers the count
_SLOW: defaultdict[str, list[Record]] = defaultdict(list)  # the references' slow timings, by op


@dataclass(frozen=True)
class Task:
    op: str
    case: Case
    impls: tuple[str, ...]  # to grade
    memory: float = 1.0  # the share of the device's memory that it may take
    series: int = 0  # tasks of one series go to one worker, which has their kernels compiled
    passes: tuple[Record, ...] = ()  # if given, one for each implementation, to be timed instead of graded
    rehearse: tuple[str, ...] = ()  # graded in an earlier run: called once, so that timing them compiles nothing
    earlier: tuple[Record, ...] = ()  # passes under older rules, which only need the hazards that they lack


RELEASE = Task("", Case((), ()), (), memory=0.0)  # only gives memory back


@functools.cache
def _grader(op: str, impl: str, device: torch.device) -> Grader:
    router = KERNELS[op]._router
    return Grader(router.spec, router.implementations()[impl], device)


_regrader = functools.cache(Regrader)


def _prime(grader: Grader, case: Case) -> list[Outcome]:
    """Calls each kernel once at a training size, so that a library doesn't autotune itself on a tiny probe."""
    return _call_once(grader, training_case(grader.spec, case, _PRIMING_WORK))


@functools.cache
def _call_once(grader: Grader, case: Case) -> list[Outcome]:
    """Returns a crash, if there was one. Grading or timing will meet any other fault again."""

    def call(fn: Function) -> float:
        Step(grader.spec, fn, draw(grader.spec, case, grader.device), case.grad)()
        return 0.0

    outcomes = [grader.outcome(call, f"on {case}")] if grader.accepts(case) else []
    return [outcome for outcome in outcomes if outcome.status == "crash"]


def _regrade(grader: Grader, passed: Record) -> list[Record]:
    is_library = (
        grader.device.type == "cuda"
        and grader.impl.backend.library
        and not is_first_party(runner(grader.spec, grader.impl))
    )
    crashes = _prime(grader, passed.case) if is_library else []
    return grader.records(passed.case, crashes) if crashes else _regrader(grader).records(passed)


def shorten_autotuning() -> None:
    """Triton times each configuration for 125 ms, during which no other worker gets much of the device."""
    with contextlib.suppress(ImportError):
        import triton.testing

        do_bench = triton.testing.do_bench
        triton.testing.do_bench = lambda fn, *_, **options: do_bench(fn, **{**options, "warmup": 1, "rep": 3})


def _perform(task: Task, device: torch.device) -> Iterator[tuple[str, Any]]:
    spec = KERNELS[task.op]._spec
    arguments = functools.cache(lambda: draw(spec, task.case, device))
    problem = functools.cache(lambda: problem_for(spec, task.case, device))

    def trial(fn: Function) -> float:
        return problem().attempt(fn)

    def step(fn: Function) -> Step:
        return Step(spec, fn, arguments(), task.case.grad)

    for name in task.rehearse:
        grader = _grader(task.op, name, device)
        if _prime(grader, task.case) or _call_once(grader, task.case):
            os._exit(1)
    unsolved: Outcome | None = None
    solved: Solved | None = {} if len(set(task.impls) - {REFERENCE}) > 1 else None
    for index, name in enumerate(task.impls):
        yield BEGIN, name
        grader = _grader(task.op, name, device)
        if task.passes and name == REFERENCE and is_too_slow(task.case, _SLOW[task.op]):
            records = [task.passes[index]]
        elif task.passes:
            records = [timed_record(grader, task.passes[index], step, measure_steadily)]
            _SLOW[task.op] += filter(is_slow_reference, records)
        elif task.earlier:
            records = _regrade(grader, next(record for record in task.earlier if record.impl == name))
        elif name == REFERENCE:
            records = [grader.record(task.case, Outcome("pass"))]
        else:
            outcomes = []
            if device.type == "cuda" and not grader.impl.backend.portable:
                outcomes += _prime(grader, task.case)
            # The hazards come before the case: they are small, and compile while little memory is held.
            outcomes = outcomes or list(grader.hazards_for(task.case, solved))
            if all(outcome.status == "pass" or outcome.traits for outcome in outcomes) and is_alive(device):
                outcomes.append(unsolved or grader.outcome(trial))
                unsolved = None if problem.cache_info().currsize else outcomes[-1]
            records = grader.records(task.case, outcomes)
        yield RESULT, records
        if not is_alive(device):
            os._exit(1)


def _limit_memory(device: torch.device, share: float) -> None:
    """Freeing and allocating again is slow, so cached memory is kept for as long as it fits the task's share."""
    if _reserved_share(device) > share:
        gc.collect()
        torch.cuda.empty_cache()
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(share, device)


def _reserved_share(device: torch.device) -> float:
    if device.type != "cuda":
        return 0.0
    return torch.cuda.memory_reserved(device) / torch.cuda.get_device_properties(device).total_memory


def environment() -> dict[str, str]:
    """Every core already has a worker, so Inductor gets no pool of its own unless the user asks for one."""
    return {"TORCHINDUCTOR_COMPILE_THREADS": os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "1")}


def set_up(device: torch.device, modules: Sequence[str] = (), setup: Callable[[], object] | None = None) -> None:
    warnings.simplefilter("ignore")
    for module in modules:
        importlib.import_module(module)
    if setup:
        setup()
    if device.type == "cuda":
        shorten_autotuning()
    _all_threads()
    _FOR_LIFE.enter_context(isolated(device))
    gc.freeze()  # later collections then skip everything that the imports made


def answer(task: Task, device: torch.device, usable_memory: float) -> Iterator[tuple[str, Any]]:
    torch.set_num_threads(_all_threads() if task.passes else 1)  # graders share the cores
    _limit_memory(device, task.memory * usable_memory)
    yield from _perform(task, device) if task.op else ()
    yield DONE, _reserved_share(device) / usable_memory if task.op else 0.0
