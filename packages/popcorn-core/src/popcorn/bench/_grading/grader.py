"""Grades one implementation, and turns whatever happens into findings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from popcorn._errors import one_line
from popcorn._records.blame import is_the_machines, lacks_memory
from popcorn._records.record import Record, Timing, now, stack_of
from popcorn._registry import code_of, limit_facts, runner, unsupported
from popcorn._runtime import replay
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.sizes import probe_case
from popcorn.bench._grading.probes import KINDS, Solved, probes
from popcorn.bench._grading.problem import Problem, Ungradable, Wrong
from popcorn.bench._grading.solution import Function
from popcorn.bench._grading.tiling import TiledProblem, is_at_a_limit
from popcorn.bench._timing.timer import Step
from popcorn.plugin import Implementation
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec

_NEARLY_FULL_BYTES = 2**27
_PROBE_WORK = {"cpu": 2**17, "cuda": 2**22}


@dataclass(frozen=True)
class Outcome:
    status: str
    detail: str = ""
    error: float | None = None
    traits: tuple[str, ...] = ()  # that a call needs in order to meet the fault


class Grader:
    def __init__(self, spec: Spec, impl: Implementation, device: torch.device) -> None:
        self.spec, self.impl, self.device = spec, impl, device
        self.stack = stack_of(device)
        self._function = runner(spec, impl)
        self._probed: dict[Case, list[Outcome]] = {}

    def refusal(self, case: Case) -> str | None:
        return unsupported(self.spec, self.impl, limit_facts(self.spec.facts(case), self.stack))

    def accepts(self, case: Case) -> bool:
        return self.refusal(case) is None

    def outcome(self, trial: Callable[[Function], float], context: str = "") -> Outcome:
        """Run `trial` on the implementation. An exception before it is first called is not its fault."""
        called = False

        def watched(*args: object) -> object:
            nonlocal called
            called = True
            return self._function(*args)

        if replay.is_first_party(self._function):
            replay.first_party(watched)
        try:
            return Outcome("pass", error=trial(watched))
        except Wrong as wrong:
            status, detail = "fail", str(wrong)
        except Exception as error:  # every failure becomes a status
            status = status_of(error, self.device, blame=called and not isinstance(error, Ungradable))
            detail = one_line(error)
        return Outcome(status, f"{context}: {detail}" if context else detail)

    def hazards(self, case: Case, kinds: Sequence[str] = KINDS, solved: Solved | None = None) -> list[Outcome]:
        return list(self.each_hazard(case, kinds, solved))

    def each_hazard(
        self, case: Case, kinds: Sequence[str], solved: Solved | None = None, traits: Sequence[str] | None = None
    ) -> Iterator[Outcome]:
        """The outcome of each probe at exactly this case, ending early at a fault that bars every call.

        With `traits`, only the probes that bear on a call with those.
        """
        outcomes: list[Outcome] = []
        for probe in probes(self.spec, case, self.device, kinds, self.accepts, solved):
            barred = any(o.status != "pass" and o.traits == probe.case.traits for o in outcomes)
            is_idle = traits is not None and not set(probe.case.traits) <= set(traits)
            if barred or is_idle or not self.accepts(probe.case):
                continue
            found = self.outcome(probe.run, f"with {probe.name}")
            outcomes.append(Outcome(found.status, found.detail, found.error, probe.case.traits))
            yield outcomes[-1]
            if found.status == "crash" or (found.status != "pass" and not probe.case.traits):
                break

    def probe_case(self, case: Case) -> Case:
        work = _PROBE_WORK.get(self.device.type, _PROBE_WORK["cpu"])
        return probe_case(self.spec, case.having(), work, self.accepts)

    def hazards_for(self, case: Case, solved: Solved | None = None) -> list[Outcome]:
        """The hazards at a small case with the same model dimensions, which many cases share."""
        small = self.probe_case(case)
        outcomes = self._probed.get(small) or self.hazards(small, solved=solved)
        if all(outcome.status != "oom" for outcome in outcomes):
            self._probed[small] = outcomes
        return outcomes

    def record(self, case: Case, outcome: Outcome) -> Record:
        code, case = code_of(self.spec, self.impl), case.having(*outcome.traits)
        return Record(
            self.spec.name, self.impl.name, code, self.stack, case, outcome.status, outcome.detail, outcome.error
        )

    def records(self, case: Case, outcomes: list[Outcome]) -> list[Record]:
        """One record for the case, then one for each trait that a fault needs."""
        faults = [outcome for outcome in outcomes if outcome.status != "pass"]
        # After a crash the remaining probes never ran, and an inconclusive one proves nothing.
        general = [fault for fault in faults if not fault.traits or fault.status not in ("fail", "error")]
        if general:
            return [self.record(case, Outcome(general[0].status, general[0].detail))]
        worst = max(outcome.error or 0.0 for outcome in outcomes)
        return [self.record(case, outcome) for outcome in (Outcome("pass", error=worst), *faults)]


def problem_for(spec: Spec, case: Case, device: torch.device) -> Problem | TiledProblem:
    if is_at_a_limit(spec, case) and spec.work(spec.facts(case)) > _PROBE_WORK["cuda"]:
        return TiledProblem(spec, case, device)
    return Problem(spec, draw(spec, case, device), case.grad)


def timed_record(
    grader: Grader, passed: Record, make_step: Callable[[Function], Step], timer: Callable[[Step], Timing]
) -> Record:
    """A pass again, with its timing; or why it could not be timed."""
    try:
        step = make_step(runner(grader.spec, grader.impl))
        return replace(passed, timing=timer(step), date=now())
    except Exception as error:  # every failure becomes a status
        status = status_of(error, grader.device, blame=not is_alive(grader.device))
        return grader.record(passed.case, Outcome(status, f"while timing: {one_line(error)}"))


def status_of(error: Exception, device: torch.device, blame: bool) -> str:
    if lacks_memory(error):
        return "oom"
    if not blame or is_the_machines(error):
        return "bench_error"
    if not is_alive(device):
        return "crash"
    # With the device full, libraries fail in ways that don't name the cause.
    return "oom" if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < _NEARLY_FULL_BYTES else "error"


def is_alive(device: torch.device) -> bool:
    """An illegal access leaves the CUDA context unusable for the rest of the process."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True
