"""A workload's tuned choices, which pin dispatch."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from popcorn._dispatch import earlier_code
from popcorn._dispatch.router import ROUTERS
from popcorn._errors import unknown, warn_once
from popcorn._files import written_whole
from popcorn._plans.format import Choice, Contents, Cost, dumps, loads
from popcorn._records.record import REFERENCE, Stack, stack_of
from popcorn._registry import code_of, load_failure, unavailable
from popcorn._text import duration, size, table
from popcorn.spec._binding import checked_scalar
from popcorn.spec._case import TRAITS, Case, dtype_name
from popcorn.spec._contract import SPECS, Spec


class Plan:
    """The implementation to run for each call of a workload. `popcorn.tune` and `Plan.load` make one.

    Print it for the expected gain, and pin it with `popcorn.config(plan=...)` or POPCORN_PLAN.
    """

    def __init__(self, contents: Contents) -> None:
        if not isinstance(contents, Contents):
            raise TypeError("a Plan comes from popcorn.tune(workload) or popcorn.Plan.load(path)")
        self._contents = contents
        self._text = dumps(contents)
        self._digest = hashlib.sha256(self._text.encode()).hexdigest()[:16]
        self._reviewed: set[Stack] = set()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Raises OSError if the file cannot be read, and ValueError if it is not a plan."""
        try:
            return cls(loads(Path(path).expanduser().read_bytes()))
        except ValueError as error:
            raise ValueError(f"cannot load the plan {os.fspath(path)}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON. The file appears whole, so every rank of a job may save to one path."""
        with written_whole(Path(path).expanduser().resolve()) as file:
            file.write(self._text.encode())

    def differences(self) -> list[str]:
        """How this machine and its code differ from those that the plan was tuned on. Empty if it fits."""
        return list(dict.fromkeys(found for c in self._contents.choices for found in _differences(c, _stack_like(c))))

    def _pin(self, op: str, case: Case, stack: Stack) -> str | None:
        """The backend that the plan prefers for a call. Dispatch still runs it only if the evidence allows."""
        if stack not in self._reviewed:
            self._reviewed.add(stack)
            self._review(stack)
        return self._pins.get((op, case, stack.kind))

    @cached_property
    def _pins(self) -> dict[tuple[str, Case, str], str]:
        return {(c.op, _normal(c), c.stack.kind): c.pinned.backend for c in self._contents.choices}

    def _review(self, stack: Stack) -> None:
        stacks = {c: stack if c.stack.kind == stack.kind else _stack_like(c) for c in self._contents.choices}
        if found := list(dict.fromkeys(text for c, here in stacks.items() for text in _differences(c, here))):
            listed = "; ".join(found[:6]) + f"; and {len(found) - 6} more" * (len(found) > 6)
            advice = "Its kernels only run once they have passed here. Run popcorn.tune again for a plan that fits"
            warn_once((self._digest, stack), f"the plan does not fit: {listed}. {advice}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and other._digest == self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        choices = self._contents.choices
        by_memory = self._contents.objective == "memory"

        def shown(cost: Cost | None) -> str:
            return "-" if cost is None else size(cost.peak_bytes) if by_memory else duration(cost.ms)

        rows = [
            (c.op, c.calls, c.pinned.backend, shown(c.pinned), shown(c.untuned), shown(c.reference), c.case)
            for c in choices
        ]
        lines = [table([("op", "calls", "backend", "tuned", "untuned", "reference", "case"), *rows])]
        lines += _gain(choices, "untuned", "untuned dispatch", by_memory)
        lines += _gain(choices, "reference", "the reference", by_memory)
        return "\n".join([*lines, *(table([[f"differs: {text}"]]) for text in self.differences())])


def _gain(choices: tuple[Choice, ...], field: str, label: str, by_memory: bool) -> Iterator[str]:
    """A line that compares the plan with the alternative in `field`, over the calls that were measured both ways."""
    costs = [(c.calls, c.pinned, other) for c in choices if (other := getattr(c, field))]
    found = [(a.peak_bytes, b.peak_bytes) if by_memory else (a.ms and n * a.ms, b.ms and n * b.ms) for n, a, b in costs]
    if pairs := [(a, b) for a, b in found if a is not None and b]:
        ours, theirs = (max(side) if by_memory else sum(side) for side in zip(*pairs, strict=True))
        shown = " in place of ".join(size(x) if by_memory else duration(x) for x in (ours, theirs))
        part = f", over {len(pairs)} of {len(choices)} cases" * (len(pairs) < len(choices))
        what = "the largest peak is" if by_memory else "these calls take"
        yield f"against {label}, {what} {shown} ({ours / theirs - 1:+.0%}){part}"


def _normal(choice: Choice) -> Case:
    """The choice's case without options at their defaults, which a file may spell out but calls never have."""
    if choice.op not in ROUTERS:
        return choice.case
    scalars = ROUTERS[choice.op].spec.scalars
    kept = [
        (name, value) for name, value in choice.case.scalars if name not in scalars or value != scalars[name].default
    ]
    return replace(choice.case, scalars=tuple(kept))


def _stack_like(choice: Choice) -> Stack | None:
    """This machine's stack for the choice's device type, if it has such a device."""
    if choice.stack.kind == "cuda" and torch.cuda.is_available():
        return stack_of(torch.device("cuda", torch.cuda.current_device()))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if choice.stack.kind in ("cpu", accelerator and accelerator.type):
        return stack_of(torch.device(choice.stack.kind))
    return None


def _differences(choice: Choice, here: Stack | None) -> Iterator[str]:
    if here is None:
        yield f"it is for a {choice.stack.kind} device, and this machine has none"
        return
    for name, label in (("device", "the device"), ("torch", "torch"), ("triton", "Triton")):
        if (then := getattr(choice.stack, name)) and then != (now := getattr(here, name)):
            yield f"{label} was {then} and is {now or 'absent'}"
    if choice.op not in ROUTERS:
        yield unknown("op", choice.op, ROUTERS)
        return
    router, name = ROUTERS[choice.op], choice.pinned.backend
    yield from (f"{choice.op}: {text}" for text in _unknown_names(router.spec, choice.case))
    yield from _impossible_options(router.spec, _normal(choice))
    if (impl := router.implementations().get(name)) is None:
        yield f"{choice.op}: {unknown('backend', name, router.implementations())}"
    elif reason := unavailable(impl.backend, here.kind) or load_failure(router.spec, impl):
        yield f"{choice.op}: {name} {reason}"
    else:
        code, (fingerprint, library, contract) = code_of(router.spec, impl), choice.code
        if library and library != code.library:
            yield f"the library of {impl.backend.name} was {library} and is {code.library or 'absent'}"
        used = earlier_code.options_in(router.spec, _normal(choice))
        then = earlier_code.updated(router.spec, impl, replace(code, fingerprint=fingerprint, contract=contract), used)
        if earlier_code.differs(then.contract, code.contract, shipped=choice.op in SPECS):
            yield f"{choice.op}: the reference has changed"
        elif name != REFERENCE and earlier_code.differs(then.fingerprint, code.fingerprint, bool(impl.backend.records)):
            yield f"{choice.op}: {name} is not the code that was tuned"


def _unknown_names(spec: Spec, case: Case) -> Iterator[str]:
    """A message for each name in the case that the op lacks. A choice with such a name would match no call."""
    yield from (unknown("dimension", name, spec.dims) for name, _ in case.dims if name not in spec.dims)
    yield from (unknown("option", name, spec.scalars) for name, _ in case.scalars if name not in spec.scalars)
    yield from (unknown("trait", name, TRAITS) for name in case.traits if name not in TRAITS)
    for name, dtype in case.dtypes:
        if name not in spec.tensors:
            yield unknown("tensor", name, spec.tensors)
        elif dtype not in (allowed := [*map(dtype_name, spec.tensors[name].type.dtypes)]):
            yield unknown(f"dtype of {name},", dtype, allowed)
    tensors = [name for name, param in spec.tensors.items() if not param.type.optional]
    given = dict(case.dims + case.dtypes)
    sizes = [name for name, param in spec.scalars.items() if param.size and type(None) not in param.types]
    yield from (f"a choice lacks {name}" for name in (*tensors, *spec.dims_of(tensors), *sizes) if name not in given)


def _impossible_options(spec: Spec, case: Case) -> Iterator[str]:
    """A message for each option value that no call can have, such as a number in quotes."""
    for name, value in ((name, value) for name, value in case.scalars if name in spec.scalars):
        if spec.scalars[name].size and value is not None:
            yield f'{spec.name}: {name} is a size, so it belongs in "dims"'
            continue
        try:
            checked_scalar(spec, spec.scalars[name], list(value) if isinstance(value, tuple) else value)
        except (TypeError, ValueError) as error:
            yield str(error)
