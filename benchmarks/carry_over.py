"""Shows how good the choices are that one GPU's records lead to on another.

    python benchmarks/carry_over.py [OP ...] [--source H100] [--target H200]

It runs nothing. For each case that is on record for the target, it ranks the implementations as dispatch would there
with the source's records alone, and looks up the first one's time and verdict in the target's records. A case
is bound by the device if its best candidate takes longer there than on the host.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import popcorn
from popcorn._records.record import FAILURES, REFERENCE, Record, Timing
from popcorn._registry import limit_facts, unsupported
from popcorn._selection.evidence import Candidate, Evidence
from popcorn._selection.ranking import NEEDS_CHECK, rank
from popcorn._selection.space import Point
from popcorn._text import table
from popcorn.bench._stores import is_stale, known_records
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec


@dataclass(frozen=True)
class Outcome:
    op: str
    case: Case
    choice: str
    timings: dict[str, Timing]  # on the target, of what passed there
    failed: bool  # the choice did, on the target

    @property
    def best(self) -> Timing:
        return min(self.timings.values(), key=lambda timing: timing.cost_ms)

    @property
    def bound_by_device(self) -> bool:
        return self.best.device_ms > self.best.host_ms

    @property
    def regret(self) -> float:
        return self.timings[self.choice].cost_ms / self.best.cost_ms


def outcomes(spec: Spec, source: Sequence[Record], target: Sequence[Record]) -> Iterator[Outcome]:
    evidence, impls = Evidence(spec, source), popcorn.KERNELS[spec.name]._router.implementations()
    codes = {record.impl: record.code for record in (*source, *target) if record.impl in impls}
    by_case = defaultdict(list)
    for record in target:
        if not record.case.traits and record.status != "unsupported":
            by_case[record.case, record.stack].append(record)
    for (case, stack), own in by_case.items():
        facts = spec.facts(case)
        candidates = [
            Candidate(name, code, impls[name].backend.portable, impls[name].backend.stock)
            for name, code in codes.items()
            if not unsupported(spec, impls[name], limit_facts(facts, stack))
        ]
        verdicts = rank(evidence, case, Point.of(spec, case, facts), stack, candidates, "time")
        choice = next((v.name for v in verdicts if v.is_vouched or v.level in NEEDS_CHECK), REFERENCE)
        failed = {record.impl for record in own if record.status in FAILURES}
        timings = {r.impl: r.timing for r in own if r.timing and r.impl not in failed}
        yield Outcome(spec.name, case, choice, timings, choice in failed)


def summary(name: str, found: Sequence[Outcome]) -> tuple[str, ...]:
    regrets = [outcome.regret for outcome in found]
    gains = [o.timings[REFERENCE].cost_ms / o.timings[o.choice].cost_ms for o in found if REFERENCE in o.timings]
    shares = (f"{statistics.mean(regret <= most for regret in regrets):.0%}" for most in (1, 1.1))
    means = (f"{statistics.geometric_mean(ratios):.3f}" if ratios else "-" for ratios in (regrets, gains))
    return name, str(len(found)), *shares, f"{max(regrets):.2f}", *means


def report(found: Sequence[Outcome]) -> None:
    compared = [o for o in found if o.choice in o.timings and len(o.timings) > 1]
    if not compared:
        raise SystemExit("the target has no case with the times of the choice and of another; fill its grid first")
    groups = {op: [o for o in compared if o.op == op] for op in dict.fromkeys(o.op for o in compared)}
    groups["bound by the device"] = [o for o in compared if o.bound_by_device]
    groups["bound by the host"] = [o for o in compared if not o.bound_by_device]
    lines = [summary(name, group) for name, group in {**groups, "all": compared}.items() if group]
    heading = "op", "cases", "best", "within 10%", "worst", "choice/best", "reference/choice"
    print(table([heading, *lines]), end="\n\n")
    for outcome in (o for o in found if o.failed):
        print(f"{outcome.op} on {outcome.case}: the choice, {outcome.choice}, FAILED")
    print(f"The choice failed on {sum(o.failed for o in found)} of {len(found)} cases.")
    print(f"{len(found) - len(compared)} cases lack its time, or any other to compare it with.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP")
    parser.add_argument("--source", default="H100", help="part of a device's name")
    parser.add_argument("--target", default="H200", help="part of another's")
    options = parser.parse_args()
    found: list[Outcome] = []
    for name in options.ops or popcorn.KERNELS:
        records = [record for record in known_records([name]) if not is_stale(record)]
        source, target = ([r for r in records if part in r.stack.device] for part in (options.source, options.target))
        found += outcomes(popcorn.KERNELS[name]._spec, source, target)
    report(found)


if __name__ == "__main__":
    main()
