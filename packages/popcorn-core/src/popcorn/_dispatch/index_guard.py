"""Checks the offsets and indices of every call, so that no kernel reads or writes where they should not point.

A CPU raises ValueError. Any other device asserts, as PyTorch's own ops do, because reading a value would stall it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from popcorn._compat import assert_async, no_dispatch
from popcorn._dispatch import index_kernel
from popcorn._dispatch.call import Call
from popcorn._runtime.driver import DriverError
from popcorn.spec._contract import Spec
from popcorn.spec._rules import Facts
from popcorn.spec._values import Bounds

Run = Callable[..., Any]


class Limits(NamedTuple):
    """`Bounds` at the sizes of one call."""

    highest: int
    ignored: int  # `highest` again if no other value is allowed
    step: int  # 0 unless the entries are offsets

    @staticmethod
    def of(bounds: Bounds, fact: Callable[[str], Any]) -> "Limits":
        named: tuple[Any, ...] = bounds.limit, bounds.ignoring, bounds.step
        limit, ignored, step = [fact(name) if isinstance(name, str) else name for name in named]
        highest = limit - 1 if bounds.kind == "indices" else limit
        return Limits(highest, highest if ignored is None else ignored, step if bounds.kind == "offsets" else 0)


def valid_entries(x: Tensor, limits: Limits) -> Tensor:
    """For each entry, whether it is allowed where it stands. Offsets run along the last axis."""
    x = x.long()
    valid = ((x >= 0) & (x <= limits.highest)) | (x == limits.ignored)
    if limits.step:
        valid = valid & (x % limits.step == 0) & (x.diff(prepend=x[..., :1]) >= 0)
        valid[..., :1] &= x[..., :1] == 0
        valid[..., -1:] &= x[..., -1:] == limits.highest
    return valid


def requirement(spec: Spec, name: str) -> str:
    return f"{spec.name}: {name} must be a tensor that {spec.tensors[name].type.values.about}"


def check_on_host(spec: Spec, name: str, x: Tensor, limits: Limits) -> None:
    with no_dispatch():  # a tracer or a checkpoint policy must not take the check for a part of the op
        if not limits.step and x.numel():  # a shortcut for cheap ops, such as an embedding on a CPU
            lowest, highest = x.aminmax()
            if lowest.item() >= 0 and highest.item() <= limits.highest:
                return
        valid = valid_entries(x, limits)
        if valid.all():
            return
        place = (~valid).nonzero()[0].tolist()
        found = f"{int(x[tuple(place)])} at {name}{place or ''}"
        if limits.step:
            found += f" of {x.tolist()!s:.80}"
    bounds = spec.tensors[name].type.values.bounds
    assert bounds
    limit = limits.highest + (bounds.kind == "indices")
    sizes = {bounds.step: limits.step, bounds.ignoring: limits.ignored, bounds.limit: limit}
    given = ", ".join(f"{key}={size}" for key, size in reversed(sizes.items()) if isinstance(key, str))
    raise ValueError(f"{requirement(spec, name)}, got {found}{f' with {given}' if given else ''}")


def assert_on_device(spec: Spec, name: str, x: Tensor, limits: Limits) -> None:
    with no_dispatch():
        assert_async(valid_entries(x, limits).all(), requirement(spec, name))


def _limits(spec: Spec, arguments: Mapping[str, Any], facts: Facts) -> dict[str, Limits]:
    return {
        name: Limits.of(bounds, facts.__getitem__)
        for name, param in spec.tensors.items()
        if (bounds := param.type.values.bounds) and arguments[name] is not None and arguments[name].numel()
    }


def _ask_conditions(spec: Spec, arguments: Mapping[str, Any], facts: Facts) -> None:
    for name, param in spec.tensors.items():
        holds, x = param.type.values.holds, arguments[name]
        if holds and x is not None and not holds(x, facts):
            raise ValueError(f"{requirement(spec, name)}, got {x.tolist()!s:.80}")


def check_values(spec: Spec, arguments: Mapping[str, Any], facts: Facts) -> None:
    """Raises ValueError for offsets or indices that are not valid. This waits for the device."""
    for name, limits in _limits(spec, arguments, facts).items():
        check_on_host(spec, name, arguments[name], limits)
    _ask_conditions(spec, arguments, facts)


class IndexGuard:
    """One op's checks. No verdict is remembered: a tensor can change without its version counter showing it."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._seen: set[Hashable] = set()

    def check(self, call: Call, capturing: bool) -> Callable[[Run], Run]:
        """Checks this call. Returns a decorator that checks others with the same shapes, strides and scalars."""
        if call.opaque:  # only PyTorch's own ops run on these, and they check their indices
            return _unguarded
        spec, arguments = self._spec, call.arguments
        if not capturing:
            _ask_conditions(spec, arguments, call.facts)
        if not (limits := _limits(spec, arguments, call.facts)):
            return _unguarded
        # A program that is wrong is usually so from the start, and a ValueError leaves the device usable.
        kind = call.device, call.case.dtypes
        if call.device.type != "cpu" and not capturing and kind not in self._seen:
            for name in limits:
                check_on_host(spec, name, arguments[name], limits[name])
            self._seen.add(kind)
        check = self._checker(call, limits)
        check(tuple(arguments.values()))

        def guard(run: Run) -> Run:
            def guarded(*values: Any) -> Any:
                check(values)
                return run(*values)

            return guarded

        return guard

    def _checker(self, call: Call, limits: Mapping[str, Limits]) -> Callable[[Sequence[Any]], None]:
        places = {name: list(call.arguments).index(name) for name in limits}
        if index_kernel.runs_on(call.device):
            try:
                return index_kernel.launcher(
                    [(places[n], call.arguments[n], limits[n], requirement(self._spec, n)) for n in limits]
                )
            except DriverError:  # as when the driver may not compile PTX
                pass
        how = partial(check_on_host if call.device.type == "cpu" else assert_on_device, self._spec)

        def check(values: Sequence[Any]) -> None:
            for name, place in places.items():
                how(name, values[place], limits[name])

        return check


def _unguarded(run: Run) -> Run:
    return run
