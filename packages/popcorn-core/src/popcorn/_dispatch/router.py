"""Runs the calls that the warm cache doesn't know, and fills it."""

import contextlib
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch

from popcorn._config import SCOPE, Policy, Scope
from popcorn._config.checkpoint import is_checkpoint_signal, recompute_with, saved_tensor_hooks
from popcorn._dispatch import peers
from popcorn._dispatch.backward_guard import BackwardGuard
from popcorn._dispatch.budget import Review
from popcorn._dispatch.call import Call
from popcorn._dispatch.decider import Decider
from popcorn._dispatch.explanation import Explanation, warn_about, warn_of_skipping
from popcorn._dispatch.index_guard import IndexGuard
from popcorn._dispatch.metadata import CallMeta
from popcorn._dispatch.opaque import opaque_modes
from popcorn._dispatch.record_cache import RecordCache
from popcorn._dispatch.resizing import Resizer
from popcorn._dispatch.second_order import SecondOrder
from popcorn._errors import one_line
from popcorn._records.blame import is_the_machines, lacks_memory
from popcorn._records.record import REFERENCE
from popcorn._registry import runner
from popcorn._runtime import replay
from popcorn.plugin import Implementation
from popcorn.spec._contract import Spec

Run = Callable[..., Any]  # takes every argument of the op, by position

ROUTERS: dict[str, "Router"] = {}
_CACHE_SIZE = 4096
# Warm calls before a replay is recorded; recording costs what 3 to 8 replays save. A multiple of a model's
# layer count would put the recordings in a step's first layer, where the device has no work queued to hide them.
_REPLAY_FROM = 5


class Router:
    def __init__(self, spec: Spec, op: Any) -> None:
        self.spec, self.op = spec, op  # `op` is what users call, for compiled code to call too
        self.cache: dict[Hashable, Any] = {}
        self._resizer = Resizer(spec)
        self.records = RecordCache(spec)
        self.indices = IndexGuard(spec)
        self.decider = Decider(spec, self.records, self.cache)
        self.backwards = BackwardGuard(spec, self.decider.bar)
        self.implementations, self.named = self.decider.survey.implementations, self.decider.survey.named
        ROUTERS[spec.name] = self

    def refresh(self) -> None:
        """Read the stores again, and decide every call anew."""
        self.records.forget()
        self.decider.forget()

    def settings(self, scope: Scope, backend: Any, validate: Any, bench: Any) -> tuple[Policy, str | None]:
        """The policy and the forced backend of a call with these keywords."""
        policy = scope.policy()
        for name, value in (("validate", validate), ("bench", bench)):
            if not isinstance(value, bool | None):
                raise TypeError(f"{self.spec.name}: {name} must be True or False, got {value!r}")
            if value is not None:
                policy = replace(policy, **{name: value})  # type: ignore[arg-type]
        return policy, dict(scope.forced).get(self.spec.name) if backend is None else backend

    def arguments(self, values: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self.spec.names, values, strict=True))

    def explain(self, values: tuple[Any, ...], backend: Any, validate: Any, bench: Any) -> Explanation:
        call = Call.of(self.spec, self.arguments(values))
        policy, backend = self.settings(SCOPE.get(), backend, validate, bench)
        if policy.validate or policy.bench:
            return self.decider.decide(call, policy, backend, may_check=True)
        return self.decider.predict(call, policy, backend)

    def miss(self, key: Hashable, values: tuple[Any, ...], backend: Any, validate: Any, bench: Any) -> Any:
        call, scope, keywords = self._resizer.call(self.arguments(values)), SCOPE.get(), (backend, validate, bench)
        policy, backend = self.settings(scope, backend, validate, bench)
        capturing = call.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        guarded = self.indices.check(call, capturing)
        meta = CallMeta.of(self.spec, call) if scope.listeners and not call.opaque else None
        if scope.parent:
            recompute_with(SCOPE, scope)
        decisions: list[Explanation] = []
        try:
            kernel, second_order, result = self._run_best(call, policy, backend, values, not capturing, decisions)
        finally:  # a checkpoint's recomputation ends by raising
            if meta and decisions:
                _announce(scope, meta, decisions[-1])
        decision = decisions[-1]
        if key is not None and not capturing and not call.opaque:
            if len(self.cache) >= _CACHE_SIZE:
                self.cache.clear()
            provisional, checks = peers.are_expected(), self.implementations()[decision.winner]._checks_indices

            def wrapped(run: Run) -> Run:
                run = run if checks else guarded(run)
                run = _in_scope(run, scope, meta, decision) if scope.parent else run
                run = self._until_reviewed(run, decision._review, key, *keywords) if decision._review else run
                return self._until_ranks_meet(run, *keywords) if provisional else run

            self._remember(key, kernel, second_order, wrapped)
        return result

    def _remember(
        self, key: Hashable, kernel: Run, second_order: SecondOrder | None, wrapped: Callable[[Run], Run]
    ) -> None:
        """Caches the choice. If the key recurs, a first-party kernel gives way to its replay."""
        run, calls = wrapped(second_order.around(kernel) if second_order else kernel), 0

        def counted(*values: Any) -> Any:
            nonlocal calls
            calls += 1
            if calls >= _REPLAY_FROM and replay.can_record(values):
                replayed = replay.specialise(kernel, values, second_order)
                if self.cache.get(key) is counted:
                    self.cache[key] = wrapped(replayed) if replayed else run
            return run(*values)

        self.cache[key] = counted if replay.is_first_party(kernel) else run

    def _run_best(
        self,
        call: Call,
        policy: Policy,
        backend: str | None,
        values: tuple[Any, ...],
        may_check: bool,
        decisions: list[Explanation],
    ) -> tuple[Run, SecondOrder | None, Any]:
        """The winner, its second derivatives and its result. One that raises gives way to the next, unless forced.

        `decisions` gets each choice that is tried.
        """
        raised: dict[Implementation, str] = {}
        while True:
            decision = self.decider.decide(call, policy, backend, may_check)
            decisions.append(decision)
            impl = self.implementations()[decision.winner]
            if not (backend or raised):
                warn_about(decision)
            kernel = runner(self.spec, impl)
            trains = call.case.grad and impl.name != REFERENCE and not call.opaque
            give_up = self.backwards.on_failure(impl, call) if trains and not backend else None
            second_order = SecondOrder(self.spec, call, give_up) if trains else None
            run = second_order.around(kernel) if second_order else kernel
            try:
                if give_up and may_check:
                    self.backwards.try_once(impl, kernel, call)
                with opaque_modes(self.spec.name, impl.name) if call.opaque else contextlib.nullcontext():
                    result = _charged(run, decision._review, values) if decision._review else run(*values)
                break
            except Exception as error:
                if impl.name == REFERENCE and not is_checkpoint_signal(error):
                    for innocent in raised:  # the input is at fault
                        self.decider.bar(innocent, call, None)
                passes_on = lacks_memory(error) or is_checkpoint_signal(error)
                if backend or impl.name == REFERENCE or passes_on:
                    raise
                raised[impl] = f"raised {one_line(error)}"
                self.decider.bar(impl, call, raised[impl], for_now=is_the_machines(error))
        for impl, reason in raised.items():
            if not call.opaque:  # where a portable implementation is only ever worth a try
                warn_of_skipping(impl, reason)
        return kernel, second_order, result

    def _until_reviewed(self, run: Run, review: Review, key: Hashable, *keywords: Any) -> Run:
        """A provisional choice is made again when it is due, and before a checkpoint could come to rely on it."""

        def provisional(*values: Any) -> Any:
            if review.is_due or saved_tensor_hooks(True):
                self.cache.pop(key, None)
                return self.miss(key, values, *keywords)
            return _charged(run, review, values)

        return provisional

    def _until_ranks_meet(self, run: Run, *keywords: Any) -> Run:
        """A choice that one rank made before `init_process_group` must not outlive it."""

        def provisional(*values: Any) -> Any:
            if not peers.are_present():
                return run(*values)
            self.cache.clear()
            return self.miss(None, values, *keywords)

        return provisional


def _charged(run: Run, review: Review, values: tuple[Any, ...]) -> Any:
    """Runs a call whose choice is provisional, and adds its time to what measuring could have saved."""
    start = time.perf_counter()
    result = run(*values)
    if review.budget:
        review.budget.spend(1e3 * (time.perf_counter() - start), review.expected_ms)
    return result


def _announce(scope: Scope, meta: CallMeta, decision: Explanation) -> None:
    for listener in scope.listeners:
        listener(meta, decision)


def _in_scope(run: Run, scope: Scope, meta: CallMeta | None, decision: Explanation) -> Run:
    def scoped(*values: Any) -> Any:
        recompute_with(SCOPE, scope)
        if meta:
            _announce(scope, meta, decision)
        return run(*values)

    return scoped
