"""Measures the grids of some ops, in rounds: what one round times shows the next where the crossovers are."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from popcorn._records import store
from popcorn._records.record import Record, stack_of
from popcorn.bench._cases.crossovers import crossovers
from popcorn.bench._cases.grid import CROSSOVER_TIER, grid
from popcorn.bench._stores import known_records
from popcorn.bench._timing.timer import BUSY
from popcorn.bench._workers.gpus import by_model
from popcorn.bench._workers.run import Settings
from popcorn.bench._workers.schedule import Schedule, plan, regrading, series_of
from popcorn.kernels._op import Op
from popcorn.spec._case import Case

_SHORTEST_ROUND = 30.0  # seconds; starting the workers takes a good part of that


@dataclass(frozen=True)
class Request:
    ops: Sequence[Op[Any]]
    backends: Sequence[str]
    depth: int  # how many tiers of the grids
    cases: Sequence[Case] = ()  # in place of the grid of the one op
    resume: bool = True
    limit: int | None = None  # on the number of cases
    shard: tuple[int, int] = (0, 1)
    also_known: Sequence[Path] = ()  # further stores whose cases need no measuring
    regrade_only: bool = False  # nothing but the hazards that older passes lack


Execute = Callable[[Schedule, Settings], list[Record]]


def fill_on(devices: Sequence[torch.device], request: Request, settings: Settings, execute: Execute) -> list[Record]:
    """Devices of one model share the work. Each model needs all of it, so models take turns and split the budget."""
    deadline, models = time.monotonic() + settings.budget, by_model(devices)
    records = []
    for done, (first, *others) in enumerate(models):
        budget = (deadline - time.monotonic()) / (len(models) - done)
        records += fill(request, replace(settings, device=first, siblings=others, budget=budget), execute)
    return records


def fill(request: Request, settings: Settings, execute: Execute) -> list[Record]:
    """Returns the new records."""
    deadline, stack = time.monotonic() + settings.budget, stack_of(settings.device)
    names = [op.__name__ for op in request.ops]
    records: list[Record] = []
    tried: set[tuple[Op[Any], Case]] = set()
    allowance = request.limit or math.inf
    if request.resume and (todo := _first(_regrading(request, settings), allowance)).items:
        records, allowance = execute(todo, settings), allowance - len(todo.items)
    while allowance > 0 and not request.regrade_only and (not tried or deadline - time.monotonic() > _SHORTEST_ROUND):
        known = known_records(names, [settings.store, *request.also_known]) if request.resume else records
        cases = {op: _cases(request, op, known, settings) for op in request.ops}
        cases = {op: {c: tier for c, tier in tiers.items() if (op, c) not in tried} for op, tiers in cases.items()}
        tried |= {(op, case) for op, tiers in cases.items() for case in tiers}
        todo = _first(plan(cases, stack, request.backends, known), allowance)
        if not (todo.items or todo.refusals):
            break
        allowance -= len(todo.items)
        records = [*records, *execute(todo, replace(settings, budget=deadline - time.monotonic()))]
        if any(BUSY in record.detail for record in records):
            break
    return store.distinct(records)


def _regrading(request: Request, settings: Settings) -> Schedule:
    known = known_records([op.__name__ for op in request.ops], [settings.store, *request.also_known])
    items = regrading(request.ops, stack_of(settings.device), request.backends, known).items
    shard, shards = request.shard
    return Schedule([i for i in items if i.series % shards == shard and i.case in (request.cases or [i.case])], [])


def _cases(request: Request, op: Op[Any], known: Sequence[Record], settings: Settings) -> Mapping[Case, int]:
    spec, (shard, shards) = op._spec, request.shard
    tiers = dict.fromkeys(request.cases, 0)
    if not tiers:
        between = crossovers(spec, (r for r in known if r.op == spec.name), stack_of(settings.device))
        tiers = {**dict.fromkeys(between, CROSSOVER_TIER), **grid(spec, settings.device.type)}
    # A whole series goes to one shard, which then compiles its kernels once and sees its crossovers.
    return {c: tier for c, tier in tiers.items() if tier < request.depth and series_of(spec, c) % shards == shard}


def _first(todo: Schedule, count: float) -> Schedule:
    if len(todo.items) <= count:
        return todo
    items = todo.items[: int(count)]
    kept = {(item.op.__name__, item.case) for item in items}
    return Schedule(items, [record for record in todo.refusals if (record.op, record.case) in kept])
