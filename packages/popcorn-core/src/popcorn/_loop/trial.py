"""Grades and times a candidate that runs in child processes."""

import contextlib
import functools
import math
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from typing import Any

import torch

from popcorn._errors import one_line
from popcorn._loop.child import Job
from popcorn._loop.fresh import fresh_arguments, fresh_upstream
from popcorn._loop.process import Child, Lost, children
from popcorn._loop.remote import RemoteGrader
from popcorn._loop.verdict import Result, Time, summarize
from popcorn._records.record import Timing
from popcorn._text import duration
from popcorn.bench._cases.inputs import draw
from popcorn.bench._cases.sizes import edge
from popcorn.bench._grading.grader import Outcome, status_of
from popcorn.bench._grading.probes import VALUES
from popcorn.bench._grading.problem import Problem, Ungradable, Wrong
from popcorn.bench._grading.solution import Function, Key
from popcorn.bench._timing.roofline import floor_ms, impossible_below_ms
from popcorn.kernels._op import KERNELS
from popcorn.spec._case import DETERMINISTIC, Case
from popcorn.spec._contract import Spec

# How many timed calls are graded. To lower the median a candidate must skip the work in half of the calls, so each
# graded call halves its chance of going unnoticed.
_FEWEST_AUDITS, _MOST_AUDITS, _AUDIT_SECONDS = 2, 6, 0.25
_LARGE_RESULTS = 2**27  # elements of outputs and gradients, above which only the fewest calls are kept for grading
_CLOCK_TRIES, _CLOCK_SLACK_MS, _MOST_CLOCKED_CALLS = 50, 1.0, 100


def run(job: Job, cases: Sequence[Case], reps: int, peer: str | None) -> tuple[list[Result], str]:
    """Each case's result, and the candidate's fingerprint."""
    spec = KERNELS[job.op]._spec
    results, fingerprint, variants = [], "", set()
    _warm_up(spec, cases[0], job.device)
    with contextlib.closing(children(job, cases)) as started:
        for case, child in zip(cases, started, strict=True):
            results.append(_Trial(spec, case, child).result(spec.variant(case) not in variants, reps, peer))
            variants.add(spec.variant(case))
            fingerprint = fingerprint or child.fingerprint
    return results, fingerprint


def _warm_up(spec: Spec, case: Case, device: torch.device) -> None:
    """Loads what grading needs while the fork server is still starting. Any error recurs in the trial."""
    with contextlib.suppress(Exception):
        small = edge(spec, case, "odd") or case
        problem = Problem(spec, draw(spec, small, device), case.grad)
        problem.attempt(spec.reference)


def timed(child: Child, case: Case, reps: int, seed: int, trained: Sequence[int], keep: int, peer: str | None) -> Time:
    timings, anchor = child.ask("time", astuple(case), reps, seed, list(trained), keep, peer)
    found = summarize([Timing(*timing) for timing in timings], anchor, child.job.device.type)
    if not (found.time_ms > 0 and anchor > 0 and all(0 <= value < math.inf for value in astuple(found))):
        raise Wrong(f"reported a time of {found.time_ms} ms")
    return found


def _in_parent(status: str) -> str:
    """A crash or a lack of memory in this process is not the candidate's, whose own arrive as `Lost`."""
    return "bench_error" if status in ("oom", "crash") else status


class _Trial:
    def __init__(self, spec: Spec, case: Case, child: Child) -> None:
        self._spec, self._case, self._child, self._device = spec, case, child, child.job.device
        self._grader = RemoteGrader(spec, child)
        self._seed = secrets.randbits(48)

    def result(self, hazards: bool, reps: int, peer: str | None) -> Result:
        try:
            found = self._graded_and_timed(hazards, reps)
        except Lost as lost:
            found = Result(str(self._case), lost.status, lost.detail)
        except Wrong as wrong:
            found = Result(str(self._case), "fail", str(wrong))
        except Exception as error:  # every failure becomes a status
            blame = not isinstance(error, Ungradable)
            found = Result(str(self._case), _in_parent(status_of(error, self._device, blame)), one_line(error))
        if found.status != "pass":
            return replace(found, output=self._child.output().strip())
        return self._with_peer(found, reps, peer) if peer else found

    def _graded_and_timed(self, hazards: bool, reps: int) -> Result:
        spec, case, stack = self._spec, self._case, self._grader.stack
        if refusal := self._grader.refusal(case):
            return Result(str(case), "error", f"declines the case: it {refusal}; choose others with --case")
        worst = 0.0
        for outcome in self._outcomes(hazards):
            if outcome.status != "pass":
                hint = "; if that is by design, declare it in LIMITS" * (DETERMINISTIC in outcome.traits)
                return Result(str(case), _in_parent(outcome.status), outcome.detail + hint)
            worst = max(worst, outcome.error or 0.0)
        large = sum(shape.numel() for shape in self._shapes.values()) > _LARGE_RESULTS
        keep = _FEWEST_AUDITS if large else _MOST_AUDITS
        self._leave_room()
        found = timed(self._child, case, reps, self._seed, list(self._upstream), keep, None)
        worst = max(worst, *self._audits(keep))
        self._check_the_clock(found)
        if found.forward_ms + found.backward_ms < (least := impossible_below_ms(spec, case, stack) or 0):
            took = duration(found.forward_ms + found.backward_ms)
            raise Wrong(f"took {took}, below the roofline: {stack.device} needs {duration(least)} to move the data")
        return Result(str(case), "pass", error=worst, time=found, floor_ms=floor_ms(spec, case, stack))

    def _outcomes(self, hazards: bool) -> Iterator[Outcome]:
        """The real case comes before the hazards, as a kernel may tune itself on its first call."""
        grader = self._grader
        yield grader.outcome(self._attempt)
        if hazards:
            yield from grader.hazards_for(self._case)
            if (odd := edge(self._spec, self._case, "odd")) and grader.accepts(odd):
                yield from (replace(o, detail=f"on {odd} {o.detail}") for o in grader.hazards(odd, kinds=VALUES))

    def _attempt(self, fn: Function) -> float:
        self._arguments = draw(self._spec, self._case, self._device)
        problem = Problem(self._spec, self._arguments, self._case.grad)
        self._leave_room()
        self._upstream = problem.upstream
        self._shapes = {key: answer.shape for key, answer in problem.answers.items()}
        return problem.attempt(fn)

    def _leave_room(self) -> None:
        """Frees this process's cached GPU memory if the child may need it."""
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            if free < total / 2:
                torch.cuda.empty_cache()

    def _audits(self, count: int) -> Iterator[float]:
        """Grade some of the timed calls."""
        deadline = time.monotonic() + _AUDIT_SECONDS
        for done in range(count):
            if done >= _FEWEST_AUDITS and time.monotonic() > deadline:
                return
            try:
                yield self._audit(*self._child.ask("sample"))
            except Wrong as wrong:
                raise Wrong(f"in a timed call, {wrong}") from None

    def _audit(self, seed: int, outputs: Sequence[Any], gradients: Sequence[Any]) -> float:
        if seed <= self._seed:
            raise Wrong("the inputs were not the new ones")
        arguments = self._arguments | fresh_arguments(self._spec, self._case, self._device, seed)
        upstream = {i: fresh_upstream(like, i, seed) for i, like in self._upstream.items()}
        problem = Problem(self._spec, arguments, self._case.grad, upstream=upstream)
        found: dict[Key, Any] = dict([*enumerate(outputs), *zip(problem.trainable, gradients, strict=False)])
        found |= {name: torch.zeros_like(arguments[name]) for name in problem.trainable if found.get(name) is None}
        for key, answer in problem.answers.items():
            problem.check_form(key, found.get(key), answer.shape)
        return problem.grade({key: found[key] for key in problem.answers}, {})

    def _check_the_clock(self, claimed: Time) -> None:
        """Confirms the child's timing with this process's clock, which the candidate cannot patch."""
        each = claimed.forward_ms + claimed.backward_ms + claimed.host_ms
        count = min(math.ceil(_CLOCK_SLACK_MS / each), _MOST_CLOCKED_CALLS)
        repeat, fastest = functools.partial(self._child.ask, "repeat", count), math.inf
        for _ in range(_CLOCK_TRIES):
            start = time.perf_counter()
            repeat()
            fastest = min(fastest, (time.perf_counter() - start) * 1e3)
            if fastest <= 2 * count * each + _CLOCK_SLACK_MS:
                return
        seen = duration(fastest / count)
        raise Wrong(f"was timed at {duration(claimed.time_ms)} in its process, but takes {seen} by the clock outside")

    def _with_peer(self, found: Result, reps: int, peer: str) -> Result:
        """Times the `--vs` implementation. It runs last, so that the candidate cannot find its results in memory."""
        self._leave_room()
        try:
            other = timed(self._child, self._case, reps, self._seed, list(self._upstream), 0, peer)
        except (Lost, Exception) as error:
            return replace(found, detail=f"{peer} was not timed: {one_line(error)}")
        return replace(found, vs_ms=other.time_ms)
