"""Binds a call that differs from an earlier one only in its lengths, without repeating what that one's checks showed.

It reports no errors. A call that it cannot vouch for goes to `Call.of`, which checks everything.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from popcorn._compat import get_deterministic_algorithms
from popcorn._dispatch.call import PLAIN, Call, transforms
from popcorn._runtime.autocast import autocast_dtype
from popcorn.spec._contract import Spec
from popcorn.spec._rules import Facts, Rule

_MOST_KEPT = 4096


class _Layout(NamedTuple):
    """Where the dimensions are in a call's sizes: its arguments, with each tensor replaced by its shape."""

    read: Callable[[Sequence[Any]], tuple[Any, Hashable]]  # a case's dims, and the same with lengths by power of two
    fits: Callable[[Sequence[Any], Facts], bool]  # whether the axes that define no dimension have the right size
    first: int  # the place of the first tensor


@functools.lru_cache(maxsize=1024)
def _layout(spec: Spec, ranks: tuple[int | None, ...]) -> _Layout:
    """For each parameter, `ranks` has a tensor's number of axes, 0 for a scalar, or None if it is None."""
    given = {p.name: (f"_sizes[{i}]", rank) for i, p in enumerate(spec.params) if (rank := ranks[i]) is not None}
    dims = {name: given[name][0] for name, param in spec.scalars.items() if param.size and name in given}
    fronts, checks, named = [], [], set[str]()
    for param in (param for name, param in spec.tensors.items() if name in given):
        shape, rank = given[param.name]
        fronts += [f"{shape}[:{max(0, rank - len(param.axes))}]"] * param.leading
        for back, axis in zip(range(1, rank + 1), reversed(param.axes), strict=False):
            if axis.binds and axis.text not in (*dims, *spec.derived, *spec.scalars):
                dims[axis.text] = f"{shape}[-{back}]"
            else:
                checks.append(f"{shape}[-{back}] in (_int({axis.text}), {'1' * axis.broadcasts})")
                named.update(axis.names)
    if fronts:
        dims[spec.rows] = f"_prod({fronts[0]})"
        checks += [f"{front} == {fronts[0]}" for front in fronts[1:]]
    pairs = "".join(f"({name!r}, {name}), " for name in sorted(dims))
    rounded = "".join(f"({name} - 1).bit_length(), " if name in spec.varying else f"{name}, " for name in dims)
    lines = ["def _read(_sizes):", *(f" {name} = {size}" for name, size in dims.items())]
    lines += [f" return ({pairs}), ({rounded})", "def _fits(_sizes, _facts):"]
    lines += [*(f" {name} = _facts[{name!r}]" for name in named), f" return {' and '.join(checks) or True}"]
    scope: dict[str, Any] = {"_int": int, "_prod": math.prod}
    exec(compile("\n".join(lines), f"<popcorn {spec.name} sizes>", "exec"), scope)
    first = next(i for i, p in enumerate(spec.params) if p.name in given and p.name in spec.tensors)
    return _Layout(scope["_read"], scope["_fits"], first)


def _form(x: Any) -> tuple[Any, ...]:
    """All that the checks and the traits depend on in an argument, besides a tensor's sizes."""
    if type(x) in PLAIN:
        return x.dtype, x.device, x.ndim, x.requires_grad, x.is_contiguous(), x.data_ptr() & 15, not x.numel()
    if isinstance(x, torch.Tensor):
        raise TypeError  # a subclass, which takes the long way
    return type(x), tuple(x) if type(x) is list else x


class Resizer:
    """One op's earlier calls: one for each set of forms, modes, model dimensions and powers of two of the lengths."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._known: dict[Hashable, tuple[_Layout, dict[Hashable, Call]]] = {}
        self._count = 0

    @functools.cached_property
    def _rules(self) -> list[Rule]:
        changing = {*self._spec.varying, *self._spec.derived}
        return [rule for rule in self._spec.requires if changing.intersection(rule.facts)]

    def call(self, arguments: Mapping[str, Any]) -> Call:
        """The same as `Call.of`."""
        values = tuple(arguments.values())
        try:
            forms = *map(_form, values), torch.is_grad_enabled(), get_deterministic_algorithms(), transforms()
            sizes = [x.shape if type(x) in PLAIN else x for x in values]
            if known := self._known.get(forms):
                layout, calls = known
                dims, rounded = layout.read(sizes)
                earlier = calls.get((rounded, autocast_dtype(values[layout.first].device)))
                call = earlier and earlier.resized(self._spec, arguments, dims)
                if call and layout.fits(sizes, call.facts) and not any(r.broken_by(call.facts) for r in self._rules):
                    return call
        except (ArithmeticError, AttributeError, RuntimeError, TypeError):  # bad input, or not plain storage and sizes
            forms = ()
        call = Call.of(self._spec, arguments)
        if forms and not call.opaque:
            self._keep(call, forms, sizes)
        return call

    def _keep(self, call: Call, forms: Hashable, sizes: Sequence[Any]) -> None:
        self._count += 1
        if not self._count % _MOST_KEPT:
            self._known.clear()
        ranks = tuple(None if x is None else getattr(x, "ndim", 0) for x in call.arguments.values())
        layout, calls = self._known.setdefault(forms, (_layout(self._spec, ranks), {}))
        calls[layout.read(sizes)[1], autocast_dtype(call.device)] = call._replace(arguments={})
