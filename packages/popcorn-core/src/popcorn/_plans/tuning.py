"""Turns a workload into a plan."""

from dataclasses import replace

from popcorn._config import SCOPE, Policy
from popcorn._dispatch.call import Call
from popcorn._dispatch.explanation import Explanation
from popcorn._dispatch.metadata import CallMeta
from popcorn._dispatch.router import ROUTERS
from popcorn._plans.format import Choice, Contents, Cost
from popcorn._plans.plan import Plan
from popcorn._plans.workload import Workload
from popcorn._records.record import REFERENCE
from popcorn._registry import code_of


def tune(workload: Workload) -> Plan:
    """Grade and time every candidate on each call of the workload, and return a plan of the winners.

    It follows `popcorn.config`'s objective. The records go to the cache, so nothing is measured twice.
    """
    if not isinstance(workload, Workload):
        raise TypeError(
            f"popcorn.tune takes the workload of `with popcorn.record() as workload:`, got {workload!r:.80}"
        )
    if not (calls := workload._distinct()):
        raise ValueError("popcorn.tune: the workload has no calls; run a step inside `with popcorn.record():`")
    policy = replace(SCOPE.get().policy(), validate=False, bench=False, plan=None)
    # Find every untuned winner before measuring anything, as new records change the choices for other calls.
    untuned = [_decide(meta, policy).winner for meta, _ in calls]
    choices = [
        _choice(meta, count, _decide(meta, replace(policy, bench=True)), before)
        for (meta, count), before in zip(calls, untuned, strict=True)
    ]
    return Plan(Contents(policy.objective, tuple(choices)))


def _decide(meta: CallMeta, policy: Policy) -> Explanation:
    decider = ROUTERS[meta.spec.name].decider
    with meta.modes():
        arguments = meta.arguments() if policy.bench else {}
        call = Call.at(meta.spec, arguments, meta.case, meta.device, None)
        return (
            decider.decide(call, policy, None, may_check=True) if policy.bench else decider.predict(call, policy, None)
        )


def _choice(meta: CallMeta, count: int, decision: Explanation, before: str) -> Choice:
    def cost(name: str) -> Cost:
        verdict = next(v for v in decision._verdicts if v.name == name)
        if not (verdict.timed and verdict.estimate):
            return Cost(name)
        peak = verdict.estimate.peak_bytes
        return Cost(name, float(f"{verdict.estimate.cost_ms:.4g}"), None if peak is None else round(peak))

    spec = meta.spec
    code = code_of(spec, ROUTERS[spec.name].implementations()[decision.winner])
    return Choice(
        spec.name,
        meta.case,
        decision._stack,
        (code.fingerprint, code.library, code.contract),
        count,
        *map(cost, (decision.winner, before, REFERENCE)),
    )
