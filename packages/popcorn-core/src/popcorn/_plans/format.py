"""A plan as JSON, as docs/plans.md describes it.

Saved plans must open in every later release. So fields may be added, and are ignored by releases that don't know
them; a field's meaning only changes with `VERSION`, and the reader of each earlier version stays.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from popcorn._records.record import Stack
from popcorn.spec._case import Case, long_dtype_name

FORMAT, VERSION = "popcorn-plan", 1
_STACK = ("device", "arch", "torch", "triton")
_CODE = ("fingerprint", "library", "contract")
_NAMES = {str: "a string", int: "a whole number", float: "a number", bool: "true or false", list: "a list"}


@dataclass(frozen=True)
class Cost:
    backend: str
    ms: float | None = None
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Choice:
    op: str
    case: Case
    stack: Stack  # empty strings for what a hand-written plan leaves out, as in `code`
    code: tuple[str, ...]
    calls: int
    pinned: Cost
    untuned: Cost | None
    reference: Cost | None


@dataclass(frozen=True)
class Contents:
    objective: str
    choices: tuple[Choice, ...]


def dumps(contents: Contents) -> str:
    """One field of a choice on each line."""
    choices = [
        ",\n".join(f'      "{name}": {json.dumps(value)}' for name, value in _fields(choice).items())
        for choice in contents.choices
    ]
    head = {"format": FORMAT, "version": VERSION, "objective": contents.objective}
    lines = ["{", *(f'  "{name}": {json.dumps(value)},' for name, value in head.items()), '  "choices": [']
    return "\n".join([*lines, ",\n".join(f"    {{\n{choice}\n    }}" for choice in choices), "  ]", "}", ""])


def _fields(choice: Choice) -> dict[str, Any]:
    case, costs = choice.case, {"untuned": choice.untuned, "reference": choice.reference}
    return {
        "op": choice.op,
        "backend": choice.pinned.backend,
        "device_type": choice.stack.kind,
        "dims": dict(case.dims),
        "dtypes": dict(case.dtypes),
        # JSON has no infinity.
        "options": {name: str(v) if v in (math.inf, -math.inf) else v for name, v in case.scalars},
        "grad": case.grad,
        "traits": case.traits,
        "calls": choice.calls,
        "cost": {"ms": choice.pinned.ms, "peak_bytes": choice.pinned.peak_bytes},
        **{name: vars(cost) for name, cost in costs.items() if cost},
        "stack": {name: getattr(choice.stack, name) for name in _STACK},
        "code": dict(zip(_CODE, choice.code, strict=True)),
    }


def loads(data: bytes) -> Contents:
    """Raises ValueError, with the place and the fault."""
    try:
        found = json.loads(data, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise ValueError(f'it is not a plan, as it lacks "format": "{FORMAT}"')
    top = _Object(found, "")
    if (version := top.get("version", int)) != VERSION:
        advice = "upgrade Popcorn" if version > VERSION else "there is no such version"
        raise ValueError(f"it has version {version}, and this release reads up to {VERSION}; {advice}")
    choices = [_choice(_Object(entry, f"choices[{i}]")) for i, entry in enumerate(top.get("choices", list))]
    seen: dict[object, int] = {}
    for i, choice in enumerate(choices):
        if (first := seen.setdefault((choice.op, choice.case, choice.stack.kind), i)) != i:
            raise ValueError(f"choices[{first}] and choices[{i}] are for the same call; remove one")
    return Contents(top.get("objective", str, "time"), tuple(choices))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"the field {name!r} appears twice in one object; remove one")
        found[name] = value
    return found


class _Object:
    """A JSON object that knows its place in the file."""

    def __init__(self, fields: Any, place: str) -> None:
        if not isinstance(fields, dict):
            raise ValueError(f"{place} must be an object, got {json.dumps(fields):.60}")
        self.fields: Mapping[str, Any] = fields
        self.place = place

    def at(self, name: str) -> str:
        return f"{self.place}.{name}".lstrip(".")

    def get(self, name: str, kind: type, *default: Any) -> Any:
        if (value := self.fields.get(name)) is None:
            if default:
                return default[0]
            raise ValueError(f"{self.at(name)} is missing; it must be {_NAMES[kind]}")
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        is_number = type(value) in (int, float)
        if not (type(value) is kind or (kind is float and is_number)) or (is_number and not 0 <= value < 2**63):
            wanted = _NAMES[kind] + " from 0 up" * (kind in (int, float))
            raise ValueError(f"{self.at(name)} must be {wanted}, got {json.dumps(value):.60}")
        return value

    def object(self, name: str, required: bool = False) -> "_Object":
        if required and name not in self.fields:
            raise ValueError(f"{self.at(name)} is missing; it must be an object")
        return _Object({} if self.fields.get(name) is None else self.fields[name], self.at(name))


def _choice(entry: _Object) -> Choice:
    dims, dtypes, options = entry.object("dims", True), entry.object("dtypes", True), entry.object("options")
    traits = entry.get("traits", list, [])
    if not all(isinstance(trait, str) for trait in traits):
        raise ValueError(f"{entry.at('traits')} must be a list of strings, got {json.dumps(traits):.60}")
    case = Case.of(
        {name: dims.get(name, int) for name in dims.fields},
        {name: long_dtype_name(dtypes.get(name, str)) for name in dtypes.fields},
        {name: _option(value, options.at(name)) for name, value in options.fields.items()},
        entry.get("grad", bool),
    ).having(*set(traits))
    stack, code = entry.object("stack"), entry.object("code")
    others = [entry.object(name) for name in ("untuned", "reference")]
    untuned, reference = (_cost(other.get("backend", str), other) if other.fields else None for other in others)
    return Choice(
        entry.get("op", str),
        case,
        Stack(entry.get("device_type", str), *(stack.get(name, str, "") for name in _STACK)),
        tuple(code.get(name, str, "") for name in _CODE),
        entry.get("calls", int, 1),
        _cost(entry.get("backend", str), entry.object("cost")),
        untuned,
        reference,
    )


def _cost(backend: str, fields: _Object) -> Cost:
    return Cost(backend, fields.get("ms", float, None), fields.get("peak_bytes", int, None))


def _option(value: Any, place: str) -> Any:
    if any(isinstance(item, dict | list) for item in (value if isinstance(value, list) else [value])):
        raise ValueError(f"{place} must be a plain value or a list of them, got {json.dumps(value):.60}")
    return float(value) if value in ("inf", "-inf") else value
