"""Times every launch setting of the first-party kernels on real models' shapes, and makes a table of the best."""

import contextlib
import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from popcorn._compat import current_graph_task_id
from popcorn._records.record import Stack, Timing
from popcorn._registry import limit_facts, runner, unsupported
from popcorn._runtime.tuning import Key, Table, tunable
from popcorn.bench._cases.grid import modes, real_cases, template
from popcorn.bench._cases.inputs import draw
from popcorn.bench._timing.timer import Step, measure
from popcorn.bench._workers.schedule import runnable
from popcorn.kernels._op import KERNELS, Op
from popcorn.spec._case import Case

Knob = tuple[tunable[Any], Key]
_LEAST_GAIN = 0.01  # repeated times of one kernel differ by about half of this
_DTYPES = (torch.bfloat16, torch.float32)  # float16 moves as many bytes as bfloat16


@dataclass(frozen=True)
class Series:
    """One implementation at one model's sizes, in each dtype."""

    op: str
    impl: str
    cases: tuple[Case, ...]


@dataclass(frozen=True)
class Sweep:
    """The time of each setting that ran, over the default's, which comes first."""

    name: str
    key: Key
    ratios: dict[tuple[Any, ...], float]


def series_for(ops: Sequence[Op[Any]], backends: Sequence[str], stack: Stack) -> list[Series]:
    """What to tune: each model's largest case, as one setting serves all lengths and matters most there."""
    found = []
    for op in ops:
        spec = op._spec
        for impl in (i for i in runnable(op, stack.kind, backends) if i.backend.name in backends):
            largest: dict[Any, dict[torch.dtype, Case]] = defaultdict(dict)
            for dtype in _DTYPES:
                real = real_cases(spec, modes(spec, template(spec, spec.options[0], dtype))[0], stack.kind)
                for case in sorted(real, key=lambda case: spec.work(spec.facts(case))):
                    if not unsupported(spec, impl, limit_facts(spec.facts(case), stack)):
                        largest[spec.model_dims(case)][dtype] = case
            found += [Series(spec.name, impl.name, tuple(dict.fromkeys(c.values()))) for c in largest.values()]
    return found


@contextlib.contextmanager
def _overridden(choose: Callable[[tunable[Any], Key], Any]) -> Iterator[None]:
    tunable.override = choose
    try:
        yield
    finally:
        tunable.override = None


def _with_one_changed(knob: Knob, setting: Any) -> contextlib.AbstractContextManager[None]:
    return _overridden(lambda which, key: setting if (which, key) == knob else which.choices(*key)[0])


def _knobs_of(make_step: Callable[[], Step]) -> dict[Knob, set[bool]]:
    """The tunable settings that a step looks up, each with the passes that do: True for backward."""
    knobs: dict[Knob, set[bool]] = defaultdict(set)

    def note(which: tunable[Any], key: Key) -> Any:
        knobs[which, key].add(current_graph_task_id() != -1)
        return which.choices(*key)[0]

    with _overridden(note):
        make_step()()
    return knobs


def _time_in(passes: set[bool], timing: Timing) -> float:
    return timing.fwd_ms * (False in passes) + timing.bwd_ms * (True in passes)


def prepare(series: Series, device: torch.device) -> Callable[[], Iterable[Sweep]]:
    router = KERNELS[series.op]._router
    spec, fn = router.spec, runner(router.spec, router.implementations()[series.impl])
    todo: dict[Case, list[tuple[Knob, set[bool], list[Any]]]] = defaultdict(list)
    seen: set[Knob] = set()

    def steps(case: Case) -> Callable[[], Step]:
        return functools.partial(Step, spec, fn, draw(spec, case, device), case.grad)

    for case in series.cases:
        make_step = steps(case)
        for knob, passes in _knobs_of(make_step).items():
            if knob not in seen and len(choices := knob[0].choices(*knob[1])) > 1:
                seen.add(knob)
                todo[case].append((knob, passes, [s for s in choices if _runs(make_step, knob, s)]))
        del make_step

    def sweep() -> Iterator[Sweep]:
        for case, knobs in todo.items():
            make_step = steps(case)
            for knob, passes, settings in knobs:
                times = {}
                for setting in settings:
                    with _with_one_changed(knob, setting):
                        times[tuple(setting)] = _time_in(passes, measure(make_step()))
                default = times[tuple(settings[0])]
                yield Sweep(knob[0].name, knob[1], {setting: time / default for setting, time in times.items()})

    return sweep


def _runs(make_step: Callable[[], Step], knob: Knob, setting: Any) -> bool:
    """Whether the step runs with this setting, which may need more shared memory or registers than the GPU has."""
    try:
        with _with_one_changed(knob, setting):
            make_step()()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the default has run, so the setting is to blame
        return False
    return True


def best_of(sweeps: Iterable[Sweep]) -> list[Sweep]:
    """For each key, the setting that does best over all the ops and shapes that use it."""
    groups = defaultdict(list)
    for sweep in sweeps:
        groups[sweep.name, sweep.key].append(sweep.ratios)
    found = []
    for (name, key), group in sorted(groups.items()):
        shared = [setting for setting in group[0] if all(setting in ratios for ratios in group)]
        means = {setting: statistics.geometric_mean(ratios[setting] for ratios in group) for setting in shared}
        best = min(shared, key=means.__getitem__)
        best = best if means[best] < 1 - _LEAST_GAIN else shared[0]
        found.append(Sweep(name, key, {best: means[best]}))
    return found


def updated(table: Table, best: Iterable[Sweep]) -> Table:
    """The table with the best settings. Other entries stay, so that tuning one op stales no other op's records."""
    entries = {name: {tuple(key): setting for key, setting in pairs} for name, pairs in table.items()}
    for sweep in best:
        entries.setdefault(sweep.name, {})[sweep.key] = list(next(iter(sweep.ratios)))
    return {name: [[list(key), entries[name][key]] for key in sorted(entries[name])] for name in sorted(entries)}
