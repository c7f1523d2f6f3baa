"""`popcorn.bench.check`: the whole harness, on any callable, in this process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from popcorn._errors import DispatchError
from popcorn._registry import load_failure, unavailable
from popcorn.bench._cases.text import parse_case
from popcorn.bench._devices import isolated, resolve_device
from popcorn.bench._grading.grader import Grader, Outcome, problem_for
from popcorn.bench._grading.probes import KINDS
from popcorn.bench._grading.tiling import is_at_a_limit
from popcorn.bench._grading.trials import Trial, check_trials
from popcorn.kernels._op import KERNELS, Forced, Op
from popcorn.plugin import Backend, Implementation
from popcorn.spec._case import DETERMINISTIC, Case
from popcorn.spec._contract import Spec

_MOST_FINDINGS = 8
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. It is true when `ok` is; print it for the findings."""

    _title: str
    _passed: int
    _declined: int
    _worst: float
    _notes: tuple[str, ...]
    findings: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return self._passed > 0 and not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "ok" if self.ok else "FAILED" if self.findings else "NOT TESTED"
        counts = f"{self._passed} trials passed, using at most {self._worst:.0%} of the allowed error"
        declined = f"; {self._declined} cases are outside what it takes" if self._declined else ""
        return "\n  ".join([f"{self._title}: {verdict}; {counts}{declined}", *self.findings, *self._notes])


def check(
    op: Op[Any] | str,
    fn: Callable[..., Any],
    device: torch.device | str = "cpu",
    *,
    dtypes: Sequence[torch.dtype] = _DTYPES,
    case: str | None = None,
) -> Report:
    """Grade `fn` against the op's reference in float64: outputs, gradients, awkward sizes and every hazard.

    `fn` has the op's parameter names. It is not given the optional arguments that it leaves out, and may
    decline a call by raising NotImplementedError. `op["name"]` checks a registered backend within its
    declared limits. `case`, as a finding prints it, tries that case alone. Nothing is recorded.
    """
    op = KERNELS[op] if isinstance(op, str) else op
    if not isinstance(op, Op) or not callable(fn):
        raise TypeError(f"check takes an op and a function, got {op!r} and {fn!r}")
    if not (isinstance(dtypes, Sequence) and dtypes and set(dtypes) <= {*_DTYPES, torch.float64}):
        raise ValueError(f"{op.__name__}: dtypes must list floating dtypes, such as [torch.bfloat16], got {dtypes!r}")
    spec, place = op._spec, resolve_device(device)
    findings: list[str] = []
    notes: dict[tuple[str, str], str] = {}
    passed, declined, worst = 0, 0, 0.0
    with isolated(place):
        trials = (
            list(check_trials(spec, dtypes, place.type)) if case is None else [_alone(spec, parse_case(spec, case))]
        )
        for impl in _implementations(op, fn, place):
            name = f"popcorn.KERNELS[{spec.name!r}][{impl.name!r}]" if isinstance(fn, Forced) else impl.name
            for tried, outcome in _outcomes(Grader(spec, impl, place), trials):
                command = f"popcorn.bench.check({spec.name!r}, {name}, {place.type!r}, case={str(tried)!r})"
                line = f"{impl.name} {outcome.detail}. To reproduce: {command}"
                if outcome.status == "pass":
                    passed, worst = passed + 1, max(worst, outcome.error or 0.0)
                elif _declines(spec, impl, tried, outcome):
                    declined += 1
                elif DETERMINISTIC in outcome.traits or (outcome.status == "oom" and is_at_a_limit(spec, tried)):
                    notes.setdefault((impl.name, outcome.status), f"note: {line}")
                else:
                    findings.append(line)
                if len(findings) >= _MOST_FINDINGS or outcome.status == "crash":
                    break
    return Report(f"{spec.name} on {place}", passed, declined, worst, tuple(notes.values()), tuple(findings))


def _alone(spec: Spec, case: Case) -> Trial:
    return case, () if is_at_a_limit(spec, case) else KINDS


def _implementations(op: Op[Any], fn: Callable[..., Any], device: torch.device) -> list[Implementation]:
    if not isinstance(fn, Forced):
        name = getattr(fn, "__name__", "")
        return [Implementation(op.__name__, Backend(name if name.isidentifier() else "fn", dtypes=()), fn)]
    impls = op._router.named(fn._backend)
    reasons = {impl: unavailable(impl.backend, device.type) for impl in impls}
    usable = [impl for impl in impls if not reasons[impl]]
    for impl in usable or impls:
        if reason := reasons[impl] or load_failure(op._spec, impl):
            raise DispatchError(f"{op.__name__}: {impl.name} {reason}")
    return usable


def _declines(spec: Spec, impl: Implementation, case: Case, outcome: Outcome) -> bool:
    """Whether the outcome is a refusal, not a fault.

    A bare function cannot declare limits, so it may raise NotImplementedError, or anything where twin dimensions
    differ.
    """
    if outcome.status == "unsupported":
        return True
    if outcome.status != "error" or impl in KERNELS[impl.op]._router.implementations().values():
        return False
    dims = dict(case.dims)
    return "NotImplementedError" in outcome.detail or any(dims.get(a) != dims.get(b) for a, b in spec.twins.items())


def _outcomes(grader: Grader, trials: Iterable[Trial]) -> Iterator[tuple[Case, Outcome]]:
    for case, kinds in trials:
        if refusal := grader.refusal(case):
            case = grader.probe_case(case) if len(kinds) > 1 else case
            if not grader.accepts(case):
                yield case, Outcome("unsupported", refusal)
                continue
        yield from ((case, outcome) for outcome in (grader.hazards(case, kinds=kinds) or [_plain(grader, case)]))


def _plain(grader: Grader, case: Case) -> Outcome:
    return grader.outcome(lambda fn: problem_for(grader.spec, case, grader.device).attempt(fn), "with plain values")
