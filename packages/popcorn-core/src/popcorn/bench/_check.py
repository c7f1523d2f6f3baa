"""`popcorn.bench.check`: the whole harness, on any callable, in this process."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from popcorn._dispatch.op import KERNELS, Forced, Op
from popcorn._errors import DispatchError
from popcorn._registry import load_failure, unavailable
from popcorn.bench._devices import isolated, resolve_device
from popcorn.bench._examiner import Examiner, Outcome
from popcorn.bench._grid import edge_cases, modes, other_options, template
from popcorn.bench._inputs import draw
from popcorn.bench._problem import Problem
from popcorn.bench._sizes import edge, uneven_edges
from popcorn.plugin import Backend, Implementation
from popcorn.spec._case import Case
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
        return "\n  ".join([f"{self._title}: {verdict}; {counts}{declined}", *self.findings])


def check(
    op: Op[Any] | str,
    fn: Callable[..., Any],
    device: torch.device | str = "cpu",
    *,
    dtypes: Sequence[torch.dtype] = _DTYPES,
) -> Report:
    """Grade `fn` against the op's reference in float64: outputs, gradients, awkward sizes and every hazard.

    `fn` has the op's parameter names. It is not given the optional arguments that it leaves out, and may
    decline a call by raising NotImplementedError. `op["name"]` checks a registered backend within its
    declared limits. Nothing is recorded.
    """
    op = KERNELS[op] if isinstance(op, str) else op
    if not isinstance(op, Op) or not callable(fn):
        raise TypeError(f"check takes an op and a function, got {op!r} and {fn!r}")
    spec, place = op._spec, resolve_device(device)
    impls = _implementations(op, fn, place)
    findings: list[str] = []
    passed, declined, worst = 0, 0, 0.0
    with isolated(place):
        for impl in impls:
            for case, outcomes in _trials(Examiner(spec, impl, place), dtypes):
                faults = [o for o in outcomes if o.status != "pass"]
                excused = [o for o in faults if _declines(spec, impl, case, o)]
                declined += bool(excused)
                passed += len(outcomes) - len(faults)
                worst = max([worst, *(o.error or 0.0 for o in outcomes)])
                findings += [f"{impl.name} on {case}: {o.detail}" for o in faults if o not in excused]
                if len(findings) >= _MOST_FINDINGS:
                    break
    return Report(f"{spec.name} on {place}", passed, declined, worst, tuple(findings))


def _implementations(op: Op[Any], fn: Callable[..., Any], device: torch.device) -> list[Implementation]:
    if not isinstance(fn, Forced):
        return [Implementation(op.__name__, Backend(getattr(fn, "__name__", "the function"), dtypes=()), fn)]
    impls = op._router.named(fn._backend)
    for impl in impls:
        if reason := unavailable(impl.backend, device.type) or load_failure(op._spec, impl):
            raise DispatchError(f"{op.__name__}: {impl.name} {reason}")
    return impls


def _declines(spec: Spec, impl: Implementation, case: Case, outcome: Outcome) -> bool:
    """A bare function cannot declare limits, so it may also raise where twin dimensions differ."""
    if outcome.status == "unsupported":
        return True
    if outcome.status != "error" or _is_registered(impl):
        return False
    dims = dict(case.dims)
    return "NotImplementedError" in outcome.detail or any(dims.get(a) != dims.get(b) for a, b in spec.twins.items())


def _is_registered(impl: Implementation) -> bool:
    return impl in KERNELS[impl.op]._router.implementations().values()


def _trials(examiner: Examiner, dtypes: Sequence[torch.dtype]) -> Iterator[tuple[Case, list[Outcome]]]:
    for case, depth in _plan(examiner.spec, dtypes):
        if refusal := examiner.refusal(case):
            nearby = examiner.probe_case(case) if depth == "hazards" else case
            if not examiner.accepts(nearby):
                yield case, [Outcome("unsupported", refusal)]
                continue
            case = nearby
        if depth == "plain":
            yield case, [plain_outcome(examiner, case)]
        else:
            yield case, examiner.hazards(case, values_only=depth == "values")


def plain_outcome(examiner: Examiner, case: Case) -> Outcome:
    spec, device = examiner.spec, examiner.device
    return examiner.outcome(lambda fn: Problem(spec, draw(spec, case, device), case.grad).attempt(fn))


def _plan(spec: Spec, dtypes: Sequence[torch.dtype]) -> Iterator[tuple[Case, str]]:
    """Every edge for every option and dtype, with the slower hazards where they are most likely to tell."""
    seen = set()
    precisions = [*((dtype, False) for dtype in dtypes), *((d, True) for d in dtypes if d == torch.bfloat16)]
    for options in [*spec.options, *other_options(spec)]:
        common = options in spec.options
        for dtype, mixed in precisions:
            base = template(spec, options, dtype, mixed)
            if base in seen:
                continue
            seen.add(base)
            training, inference = modes(spec, base)[0], modes(spec, base)[-1]
            thorough = (not mixed and dtype != torch.float16) or len(precisions) == 1
            odd, aligned, wide = (edge(spec, training, name) for name in ("odd", "aligned", "wide"))
            depths = dict.fromkeys(edge_cases(spec, training) if common or thorough else [], "plain")
            depths |= dict.fromkeys(uneven_edges(spec, training) if thorough else [], "plain")
            depths |= dict.fromkeys(edge_cases(spec, inference, ["odd"]), "plain")
            if wide and common and thorough:
                depths[wide] = "values"
            if aligned and common and dtype == dtypes[-1] and not mixed:
                depths[aligned] = "hazards"
            if odd:
                depths[odd] = "hazards" if thorough and (common or dtype == dtypes[0]) else "values"
            yield from depths.items()
