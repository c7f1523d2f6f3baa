"""Decides what a call runs when the warm cache doesn't know it."""

import importlib
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from popcorn._config import SCOPE, Policy
from popcorn._dispatch.call import Call
from popcorn._dispatch.explanation import Explanation, warn_about
from popcorn._dispatch.ledger import Ledger
from popcorn._errors import DispatchError, one_line, unknown, warn_once
from popcorn._records.record import INCONCLUSIVE, REFERENCE
from popcorn._registry import (
    BACKENDS,
    BROKEN_PLUGINS,
    IMPLEMENTATIONS,
    code_of,
    load_failure,
    reference_of,
    runner,
    unavailable,
    unsupported,
)
from popcorn._selection.evidence import CARRIED, FAILED, Candidate
from popcorn._selection.ranking import NEEDS_CHECK, TRUSTED, UNAVAILABLE, UNSUPPORTED, Verdict, rank
from popcorn.plugin import Implementation
from popcorn.spec._binding import check_values
from popcorn.spec._case import EMPTY
from popcorn.spec._contract import Spec

_CACHE_SIZE = 4096
# One lock for all ops: an implementation may call another op, and two locks could then deadlock.
_LOCK = threading.RLock()


class Router:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.cache: dict[Hashable, Callable[..., Any]] = {}
        self.ledger = Ledger(spec)
        self._reference = reference_of(spec)
        self._candidates: dict[Implementation, Candidate] = {}
        self._broken: dict[tuple[Implementation, Hashable], str] = {}
        self._tried: set[Hashable] = set()

    def implementations(self) -> dict[str, Implementation]:
        return {REFERENCE: self._reference, **IMPLEMENTATIONS[self.spec.name]}

    def named(self, backend: str) -> list[Implementation]:
        """The implementations that `backend=` selects: all of a backend's, or one form."""
        known = self.implementations().values()
        if found := [impl for impl in known if backend in (impl.name, impl.backend.name)]:
            return found
        names = {name for impl in known for name in (impl.name, impl.backend.name)}
        if isinstance(backend, str) and backend in BROKEN_PLUGINS:
            problem = f"the plugin {backend!r} failed to load: {BROKEN_PLUGINS[backend]}; see `popcorn doctor`"
        elif isinstance(backend, str) and backend in BACKENDS:
            problem = f"{backend} doesn't implement this op; choose from {', '.join(sorted(names))}"
        else:
            problem = f"{unknown('backend', backend, names)} (other backends come as packages to install)"
        raise DispatchError(f"{self.spec.name}: {problem}")

    def refresh(self) -> None:
        """Read the stores again, and decide every call anew."""
        self.ledger.forget()
        self.cache.clear()

    def miss(self, key: Hashable, values: tuple[Any, ...], backend: Any, validate: Any, bench: Any) -> Any:
        call, policy, backend = self._prepare(values, backend, validate, bench)
        capturing = call.device.type == "cuda" and not call.opaque and torch.cuda.is_current_stream_capturing()
        if not (capturing or call.opaque):
            check_values(self.spec, call.arguments, call.facts)
        with _LOCK:
            decision = self._decide(call, policy, backend, may_check=not capturing)
        impl = self.implementations()[decision.winner]
        if not backend:
            warn_about(decision)
        run = runner(self.spec, impl)
        try:
            result = run(*values)
        except Exception as error:
            if backend or impl is self._reference or isinstance(error, torch.OutOfMemoryError):
                raise
            return self._fall_back(impl, call, values, error)
        if key is not None and not capturing and not call.opaque:
            if len(self.cache) >= _CACHE_SIZE:
                self.cache.clear()
            self.cache[key] = run
        return result

    def explain(self, values: tuple[Any, ...], backend: Any, validate: Any, bench: Any) -> Explanation:
        call, policy, backend = self._prepare(values, backend, validate, bench)
        with _LOCK:
            if policy.validate or policy.bench:
                return self._decide(call, policy, backend, may_check=True)
            verdicts = self._survey(call, policy, backend)
            return self._conclude(call, policy, backend, verdicts, self._first(call, policy, verdicts, True))

    def _prepare(
        self, values: tuple[Any, ...], backend: Any, validate: Any, bench: Any
    ) -> tuple[Call, Policy, str | None]:
        call = Call.of(self.spec, dict(zip((p.name for p in self.spec.params), values, strict=True)))
        scope = SCOPE.get()
        policy = scope.policy()
        for name, value in (("validate", validate), ("bench", bench)):
            if not isinstance(value, bool | None):
                raise TypeError(f"{self.spec.name}: {name} must be True or False, got {value!r}")
            if value is not None:
                policy = replace(policy, **{name: value})  # type: ignore[arg-type]
        return call, policy, dict(scope.forced).get(self.spec.name) if backend is None else backend

    def _survey(self, call: Call, policy: Policy, backend: str | None) -> list[Verdict]:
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
        evidence = self.ledger.evidence(policy)
        return rank(evidence, call.case, call.point, call.stack, usable, policy.objective) + refused

    def _refusal(self, impl: Implementation, call: Call, forced: bool) -> Verdict | None:
        if impl is self._reference:
            return None
        if call.opaque:
            return Verdict(impl.name, UNSUPPORTED, f"cannot run with {call.opaque}")
        reason = unavailable(impl.backend, call.stack.kind) or load_failure(self.spec, impl)
        if not reason and not forced and self._broken:
            reason = self._broken.get((impl, self.spec.variant(call.case)))
        if reason:
            return Verdict(impl.name, UNAVAILABLE, reason)
        if EMPTY in call.case.traits and not forced:
            return Verdict(impl.name, UNSUPPORTED, "has nothing to gain on an empty input")
        reason = unsupported(self.spec, impl, call.facts)
        return Verdict(impl.name, UNSUPPORTED, reason) if reason else None

    def _candidate(self, impl: Implementation) -> Candidate:
        if impl not in self._candidates:
            self._candidates[impl] = Candidate(impl.name, code_of(self.spec, impl), impl.backend.portable)
        return self._candidates[impl]

    def _attempt(self, name: str, call: Call, policy: Policy, purpose: str) -> Hashable:
        """Names one use of the harness, so that an inconclusive one isn't repeated."""
        return self.implementations()[name], call.case, call.stack, policy.cache_dir, purpose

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

    def _decide(self, call: Call, policy: Policy, backend: str | None, may_check: bool) -> Explanation:
        verdicts = self._survey(call, policy, backend)
        if may_check and (policy.validate or policy.bench) and not call.opaque:
            for verdict in verdicts:
                if self._wants_measuring(verdict, call, policy, backend):
                    self._measure(verdict, call, policy, "bench" if policy.bench else "validate")
            verdicts = self._survey(call, policy, backend)
        may_check = may_check and (backend is None or policy.strict)
        while (best := self._first(call, policy, verdicts, may_check)) and best.level in NEEDS_CHECK:
            self._measure(best, call, policy, "check")
            verdicts = self._survey(call, policy, backend)
        return self._conclude(call, policy, backend, verdicts, best)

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
        if len(self._tried) >= _CACHE_SIZE:
            self._tried.clear()
        self._tried.add(attempt)
        # The one place where dispatch reaches up to the harness.
        examine = importlib.import_module("popcorn.bench._live").examine
        impl = self.implementations()[verdict.name]
        probe = not (purpose == "check" and verdict.level == CARRIED)
        records = examine(self.spec, impl, call, quick=purpose == "check", probe=probe, timed=purpose == "bench")
        self.ledger.add(records, policy)
        self.cache.clear()
        for record in records:
            if record.status != "pass" and not record.case.traits:
                outcome = "could not be checked" if record.status in INCONCLUSIVE else "failed its check"
                message = f"{self.spec.name}: {impl.name} {outcome} on {record.case}: {record.detail}"
                warn_once((self.spec.name, impl, outcome), message)

    def _conclude(
        self, call: Call, policy: Policy, backend: str | None, verdicts: Sequence[Verdict], best: Verdict | None
    ) -> Explanation:
        """Automatic dispatch always has the reference; a forced backend runs unless something speaks against it."""
        if best is None:
            best = next((v for v in verdicts if not v.refusal and v.level != FAILED), None)
            if best is None or policy.strict:
                raise DispatchError(_complaint(self.spec.name, best or verdicts[0], call))
        return Explanation(self.spec.name, call.case, call.stack, policy, best.name, tuple(verdicts))

    def _fall_back(self, impl: Implementation, call: Call, values: tuple[Any, ...], error: Exception) -> Any:
        result = runner(self.spec, self._reference)(*values)  # if this raises too, the input is at fault
        self._broken[impl, self.spec.variant(call.case)] = reason = f"raised {one_line(error)}"
        self.cache.clear()
        warn_once(("faulty", impl.backend.name), f"{self.spec.name}: skipping {impl.name}, which {reason}")
        return result


def _complaint(op: str, verdict: Verdict, call: Call) -> str:
    if verdict.level == UNAVAILABLE and "`" in verdict.refusal:
        return f"{op}: {verdict.name} {verdict.refusal}"
    if verdict.refusal:
        problem = verdict.refusal
    elif verdict.level == FAILED and verdict.failure:
        problem = f"failed on {verdict.failure.case}: {verdict.failure.detail}"
    else:
        problem = f"is {verdict.level} for {call.case}, which strict forbids; pass validate=True to grade it, or"
        return f"{op}: {verdict.name} {problem} omit backend="
    return f"{op}: {verdict.name} {problem}; omit backend= to let Popcorn choose"
