"""The least time in which a device could run a case, from the bytes it must move and its matrix FLOPs."""

import functools
import math
import typing
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from popcorn._autograd import as_tuple
from popcorn._records.record import Stack
from popcorn.bench._cases.sizes import is_valid, resize, settle
from popcorn.spec._annotations import TensorType
from popcorn.spec._case import Case
from popcorn.spec._contract import Spec
from popcorn.spec._rules import Facts, ask, wanted

Output = tuple[Sequence[int], torch.dtype]
_SHORT = 4  # references loop over positions, so outputs are sized on short calls


@dataclass(frozen=True)
class Limits:
    """From the maker's data sheet. Real kernels reach about 90% of the bandwidth and 80% of the FLOPs."""

    bytes_per_ms: float
    flops_per_ms: float  # dense 16-bit matrix products
    cache_bytes: int


LIMITS = {
    "NVIDIA A100-SXM4-40GB": Limits(1.555e9, 312e9, 40 * 2**20),
    "NVIDIA A100-SXM4-80GB": Limits(2.039e9, 312e9, 40 * 2**20),
    "NVIDIA H100 PCIe": Limits(2.04e9, 756e9, 50 * 2**20),
    "NVIDIA H100 80GB HBM3": Limits(3.35e9, 989e9, 50 * 2**20),
    "NVIDIA H200": Limits(4.8e9, 989e9, 60 * 2**20),
}


def limits_for(spec: Spec, stack: Stack) -> Limits | None:
    """The device's limits, with twice the FLOPs for an op in 8 bits. None if they are not known."""
    limits = LIMITS.get(stack.device)
    return replace(limits, flops_per_ms=2 * limits.flops_per_ms) if limits and spec.float8 else limits


def least_bytes(spec: Spec, case: Case) -> int:
    """Each output, and what is needed of each input, moved once; with `case.grad`, each one's whole gradient too.

    Most backward passes also read the inputs again.
    """
    return sum(_traffic(spec, case))


def bytes_of_each_pass(spec: Spec, case: Case) -> tuple[float, float]:
    """What the forward and the backward pass move, when neither does the other's work."""
    inputs, outputs = _traffic(spec, replace(case, grad=False))
    if not case.grad:
        return inputs + outputs, 0
    if spec.backward_elements:
        facts = spec.facts(case)
        return inputs + outputs, ask(spec.backward_elements, facts) * facts["dtype"].itemsize
    return inputs + outputs, least_bytes(spec, case) - outputs


def flops(spec: Spec, case: Case) -> float:
    """Matrix FLOPs, with two backward products for each forward one but a teacher's. 0 if memory bounds the op."""
    if not spec.flops:
        return 0.0
    facts = spec.facts(case)
    trained = [name for name, dtype in case.dtypes if "float" not in dtype or not spec.tensors[name].type.constant]
    untrained = dict.fromkeys({*spec.dims_of([name for name, _ in case.dtypes])} - {*spec.dims_of(trained)}, 0)
    backward = 2 * ask(spec.flops, facts | untrained) if case.grad else 0
    return (
        (ask(spec.flops, facts) + backward) * _visible_share(facts, wanted(spec.flops)) * _needed(spec, "flops", facts)
    )


def floor_ms(spec: Spec, case: Case, stack: Stack) -> float | None:
    """The roofline, as a yardstick for a time. None for a device whose limits are not known."""
    if not (limits := limits_for(spec, stack)):
        return None
    return max(least_bytes(spec, case) / limits.bytes_per_ms, flops(spec, case) / limits.flops_per_ms)


def impossible_below_ms(spec: Spec, case: Case, stack: Stack) -> float | None:
    """A time that no right kernel beats, which is well below `floor_ms`.

    A better algorithm needs fewer FLOPs, so only bytes count, less those that each pass can leave in the cache.
    Indices, masks and windows let a kernel skip inputs, so with any of them only the results count.
    """
    if not (limits := LIMITS.get(stack.device)):
        return None
    facts, (read, written) = spec.facts(case), _traffic(spec, case)
    selects = any(not facts[name].is_floating_point for name, _ in case.dtypes)
    selects |= any(name in spec.scalars for name, _ in case.dims)
    moved = written + read * (not selects) - limits.cache_bytes * (1 + case.grad)
    return max(0.0, moved / limits.bytes_per_ms)


def _needed(spec: Spec, name: str, facts: Facts) -> float:
    return ask(spec.needed[name], facts) if name in spec.needed else 1


def _visible_share(facts: Facts, names: Sequence[str]) -> float:
    """The part of an attention's scores that `causal` and `window` leave."""
    if "kv_seq" in names:
        queries, keys = facts.get("seq") or 0, facts["kv_seq"]
    elif "kv_total" in names:
        queries, keys = (facts.get(n, 0) / max(1, facts.get("boundaries", 2) - 1) for n in ("total", "kv_total"))
    else:
        return 1.0
    causal = bool(facts.get("causal"))
    seen = min(keys - causal * min(queries, keys) / 2, (facts.get("window") or math.inf) * (2 - causal))
    return seen / keys if keys else 1.0


def _traffic(spec: Spec, case: Case) -> tuple[int, int]:
    """Bytes read and written."""
    facts, inputs, gradients = spec.facts(case), 0, 0
    for name, _ in case.dtypes:
        param, shape = spec.tensors[name], spec.shape(name, facts)
        sizes = [1 if axis.broadcasts else n for axis, n in zip(param.axes, shape[param.leading :], strict=True)]
        size = math.prod([*shape[: param.leading], *sizes]) * facts[name].itemsize
        inputs += round(size * _needed(spec, name, facts))
        gradients += size * (case.grad and facts[name].is_floating_point and not param.type.constant)
    outputs = [(math.prod(shape) * dtype.itemsize, dtype) for shape, dtype in _outputs(spec, case)]
    upstream = sum(size for size, dtype in outputs if case.grad and dtype.is_floating_point)
    return inputs + upstream, sum(size for size, _ in outputs) + gradients


def _outputs(spec: Spec, case: Case) -> list[Output]:
    """The outputs whose sizes can be found. Leaving out the others keeps the roofline a lower bound."""
    facts, declared = spec.facts(case), spec.reference.__annotations__.get("return")
    types = typing.get_args(declared) if typing.get_origin(declared) is tuple else (declared,)
    if all(isinstance(kind, TensorType) and kind.tied and not kind.optional for kind in types):
        axes = [[spec.rows if word == "..." else word for word in kind.shape.split()] for kind in types]
        if all(isinstance(facts.get(name), int) for names in axes for name in names):
            return [([facts[name] for name in names], facts["dtype"]) for names in axes]
    varying = {name: size for name, size in case.dims if name in spec.varying}
    short = settle(spec, replace(case, grad=False, traits=()), dict.fromkeys(varying, _SHORT))
    if short is None:
        return []
    found = _on_meta(spec, short)
    shapes = [list(shape) for shape, _ in found]
    for name, size in ((name, size) for name, size in short.dims if name in varying):
        # An axis that doubles with a dimension is taken to be proportional to it.
        doubled = _on_meta(spec, resize(spec, short, {name: 2 * size}))
        for shape, (before, _), (after, _) in zip(shapes, found, doubled, strict=False):
            for axis in (axis for axis in range(len(shape)) if after[axis] == 2 * before[axis]):
                shape[axis] = shape[axis] * varying[name] // size
    return [(shape, dtype) for shape, (_, dtype) in zip(shapes, found, strict=True)]


@functools.lru_cache(maxsize=1024)
def _on_meta(spec: Spec, case: Case) -> list[Output]:
    if not is_valid(spec, case):
        return []
    facts = spec.facts(case)
    arguments = {param.name: facts[param.name] for param in spec.params}
    for name, _ in case.dtypes:
        arguments[name] = torch.empty(spec.shape(name, facts), dtype=facts[name], device="meta")
    try:
        return [(y.shape, y.dtype) for y in as_tuple(spec.reference(*arguments.values())) if y is not None]
    except (RuntimeError, TypeError, ValueError):  # the reference reads its inputs' values
        return []
