"""A reference in the caller's graph, behind the checks of its offsets and indices. Dynamo traces this code."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn._compat import assert_async
from popcorn._dispatch.index_guard import Limits, check_on_host, requirement, valid_entries
from popcorn._dispatch.router import ROUTERS
from popcorn.spec._contract import Spec
from popcorn.spec._rules import wanted


def inline(spec: Spec, values: Sequence[Any], opaque: str) -> Any:
    bounded = () if opaque else _bounded(spec.name)
    if not bounded:
        return spec.reference(*values)
    arguments = dict(zip([param.name for param in spec.params], values, strict=True))
    for name in bounded:
        x, bounds = arguments[name], spec.tensors[name].type.values.bounds
        if x is None or bounds is None:
            continue
        limits = Limits.of(bounds, lambda fact: _fact(spec, arguments, fact))
        # An export gets PyTorch's own assertion in place of our custom op, so that it loads without Popcorn.
        if x.device.type == "cpu" and not is_exporting():
            arguments[name] = _checked(spec.name, name, x, [*limits])
        else:
            valid = valid_entries(x, limits)
            assert_async(valid.all(), requirement(spec, name))
            arguments[name] = x.where(valid, 0)  # else the compiler's own, vaguer bounds check may fire first
    return spec.reference(*arguments.values())


@torch.compiler.assume_constant_result
def _bounded(op: str) -> tuple[str, ...]:
    return tuple(name for name, param in ROUTERS[op].spec.tensors.items() if param.type.values.bounds)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Evaluated outside the trace, because inside one torch 2.11 answers True even for `torch.compile`."""
    return torch.compiler.is_exporting()


def _fact(spec: Spec, arguments: Mapping[str, Any], name: str) -> Any:
    """A scalar or a dimension, which stays a symbol if it is one."""
    if name in arguments:
        return arguments[name]
    if name in spec.derived:
        return spec.derived[name](*[_fact(spec, arguments, other) for other in wanted(spec.derived[name])])
    for param in spec.tensors.values():
        if (x := arguments[param.name]) is None:
            continue
        if param.leading and name == spec.rows:
            return math.prod(x.shape[: x.ndim - len(param.axes)])
        for i, axis in enumerate(param.axes):
            if axis.binds and axis.text == name:
                return x.shape[i - len(param.axes)]
    return None


@torch.library.custom_op("popcorn::checked", mutates_args=())
def _checked(op: str, name: str, x: Tensor, limits: list[int]) -> Tensor:
    """Checks x's indices and returns a copy. The reference reads the copy, so the check is not dropped or delayed."""
    check_on_host(ROUTERS[op].spec, name, x, Limits(*limits))
    return x.clone()


@_checked.register_fake
def _(op: str, name: str, x: Tensor, limits: list[int]) -> Tensor:
    return torch.empty_like(x)
