"""A call whose arguments have been checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from popcorn._records.record import Stack, stack_of
from popcorn._registry import limit_facts
from popcorn._selection.space import Point
from popcorn.spec._binding import bind, traits_of
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec
from popcorn.spec._rules import Facts


@dataclass(frozen=True)
class Call:
    arguments: Mapping[str, Any]
    case: Case
    facts: Facts
    point: Point
    device: torch.device
    stack: Stack
    opaque: str | None  # why no kernel could read these tensors

    @staticmethod
    def of(spec: Spec, arguments: Mapping[str, Any]) -> "Call":
        case = bind(spec, arguments)
        tensors = [arguments[name] for name in spec.tensors if arguments[name] is not None]
        opaque = _opaque(tensors)
        if not opaque:
            case = case.having(*traits_of(spec, arguments, case.grad))
        device = tensors[0].device
        stack = stack_of(torch.device("meta") if opaque else device)
        facts = limit_facts(spec.facts(case), stack)
        return Call(arguments, case, facts, Point.of(spec, case, facts), device, stack, opaque)


def _opaque(tensors: list[Tensor]) -> str | None:
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func transforms or forward-mode differentiation"
    for tensor in tensors:
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return f"the tensor subclass {type(tensor).__name__}"
        if tensor.is_meta or tensor.layout != torch.strided:
            return "meta or sparse tensors"
    return None
