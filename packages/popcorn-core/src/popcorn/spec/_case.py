"""A call without its values: the unit that evidence is kept for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

# Traits: properties of a call that dispatch can see. A failure that needs a trait bars only the calls that have it.
STRIDED = "strided"  # some input is not contiguous, or does not start on a 16-byte boundary
FROZEN = "frozen"  # only some of the differentiable inputs want a gradient
AUTOCAST = "autocast"
EMPTY = "empty"
DETERMINISTIC = "deterministic"  # under torch.use_deterministic_algorithms(True)
TRAITS = (AUTOCAST, DETERMINISTIC, EMPTY, FROZEN, STRIDED)

_SHORT = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Case:
    """Every field is a sorted tuple of pairs, so that equal cases compare and hash equal."""

    dims: tuple[tuple[str, int], ...]  # axes and Size scalars
    dtypes: tuple[tuple[str, str], ...]  # the tensors that are present
    scalars: tuple[tuple[str, Any], ...] = ()  # those that differ from their default
    grad: bool = False
    traits: tuple[str, ...] = ()

    @staticmethod
    def of(dims: Mapping[str, int], dtypes: Mapping[str, object], scalars: Mapping[str, Any], grad: bool) -> "Case":
        return Case(
            tuple(sorted(dims.items())),
            tuple(sorted((name, dtype_name(dtype)) for name, dtype in dtypes.items())),
            tuple(sorted((name, tuple(v) if isinstance(v, list) else v) for name, v in scalars.items())),
            grad,
        )

    def resized(self, **dims: int) -> "Case":
        return replace(self, dims=tuple((name, dims.get(name, size)) for name, size in self.dims))

    def having(self, *traits: str) -> "Case":
        return replace(self, traits=tuple(sorted(traits)))

    def __str__(self) -> str:
        """One shell-safe word, such as `hidden=4096,rows=8,weight+x=bf16,grad`."""
        by_dtype: dict[str, list[str]] = {}
        for name, dtype in self.dtypes:
            by_dtype.setdefault(_SHORT.get(dtype, dtype), []).append(name)
        words = [f"{name}={size}" for name, size in self.dims]
        words += [f"{'+'.join(names)}={dtype}" for dtype, names in by_dtype.items()]
        words += [f"{name}={_scalar_text(value)}" for name, value in self.scalars]
        return ",".join([*words, *["grad"] * self.grad, *self.traits])


def _scalar_text(value: Any) -> str:
    if isinstance(value, tuple):
        return ":".join(map(_scalar_text, value))
    return value if isinstance(value, str) else json.dumps(value)


def long_dtype_name(text: str) -> str:
    return next((name for name, short in _SHORT.items() if short == text), text)
