"""Chooses among an op's implementations, and has them checked or measured where the choice needs it."""

import itertools
import threading
from collections.abc import Hashable, Sequence
from dataclasses import replace

from popcorn import _hooks
from popcorn._config import Policy
from popcorn._dispatch import peers
from popcorn._dispatch.call import Call, autocast_dtype
from popcorn._dispatch.explanation import PEER, PLAN, Explanation
from popcorn._dispatch.metadata import CallMeta, autocast, untraced
from popcorn._dispatch.record_cache import RecordCache
from popcorn._errors import DispatchError, warn_once
from popcorn._records.record import INCONCLUSIVE, REFERENCE
from popcorn._registry import (
    IMPLEMENTATIONS,
    code_of,
    load_failure,
    load_waiting_plugins,
    reference_of,
    unavailable,
    unsupported,
    why_not_among,
)
from popcorn._selection.evidence import CARRIED, FAILED, Candidate
from popcorn._selection.ranking import NEEDS_CHECK, TRUSTED, UNAVAILABLE, UNSUPPORTED, Verdict, rank
from popcorn.plugin import Implementation
from popcorn.spec._case import DETERMINISTIC, EMPTY
from popcorn.spec._contract import Spec

_MOST_ATTEMPTS = 4096
# One lock for all ops: an implementation may call another op, and two locks could then deadlock.
_LOCK = threading.RLock()


class Decider:
    """`choices` is a cache of its decisions, which it clears whenever it learns something."""

    def __init__(self, spec: Spec, records: RecordCache, choices: dict[Hashable, object]) -> None:
        self.spec, self._records, self._choices = spec, records, choices
        self._reference = reference_of(spec)
        self._candidates: dict[Implementation, Candidate] = {}
        self._broken: dict[Hashable, str] = {}
        self._tried: set[Hashable] = set()

    def implementations(self) -> dict[str, Implementation]:
        load_waiting_plugins()
        return {REFERENCE: self._reference, **IMPLEMENTATIONS[self.spec.name]}

    def named(self, backend: str) -> list[Implementation]:
        """The implementations that `backend=` selects: all of a backend's, or one form."""
        known = self.implementations().values()
        if found := [impl for impl in known if backend in (impl.name, impl.backend.name)]:
            return found
        names = {name for impl in known for name in (impl.name, impl.backend.name)}
        raise DispatchError(f"{self.spec.name}: {why_not_among(backend, names)}")

    def bar(self, impl: Implementation, call: Call, reason: str | None) -> None:
        """Keep an implementation from calls like this one in this process, or with no reason, stop doing so."""
        self._broken[impl, self.spec.variant(call.case), call.opaque] = reason or ""
        if not call.opaque:
            self._choices.clear()

    def decide(self, call: Call, policy: Policy, backend: str | None, may_check: bool) -> Explanation:
        with _LOCK:
            verdicts = self.survey(call, policy, backend)
            if may_check and (policy.validate or policy.bench) and not call.opaque:
                for verdict in verdicts:
                    if self._wants_measuring(verdict, call, policy, backend):
                        self._measure(verdict, call, policy, "bench" if policy.bench else "validate")
                verdicts = self.survey(call, policy, backend)
            return self._choose(call, policy, backend, verdicts, "run" if may_check else "skip")

    def predict(self, call: Call, policy: Policy, backend: str | None) -> Explanation:
        """What `decide` would say if every check passed. Runs nothing."""
        with _LOCK:
            return self._choose(call, policy, backend, self.survey(call, policy, backend), "assume")

    def survey(self, call: Call, policy: Policy, backend: str | None) -> list[Verdict]:
        """A verdict on every implementation in question: the usable ones in order, then the others."""
        if backend == REFERENCE and not policy.bench:
            return [Verdict(REFERENCE, TRUSTED)]
        usable, refused = [], []
        for impl in self.implementations().values() if backend is None else self.named(backend):
            if verdict := self._refusal(impl, call, forced=backend is not None):
                refused.append(verdict)
            else:
                usable.append(self._candidate(impl))
        if not policy.bench and all(candidate.name == REFERENCE for candidate in usable):
            return [Verdict(REFERENCE, TRUSTED)] * len(usable) + refused  # nothing to read records for
        evidence = self._records.evidence(policy, call.case)
        return rank(evidence, call.case, call.point, call.stack, usable, policy.objective) + refused

    def _refusal(self, impl: Implementation, call: Call, forced: bool) -> Verdict | None:
        if impl is self._reference:
            return None
        if call.opaque and not (impl.backend.portable and (forced or self._reference_loops(call))):
            return Verdict(impl.name, UNSUPPORTED, f"cannot run with {call.opaque}")
        reason = unavailable(impl.backend, call.stack.kind) or load_failure(self.spec, impl)
        if not reason and not forced and self._broken:
            reason = self._broken.get((impl, self.spec.variant(call.case), call.opaque))
        if reason:
            return Verdict(impl.name, UNAVAILABLE, reason)
        if EMPTY in call.case.traits and not forced:
            return Verdict(impl.name, UNSUPPORTED, "has nothing to gain on an empty input")
        reason = unsupported(self.spec, impl, call.facts)
        return Verdict(impl.name, UNSUPPORTED, reason) if reason else None

    def _reference_loops(self, call: Call) -> bool:
        from popcorn._dispatch.reference_trace import UNTRACEABLE, trace_of  # imports sympy

        if call.device.type == "meta":
            return False
        return trace_of(self.spec, call.case, call.device, autocast_dtype(call.device)).kind == UNTRACEABLE

    def _candidate(self, impl: Implementation) -> Candidate:
        if impl not in self._candidates:
            self._candidates[impl] = Candidate(impl.name, code_of(self.spec, impl), impl.backend.portable)
        return self._candidates[impl]

    def _choose(
        self, call: Call, policy: Policy, backend: str | None, verdicts: Sequence[Verdict], checks: str
    ) -> Explanation:
        """`checks` says whether to "run" first-call checks, "skip" what needs one, or "assume" that they pass."""
        draft = Explanation(self.spec.name, call.case, call.stack, policy, "", tuple(verdicts))
        pins = None if backend or call.opaque else policy.pins()
        if pins and (pinned := pins._pin(self.spec.name, call.case, call.stack)):
            draft = self._adopt(draft, pinned, PLAN, call, backend, checks)
        if not draft.winner:
            draft = self._cheapest(draft, call, backend, checks)
        if len(verdicts) > 1 and peers.are_present():
            settings = policy.objective, policy.strict, policy.validate, policy.bench, pins and pins._digest
            # A plan may pin neighbouring sizes apart.
            sizes = call.case.dims if pins and pinned else None
            question = peers.kind_of(self.spec, call.case), sizes, call.stack.kind, call.opaque, backend, settings
            # Ranks that cannot take one answer, such as for a limit that only this size breaks, ask again.
            for attempt in itertools.count():
                agreed = peers.agree((question, attempt), draft.winner, publish=checks == "run")
                if agreed != draft.winner:
                    draft = self._adopt(draft, agreed, PEER, call, backend, checks)
                if agreed == draft.winner:
                    break
        return draft

    def _cheapest(self, draft: Explanation, call: Call, backend: str | None, checks: str) -> Explanation:
        """Automatic dispatch always has the reference; a forced backend runs unless something speaks against it."""
        policy, verdicts = draft._policy, draft._verdicts
        may_check = checks == "assume" or (checks == "run" and (backend is None or policy.strict))
        while (best := self._first(call, policy, verdicts, may_check)) and best.level in NEEDS_CHECK:
            if checks == "assume":
                break
            self._measure(best, call, policy, "check")
            verdicts = tuple(self.survey(call, policy, backend))
        if best is None:
            best = next((v for v in verdicts if not v.refusal and v.level != FAILED), None)
            if best is None or policy.strict:
                raise DispatchError(_complaint(self.spec.name, best or verdicts[0], call))
        return replace(draft, winner=best.name, _verdicts=verdicts)

    def _first(self, call: Call, policy: Policy, verdicts: Sequence[Verdict], may_check: bool) -> Verdict | None:
        """The best verdict that vouches for the call, or that a first-call check may still turn into one."""
        for verdict in verdicts:
            if verdict.is_vouched(policy.strict):
                return verdict
            if may_check and verdict.level in NEEDS_CHECK:
                slow = self.implementations()[verdict.name].backend.slow_start
                if not slow and self._attempt(verdict.name, call, policy, "check") not in self._tried:
                    return verdict
        return None

    def _adopt(
        self, draft: Explanation, name: str, source: str, call: Call, backend: str | None, checks: str
    ) -> Explanation:
        """Make `name` the winner if evidence admits it. Others' word is no evidence, so it may be graded first."""
        policy = draft._policy
        verdict = next((v for v in draft._verdicts if v.name == name), None)
        if verdict and not verdict.refusal and verdict.level != FAILED:
            if checks == "run" and not verdict.is_vouched(policy.strict or source == PLAN) and not verdict.graded:
                self._measure(verdict, call, policy, "validate")
                draft = replace(draft, _verdicts=tuple(self.survey(call, policy, backend)))
                verdict = next(v for v in draft._verdicts if v.name == name)
            if checks == "assume" or verdict.is_vouched(policy.strict):
                return replace(draft, winner=name, _imposed_by=source)
        if checks == "run" and not (verdict and verdict.level == UNSUPPORTED and source == PEER):
            problem = _problem(verdict, call) if verdict else "is not installed"
            warn_once((self.spec.name, name, source), f"{self.spec.name}: {source} chose {name}, which here {problem}")
        return draft

    def _attempt(self, name: str, call: Call, policy: Policy, purpose: str) -> Hashable:
        """Names one use of the harness, so that an inconclusive one isn't repeated."""
        return self.implementations()[name], call.case, call.stack, policy.cache_dir, purpose

    def _wants_measuring(self, verdict: Verdict, call: Call, policy: Policy, backend: str | None) -> bool:
        failed_here = verdict.level == FAILED and verdict.failure and verdict.failure.case.dims == call.case.dims
        if verdict.refusal or failed_here or EMPTY in call.case.traits:
            return False
        if policy.bench:
            return not verdict.timed
        slow = self.implementations()[verdict.name].backend.slow_start and backend is None
        return not verdict.graded and verdict.level != TRUSTED and not (slow and not verdict.is_vouched(False))

    def _measure(self, verdict: Verdict, call: Call, policy: Policy, purpose: str) -> None:
        attempt = self._attempt(verdict.name, call, policy, purpose)
        if attempt in self._tried:
            return
        if len(self._tried) >= _MOST_ATTEMPTS:
            self._tried.clear()
        self._tried.add(attempt)
        impl = self.implementations()[verdict.name]
        # Whether a kernel repeats itself depends on the stack, and only the hazards ask.
        probe = not (purpose == "check" and verdict.level == CARRIED) or DETERMINISTIC in call.case.traits
        dtype = autocast_dtype(call.device)
        with untraced(), autocast(call.device, dtype):
            if call.opaque:  # the harness cannot read the caller's tensors, so it gets others like them
                call = replace(call, arguments=CallMeta.of(self.spec, call).arguments(), opaque=None)
            records = _hooks.harness().examine(
                self.spec, impl, call, quick=purpose == "check", probe=probe, timed=purpose == "bench"
            )
        self._records.add(records, policy)
        self._choices.clear()
        for record in records:
            if record.status != "pass" and not record.case.traits:
                outcome = "could not be checked" if record.status in INCONCLUSIVE else "failed its check"
                message = f"{self.spec.name}: {impl.name} {outcome} on {record.case}: {record.detail}"
                warn_once((self.spec.name, impl, outcome), message)


def _problem(verdict: Verdict, call: Call) -> str:
    if verdict.refusal:
        return verdict.refusal
    if verdict.level == FAILED and verdict.failure:
        return f"failed on {verdict.failure.case}: {verdict.failure.detail}"
    return f"is {verdict.level} for {call.case}"


def _complaint(op: str, verdict: Verdict, call: Call) -> str:
    if verdict.level == UNAVAILABLE and "`" in verdict.refusal:
        advice = ""
    elif verdict.refusal or verdict.level == FAILED:
        advice = "; omit backend= to let Popcorn choose"
    else:
        advice = ", which strict forbids; pass validate=True to grade it, or omit backend="
    return f"{op}: {verdict.name} {_problem(verdict, call)}{advice}"
