"""The cases that an experiment runs on."""

from dataclasses import replace

from popcorn.bench._cases.grid import grid
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec


def sample(spec: Spec, kind: str, count: int, backward: bool) -> list[Case]:
    """Real models' shapes, evenly spread over the largest quarter, where the kernel and not the host sets the time.

    An op with too few such shapes also gets the grid's edge cases.
    """
    tiers = grid(spec, kind)
    grad = backward and any(case.grad for case in tiers)
    real, edges = (
        sorted((c for c in tiers if tiers[c] == tier and c.grad == grad), key=lambda c: spec.work(spec.facts(c)))
        for tier in (0, 1)
    )
    pool = (edges + real)[-max(count, len(real) // 4) :]
    count = min(count, len(pool))
    return [pool[len(pool) * (2 * i + 1) // (2 * count)] for i in range(count)]


def without_backward(cases: list[Case]) -> list[Case]:
    return list(dict.fromkeys(replace(case, grad=False) for case in cases))
