"""Chooses among an op's implementations, and has them checked or measured where the choice needs it."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from popcorn._config import Policy
from popcorn._config.checkpoint import saved_tensor_hooks
from popcorn._dispatch import lock, peers
from popcorn._dispatch.budget import Budget, Review
from popcorn._dispatch.call import Call
from popcorn._dispatch.explanation import EARLIER, PEER, PLAN, Explanation
from popcorn._dispatch.measurer import Measurer
from popcorn._dispatch.record_cache import RecordCache
from popcorn._dispatch.survey import Survey
from popcorn._errors import DispatchError, warn_once
from popcorn._records.record import REFERENCE
from popcorn._selection.contenders import LARGE_MS, best_case_ms, contenders, expected_ms
from popcorn._selection.evidence import FAILED, SUSPECT, UNMEASURED
from popcorn._selection.ranking import NEEDS_CHECK, TRUSTED, UNAVAILABLE, UNSUPPORTED, Verdict
from popcorn._selection.space import EXTRAPOLATED
from popcorn.plugin import Implementation
from popcorn.spec._case import DETERMINISTIC, EMPTY, Case
from popcorn.spec._contract import Spec

_MOST_KINDS = 2**14
# Measuring for one call stops after the time that this many calls could gain, within these bounds. A later process
# measures what is left.
_PAYBACK_CALLS, _LEAST_SECONDS, _MOST_SECONDS = 10_000, 30.0, 300.0


@dataclass
class _Question:
    """One call that is being decided."""

    call: Call
    policy: Policy
    backend: str | None
    checks: Literal["run", "skip", "assume"]  # "skip" passes over what needs one, and "assume" takes it as passed
    tried: set[tuple[str, bool]] = field(default_factory=set)  # implementations, and whether they were to be timed
    review_at: float = math.inf  # when the first of the postponed checks may be tried again

    @property
    def is_put_off(self) -> bool:
        """Whether checks are on but cannot run now, as in a graph's capture. The choice then binds no later call."""
        return self.checks == "skip" and self.policy.measure


class Decider:
    """`choices` is a cache of its decisions, which it clears whenever it learns something."""

    def __init__(self, spec: Spec, records: RecordCache, choices: dict[Hashable, object]) -> None:
        self.spec, self._choices = spec, choices
        self.survey = Survey(spec, records)
        self._measurer = Measurer(self.survey, choices.clear)
        self._budgets: dict[Hashable, Budget] = {}
        # The winners for each kind of call, which stay whatever is timed later. Its lengths may need several.
        self._settled: dict[Hashable, list[Implementation]] = {}
        # For each case and then kind, the one that ran, so that a checkpoint recomputes with it.
        self._ran: dict[Case, dict[Hashable, Implementation]] = {}

    def forget(self) -> None:
        self._settled.clear()
        self._ran.clear()
        self._choices.clear()

    def bar(self, impl: Implementation, call: Call, reason: str | None, for_now: bool = False) -> None:
        """Keep an implementation from calls like this one in this process, or with no reason, stop doing so."""
        self.survey.bar(impl, call, reason, for_now)
        self._ran.pop(call.case, None)
        if not call.opaque:
            self._choices.clear()

    def decide(self, call: Call, policy: Policy, backend: str | None, may_check: bool) -> Explanation:
        is_asked = may_check and (policy.validate or policy.bench)
        may_check = is_asked or (may_check and policy.measure and lock.may_measure())
        question = _Question(call, policy, backend, "run" if may_check else "skip")
        with lock.deciding():
            if is_asked and not call.opaque:
                self._measure_on_request(question)
            kind = self._kind(question)
            decision = self._recalled(question, kind) or self._chosen(question)
            winner = self.survey.implementations()[decision.winner]
            self.survey.note_run(winner, call)
            if kind and not (decision._review or question.is_put_off):
                self._ran[call.case] = self._ran.pop(call.case, {}) | {kind: winner}
                if len(self._ran) > _MOST_KINDS:
                    del self._ran[next(iter(self._ran))]  # the oldest
            return decision

    def predict(self, call: Call, policy: Policy, backend: str | None) -> Explanation:
        """What `decide` would say if every check passed and nothing were timed. Runs nothing."""
        question = _Question(call, policy, backend, "assume" if policy.measure else "skip")
        with lock.deciding():
            decision, earlier = self._chosen(question, is_final=False), self._recalled(question, self._kind(question))
        if earlier and (earlier.winner != decision.winner or decision._rivals):
            return replace(decision, winner=earlier.winner, _imposed_by=EARLIER, _rivals=(), _review=None)
        return decision

    def _kind(self, question: _Question) -> Hashable | None:
        """What the calls that share a choice have in common. None for those that are decided one by one."""
        call, policy = question.call, question.policy
        if question.backend or policy.validate or policy.bench or self._pinned(question):
            return None
        settings = policy.objective, policy.cache_dir, policy.skip_reports, policy.measure, peers.are_present()
        return call.kind, call.stack, call.opaque, settings

    def _pinned(self, question: _Question) -> str | None:
        call = question.call
        pins = None if question.backend or call.opaque else question.policy.pins()
        return pins._pin(self.spec.name, call.case, call.stack) if pins else None

    def _draft(self, question: _Question, winner: Verdict | None = None) -> Explanation:
        """With the winner's verdict alone, or else with every verdict and no winner yet."""
        call, policy = question.call, question.policy
        verdicts = (winner,) if winner else tuple(self.survey.verdicts(call, policy, question.backend))
        return Explanation(self.spec.name, call.case, call.stack, policy, winner.name if winner else "", verdicts)

    def _recalled(self, question: _Question, kind: Hashable | None) -> Explanation | None:
        """What ran for this very case, or else a winner of its kind that can take this length too."""
        if (ran := self._ran.get(question.call.case)) and (impl := ran.get(kind)):
            # A checkpoint needs it even if it has since raised at another size.
            verdict = self.survey.verdict(impl, question.call, question.policy, forced=bool(saved_tensor_hooks(True)))
            if verdict.is_vouched:
                return self._draft(question, verdict)
        for impl in self._settled.get(kind, ()):
            verdict = self.survey.verdict(impl, question.call, question.policy)
            if verdict.level == EXTRAPOLATED and self._can_measure(question, verdict) and question.checks == "run":
                self._measure(question, [verdict])
                verdict = self.survey.verdict(impl, question.call, question.policy)
            if verdict.is_vouched or (verdict.level == EXTRAPOLATED and question.checks == "assume"):
                return self._draft(question, verdict)
        return None

    def _chosen(self, question: _Question, is_final: bool = True) -> Explanation:
        """The choice of the plan, of another rank or of this one. A final one is published and kept for its kind."""
        is_final = is_final and not question.is_put_off
        draft = self._draft(question)
        if pinned := self._pinned(question):
            draft = self._adopt(question, draft, pinned, PLAN)
        topic = self._topic(question) if len(draft._verdicts) > 1 and peers.are_present() else None
        # Adopting another rank's choice first saves this one the timing.
        if topic and not draft.winner and (agreed := peers.agree((topic, 0), "", publish=False)):
            draft = self._adopt(question, draft, agreed, PEER)
        if not draft.winner:
            draft = self._forced(question, draft) if question.backend else self._best(question, draft)
        # Ranks that cannot take an answer, such as for a limit that only this size breaks, agree on another.
        attempt = 0
        while topic and (agreed := peers.agree((topic, attempt), draft.winner, is_final)) != draft.winner:
            draft = self._adopt(question, draft, agreed, PEER)
            attempt += agreed != draft.winner
        if is_final and not (draft._review or attempt) and (kind := self._kind(question)):
            if len(self._settled) >= _MOST_KINDS:
                self._settled.clear()
            winners = self._settled.setdefault(kind, [])
            winners += {self.survey.implementations()[draft.winner]} - {*winners}
        return draft

    def _topic(self, question: _Question) -> Hashable:
        """What the ranks agree on. It has the same repr on each."""
        call, policy = question.call, question.policy
        pins = None if question.backend or call.opaque else policy.pins()
        settings = policy.objective, policy.strict, policy.validate, policy.bench, pins._digest if pins else None
        sizes = call.case.dims if self._pinned(question) else None  # a plan may pin neighbouring sizes apart
        return call.kind, sizes, call.stack.kind, call.opaque, question.backend, settings

    def _best(self, question: _Question, draft: Explanation) -> Explanation:
        """Checks the leader, and times its rivals when that is due. The reference can always lead."""
        call, start = question.call, time.monotonic()
        is_fixed = DETERMINISTIC in call.case.traits  # a fresh timing would make the choice differ between runs
        # A checkpoint's recomputation and the other ranks rely on a choice, so it cannot be revised later.
        is_final = is_fixed or bool(saved_tensor_hooks(True)) or peers.are_present()
        patience = 0.0
        while True:
            verdicts = draft._verdicts
            leader = next(v for v in verdicts if v.is_vouched or self._is_checkable(question, v))
            rivals, cost_ms = self._rivals(question, verdicts, leader)
            gain_ms = cost_ms - min([*map(best_case_ms, rivals), cost_ms])
            patience = patience or min(max(gain_ms * _PAYBACK_CALLS / 1e3, _LEAST_SECONDS), _MOST_SECONDS)
            if time.monotonic() > start + patience:
                rivals = []
            budget = self._budget(question) if rivals else None
            has_begun = any(timed for _, timed in question.tried)
            is_due = bool(budget and (is_final or gain_ms >= LARGE_MS or budget.is_earned or has_begun))
            if question.checks == "run" and is_due and is_fixed:
                self._measure(question, rivals[:1])
            elif question.checks == "run" and is_due:
                # All at once, as they compile side by side and share the float64 answers.
                is_open = (leader.is_guess or not leader.is_vouched) and self._can_measure(question, leader, True)
                self._measure(question, [leader] * is_open + rivals, timed=True)
            elif question.checks == "run" and not leader.is_vouched:
                self._measure(question, [leader])
            else:
                at = math.inf if is_final else min(question.review_at, self.survey.next_unbarring(call))
                review = Review(budget, at, cost_ms) if budget or at < math.inf else None
                # It is not among the ranked verdicts, where it would be timed against kernels and could beat them.
                if leader.name == REFERENCE and (stock := self.survey.last_resort(verdicts, call, question.policy)):
                    leader = stock
                    draft = replace(draft, _verdicts=(stock, *(v for v in verdicts if v.name != stock.name)))
                return replace(draft, winner=leader.name, _review=review, _rivals=tuple(v.name for v in rivals))
            draft = self._draft(question)

    def _rivals(self, question: _Question, verdicts: Sequence[Verdict], leader: Verdict) -> tuple[list[Verdict], float]:
        """Those that are worth measuring against the leader and can be, and what the leader costs."""
        call, policy, impls = question.call, question.policy, self.survey.implementations()
        usable = [v for v in verdicts if not v.refusal and not impls[v.name].backend.slow_start]
        if len(usable) < 2 or question.checks == "skip":
            return [], 0.0
        candidates = {v.name: self.survey.candidate(impls[v.name]) for v in usable}
        facts = candidates, call.point.work, call.case.grad, call.device.type
        found = contenders(verdicts, leader, *facts, policy.objective)
        untimed = DETERMINISTIC in call.case.traits or call.opaque
        if untimed:  # with no new timing, only one that already ranks ahead can win
            found = [v for v in found if not v.is_vouched and verdicts.index(v) < verdicts.index(leader)]
        found = [v for v in found if self._can_measure(question, v, timed=not untimed)]
        return found, expected_ms(leader, *facts)

    def _budget(self, question: _Question) -> Budget:
        call = question.call
        key = self.survey.model_of(call), call.stack, question.policy.cache_dir
        if key not in self._budgets:
            if len(self._budgets) >= _MOST_KINDS:
                self._budgets.clear()
            self._budgets[key] = Budget(call.device.type)
        return self._budgets[key]

    def _is_checkable(self, question: _Question, verdict: Verdict) -> bool:
        """Whether a check on the first call may admit it. A backend that is slow to start must have passed here."""
        if verdict.level not in NEEDS_CHECK or not self._can_measure(question, verdict):
            return False
        return verdict.level == EXTRAPOLATED or not self.survey.implementations()[verdict.name].backend.slow_start

    def _can_measure(self, question: _Question, verdict: Verdict, timed: bool = False) -> bool:
        if question.checks == "skip":
            return False
        if retry := self._measurer.postponed(verdict, question.call, question.policy):
            question.review_at = min(question.review_at, retry.at)
            return False
        return not {(verdict.name, True), (verdict.name, timed)} & question.tried

    def _measure(self, question: _Question, verdicts: Sequence[Verdict], timed: bool = False) -> None:
        timed = timed and not question.call.opaque
        question.tried.update((verdict.name, timed) for verdict in verdicts)
        is_asked = bool(question.backend) and not question.policy.vets_forced
        self._measurer.measure(verdicts, question.call, question.policy, timed, is_asked)

    def _forced(self, question: _Question, draft: Explanation) -> Explanation:
        """A forced backend needs no pass unless `strict` is on, but any failure must have been graded again."""
        strict = question.policy.strict or question.policy.vets_forced
        checkable = (*NEEDS_CHECK, SUSPECT, *[UNMEASURED] * question.policy.vets_forced)
        while True:
            usable = [v for v in draft._verdicts if not v.refusal and v.level != FAILED]
            usable.sort(key=lambda v: not v.is_vouched)
            for verdict in usable:
                if verdict.is_vouched or not (strict or verdict.level == SUSPECT):
                    return replace(draft, winner=verdict.name)
                if verdict.level in checkable and self._can_measure(question, verdict):
                    if question.checks == "assume":
                        return replace(draft, winner=verdict.name)
                    self._measure(question, [verdict])
                    draft = self._draft(question)
                    break
            else:
                raise DispatchError(_complaint(self.spec.name, (*usable, *draft._verdicts)[0], question.call))

    def _adopt(self, question: _Question, draft: Explanation, name: str, source: str) -> Explanation:
        """Make a plan's or another rank's choice the winner. It needs a pass here, so it may be graded first."""
        verdict = next((v for v in draft._verdicts if v.name == name), None)
        if verdict and not verdict.refusal and verdict.level != FAILED:
            if question.checks == "run" and not verdict.is_vouched and self._can_measure(question, verdict):
                self._measure(question, [verdict])
                draft = replace(draft, _verdicts=self._draft(question)._verdicts)
                verdict = next(v for v in draft._verdicts if v.name == name)
            if question.checks == "assume" or verdict.is_vouched:
                return replace(draft, winner=name, _imposed_by=source, _review=None)
        is_expected = verdict and verdict.level == UNSUPPORTED and source == PEER
        if question.checks != "assume" and not (is_expected or question.is_put_off):
            problem = _problem(verdict, question.call) if verdict else "is not installed"
            warn_once((self.spec.name, name, source), f"{self.spec.name}: {source} chose {name}, which here {problem}")
        return draft

    def _measure_on_request(self, question: _Question) -> None:
        """For `validate=` and `bench=`."""
        call, policy, impls = question.call, question.policy, self.survey.implementations()

        def is_wanted(verdict: Verdict) -> bool:
            failed_here = verdict.level == FAILED and verdict.failure and verdict.failure.case.dims == call.case.dims
            if verdict.refusal or failed_here or EMPTY in call.case.traits or not self._can_measure(question, verdict):
                return False
            if policy.bench:
                return not verdict.timed
            is_too_slow = impls[verdict.name].backend.slow_start and not (question.backend or verdict.is_vouched)
            return not verdict.graded and verdict.level != TRUSTED and not is_too_slow

        if wanted := list(filter(is_wanted, self.survey.verdicts(call, policy, question.backend))):
            question.tried.update((verdict.name, policy.bench) for verdict in wanted)
            self._measurer.measure(wanted, call, policy, policy.bench, bool(question.backend), thorough=True)
            self.forget()


def _problem(verdict: Verdict, call: Call) -> str:
    if verdict.refusal:
        return verdict.refusal
    if failure := verdict.failure:
        again = ", and could not be graded again" * (verdict.level == SUSPECT)
        return f"failed on {failure.case}: {failure.detail}{again}"
    return f"is {verdict.level} for {call.case}"


def _complaint(op: str, verdict: Verdict, call: Call) -> str:
    if verdict.level == UNAVAILABLE and "`" in verdict.refusal:
        advice = ""
    elif verdict.refusal or verdict.level == FAILED:
        advice = "; omit backend= to let Popcorn choose"
    elif verdict.level == SUSPECT:
        advice = "; pass validate=True to grade it, or omit backend="
    else:
        advice = ", which strict forbids; pass validate=True to grade it, or omit backend="
    return f"{op}: {verdict.name} {_problem(verdict, call)}{advice}"
