"""A call whose arguments have been checked."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn._compat import get_interpreter_stack, is_fake, is_in_dual_level
from popcorn._dispatch import peers
from popcorn._records.hazards import exposure
from popcorn._records.record import Stack, stack_of
from popcorn._registry import limit_facts
from popcorn._selection.space import Point
from popcorn.spec._binding import bind, traits_of
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec
from popcorn.spec._rules import Facts, ask

PLAIN = (Tensor, torch.nn.Parameter)
META = "meta tensors"


class Call(NamedTuple):
    arguments: Mapping[str, Any]
    case: Case
    facts: Facts
    point: Point
    device: torch.device
    stack: Stack
    opaque: str | None  # why no kernel could read these tensors
    # These hold for all lengths up to the same powers of two.
    variant: Hashable
    kind: Hashable
    exposure: Hashable

    @staticmethod
    def of(spec: Spec, arguments: Mapping[str, Any]) -> "Call":
        case = bind(spec, arguments)
        tensors = [arguments[name] for name in spec.tensors if arguments[name] is not None]
        opaque = opacity(tensors)
        if not opaque:
            case = case.having(*traits_of(spec, arguments, case.grad))
        return Call.at(spec, arguments, case, tensors[0].device, opaque)

    @staticmethod
    def at(spec: Spec, arguments: Mapping[str, Any], case: Case, device: torch.device, opaque: str | None) -> "Call":
        stack = stack_of(device)
        facts = limit_facts(spec.facts(case), stack)
        shared = spec.variant(case), peers.kind_of(spec, case), exposure(spec, case)
        return Call(arguments, case, facts, Point.of(spec, case, facts), device, stack, opaque, *shared)

    def resized(self, spec: Spec, arguments: Mapping[str, Any], dims: tuple[tuple[str, int], ...]) -> "Call | None":
        """This call at other lengths with the same powers of two, unchecked. None if more than the sizes changes."""
        old, facts = self.case, dict(self.facts)
        facts.update(dims)
        for name, formula in spec.derived.items():
            facts[name] = ask(formula, facts)
            if (facts[name] == 1) != (self.facts[name] == 1):  # some hazards bear only on sizes of 1
                return None
        if stack_of(self.device) is not self.stack:
            return None
        case = Case(dims, old.dtypes, old.scalars, old.grad, old.traits)
        return Call(arguments, case, facts, Point.of(spec, case, facts), *self[4:])


def has_no_values(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_meta or (type(x) not in PLAIN and is_fake(x)))


def transforms() -> str | None:
    """The transforms that the running code is under."""
    names = [level.key().name.lower() for level in get_interpreter_stack() or ()]
    if names:
        return f"torch.func transforms ({', '.join(names)})"
    return "forward-mode differentiation" if is_in_dual_level() else None


def opacity(tensors: Iterable[Tensor], plain: tuple[type, ...] = PLAIN) -> str | None:
    if reason := transforms():
        return reason
    if torch.jit.is_tracing():  # which would take a kernel's result for a constant
        return "torch.jit.trace"
    for tensor in tensors:
        if type(tensor) not in plain:
            return f"the tensor subclass {type(tensor).__name__}"
        if tensor.layout != torch.strided:
            return "sparse tensors"
        if tensor.is_meta:
            return META
    return None
