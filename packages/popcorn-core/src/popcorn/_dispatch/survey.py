"""Which of an op's implementations can take a call, and what the records say of each."""

import math
import time
from collections.abc import Hashable, Sequence

from popcorn._config import Policy
from popcorn._dispatch.budget import Retry
from popcorn._dispatch.call import Call
from popcorn._dispatch.record_cache import RecordCache
from popcorn._errors import DispatchError
from popcorn._records.record import REFERENCE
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
from popcorn._runtime.autocast import autocast_dtype
from popcorn._selection.contenders import LARGE_MS, wasteful_ms
from popcorn._selection.evidence import Candidate
from popcorn._selection.ranking import TRUSTED, UNAVAILABLE, UNSUPPORTED, Verdict, judge, rank
from popcorn.plugin import Implementation
from popcorn.spec._case import EMPTY
from popcorn.spec._contract import Spec

_KEEPS_PLANNING = "is slow to plan for a new shape, and the shapes keep changing"
_MOST_PLANNED_SHAPES = 3  # of one model; with more, the lengths are taken to change at every step


class Survey:
    def __init__(self, spec: Spec, records: RecordCache) -> None:
        self.spec, self.records = spec, records
        self._reference = reference_of(spec)
        self._candidates: dict[Implementation, Candidate] = {}
        self._barred: dict[Hashable, tuple[str, Retry | None]] = {}
        self._planned: dict[Hashable, set[Hashable]] = {}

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

    def bar(self, impl: Implementation, call: Call, reason: str | None, for_now: bool) -> None:
        """Keep an implementation from calls like this one in this process, or with no reason, stop doing so."""
        key = self._bar_key(impl, call)
        earlier = self._barred.pop(key, ("", None))[1]
        if reason:
            self._barred[key] = reason, Retry.after(earlier, 0.0) if for_now else None

    def _bar_key(self, impl: Implementation, call: Call) -> Hashable:
        return impl, call.variant, call.opaque

    def next_unbarring(self, call: Call) -> float:
        """When an implementation that the machine kept from running gets another chance."""
        keys = (self._bar_key(impl, call) for impl in self.implementations().values())
        retries = (self._barred[key][1] for key in keys if key in self._barred) if self._barred else ()
        return min((retry.at for retry in retries if retry and retry.at > time.monotonic()), default=math.inf)

    def note_run(self, impl: Implementation, call: Call) -> None:
        if impl.plans_each_shape:
            self._planned.setdefault(self.model_of(call), set()).add(call.case.dims)

    def model_of(self, call: Call) -> Hashable:
        """What one model's calls have in common, at any length."""
        return call.variant, self.spec.model_dims(call.case)

    def verdicts(self, call: Call, policy: Policy, backend: str | None) -> list[Verdict]:
        """One on every implementation in question: the usable ones in order, then the others."""
        if backend == REFERENCE and not policy.bench:
            return [Verdict(REFERENCE, TRUSTED)]
        usable, refused = [], []
        for impl in self.implementations().values() if backend is None else self.named(backend):
            if verdict := self._refusal(impl, call, policy, forced=backend is not None):
                refused.append(verdict)
            else:
                usable.append(self.candidate(impl))
        if not policy.bench and all(candidate.name == REFERENCE for candidate in usable):
            return [Verdict(REFERENCE, TRUSTED)] * len(usable) + refused  # nothing to read records for
        return (
            rank(self.records.evidence(policy, call.case), call.case, call.point, call.stack, usable, policy.objective)
            + refused
        )

    def verdict(self, impl: Implementation, call: Call, policy: Policy, forced: bool = False) -> Verdict:
        """One implementation's, with no estimate of its cost, which is the slow part."""
        if impl is self._reference:
            return Verdict(REFERENCE, TRUSTED)
        if refusal := self._refusal(impl, call, policy, forced):
            return refusal
        evidence, candidate = self.records.evidence(policy, call.case), self.candidate(impl)
        known = evidence.of_variant(candidate, call.case, call.stack, call.variant, call.exposure)
        found = judge(known, call.case, call.point, candidate)
        return Verdict(impl.name, found.level, failure=found.failure, probed=found.probed)

    def last_resort(self, verdicts: Sequence[Verdict], call: Call, policy: Policy) -> Verdict | None:
        """PyTorch's own function, if it was only passed over for planning each shape and the reference is wasteful."""
        impls = self.implementations()
        for name in [v.name for v in verdicts if v.refusal == _KEEPS_PLANNING and impls[v.name].backend.stock]:
            if wasteful_ms(call.point.work, call.case.grad, call.device.type) > LARGE_MS:
                verdict = self.verdict(impls[name], call, policy, forced=True)
                if verdict.is_vouched:
                    return verdict
        return None

    def candidate(self, impl: Implementation) -> Candidate:
        if impl not in self._candidates:
            backend = impl.backend
            self._candidates[impl] = Candidate(impl.name, code_of(self.spec, impl), backend.portable, backend.stock)
        return self._candidates[impl]

    def _refusal(self, impl: Implementation, call: Call, policy: Policy, forced: bool) -> Verdict | None:
        if impl is self._reference:
            return None
        if call.opaque and not (impl.backend.portable and (forced or self._reference_loops(call))):
            return Verdict(impl.name, UNSUPPORTED, f"cannot run with {call.opaque}")
        reason = unavailable(impl.backend, call.stack.kind) or load_failure(self.spec, impl)
        if not reason and not forced and self._barred:
            why, retry = self._barred.get(self._bar_key(impl, call), ("", None))
            reason = None if retry and retry.is_due else why
        if reason:
            return Verdict(impl.name, UNAVAILABLE, reason)
        if EMPTY in call.case.traits and not forced:
            return Verdict(impl.name, UNSUPPORTED, "has nothing to gain on an empty input")
        if impl.plans_each_shape and not (forced or policy.bench or policy.plan):
            planned = self._planned.get(self.model_of(call), ())
            if len(planned) >= _MOST_PLANNED_SHAPES and call.case.dims not in planned:
                return Verdict(impl.name, UNSUPPORTED, _KEEPS_PLANNING)
        reason = unsupported(self.spec, impl, call.facts)
        return Verdict(impl.name, UNSUPPORTED, reason) if reason else None

    def _reference_loops(self, call: Call) -> bool:
        from popcorn._dispatch.reference_trace import UNTRACEABLE, trace_of  # imports sympy

        if call.device.type == "meta":
            return False
        return trace_of(self.spec, call.case, call.device, autocast_dtype(call.device)).kind == UNTRACEABLE
