"""A reference's parameters, parsed from its signature."""

import ast
import inspect
import math
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from popcorn.spec import _annotations
from popcorn.spec._annotations import Size, TensorType, Tries
from popcorn.spec._case import TRAITS

REQUIRED: Any = inspect.Parameter.empty
RESERVED = ("backend", "validate", "bench", "dtype", "grad", "device", "arch", *TRAITS)
_ARITHMETIC = (ast.Expression, ast.BinOp, ast.Name, ast.Constant, ast.operator, ast.Load)


@dataclass(frozen=True)
class Axis:
    """One axis of a shape: a name, a number or arithmetic on names. `#name` may also have size 1."""

    text: str
    broadcasts: bool
    names: tuple[str, ...]
    formula: types.CodeType

    @property
    def binds(self) -> bool:
        """Whether the axis defines a dimension, as opposed to being checked against others."""
        return self.names == (self.text,) and not self.broadcasts

    def size(self, facts: Mapping[str, Any]) -> int:
        if self.text in facts:
            return int(facts[self.text])
        return int(eval(self.formula, {"__builtins__": {}}, facts))


@dataclass(frozen=True)
class TensorParam:
    name: str
    default: Any
    type: TensorType
    leading: bool  # any number of axes come before `axes`
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class ScalarParam:
    name: str
    default: Any
    types: tuple[type, ...]
    choices: tuple[Any, ...]  # all valid values of a bool or a Literal
    free_types: tuple[type, ...]  # those of `types` of which any value is valid
    tries: Tries | None
    size: Size | None

    def kind_of(self, value: Any) -> Any:
        """What evidence must agree on: the value itself, or "*" for values that are interchangeable."""
        if self.size:
            return None if value is None else "*"
        return "*" if self.tries and value not in self.tries.apart else value


Param = TensorParam | ScalarParam


def parse_params(reference: Callable[..., Any]) -> tuple[Param, ...]:
    params = []
    for param in inspect.signature(reference, eval_str=True).parameters.values():
        try:
            params.append(_parse(param))
        except TypeError as error:
            raise TypeError(f"{reference.__name__}: parameter {param.name} {error}") from None
    return tuple(params)


def parse_result(reference: Callable[..., Any]) -> TensorParam | None:
    """The return annotation, or a union's first member, if it is one tensor with a shape that can be read."""
    tensor = _tensor_type(_flatten(inspect.signature(reference, eval_str=True).return_annotation)[0][0])
    try:
        return _tensor("result", REQUIRED, tensor) if tensor else None
    except TypeError:
        return None


def _parse(param: inspect.Parameter) -> Param:
    if param.kind != param.POSITIONAL_OR_KEYWORD or param.name.startswith("_"):
        raise TypeError("must be an ordinary parameter: no *, ** or /, and no leading underscore")
    if param.name in RESERVED:
        raise TypeError(f"has a name that Popcorn uses ({', '.join(RESERVED)}); rename it")
    members, extras = _flatten(param.annotation)
    optional = types.NoneType in members or param.default is None
    members = [member for member in members if member is not types.NoneType]
    if len(members) == 1 and (tensor := _tensor_type(members[0])):
        tensor = replace(tensor, optional=tensor.optional or optional)
        return _tensor(param.name, param.default, tensor)
    return _scalar(param, members, extras, optional)


def _tensor(name: str, default: Any, tensor: TensorType) -> TensorParam:
    words = tensor.shape.split()
    leading = bool(words) and (words[0] == "..." or words[0].startswith("*"))
    return TensorParam(name, default, tensor, leading, tuple(map(_axis, words[leading:])))


def _flatten(annotation: Any) -> tuple[list[Any], list[Any]]:
    """The members of a union, and the metadata of any `Annotated` around or inside it."""
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        members, extras = _flatten(args[0])
        return members, [*extras, *args[1:]]
    if origin in (typing.Union, types.UnionType):
        parts = [_flatten(arg) for arg in args]
        return [m for members, _ in parts for m in members], [e for _, extras in parts for e in extras]
    return [annotation], []


def _tensor_type(annotation: Any) -> TensorType | None:
    if isinstance(annotation, TensorType):
        return annotation
    if hasattr(annotation, "dim_str"):  # jaxtyping, whose shape syntax is the same
        ours = getattr(_annotations, annotation.dtype.__name__, None)
        return ours[None, annotation.dim_str] if isinstance(ours, TensorType) else None
    return None


def _axis(word: str) -> Axis:
    text = word.removeprefix("#")
    try:
        tree = ast.parse(text, mode="eval")
    except SyntaxError:
        tree = None
    if tree is None or text == "..." or not all(isinstance(n, _ARITHMETIC) for n in ast.walk(tree)):
        raise TypeError(f"has axis {word!r}; use a name, a number or arithmetic, and '...' only in front")
    names = tuple(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    return Axis(text, word != text, names, compile(tree, "<axis>", "eval"))


def _scalar(param: inspect.Parameter, members: list[Any], extras: list[Any], optional: bool) -> ScalarParam:
    choices: tuple[Any, ...] = ()
    free: list[type] = []
    for member in members:
        origin = typing.get_origin(member) or member
        if origin is Literal or origin is bool:
            choices += typing.get_args(member) or (False, True)
        elif origin in (float, int, str, list, tuple):
            free += {float: (float, int), list: (list, tuple), tuple: (list, tuple)}.get(origin, [origin])
        else:
            raise TypeError(
                'needs an annotation such as Float[Tensor, "batch hidden"] (from popcorn.spec), '
                "float, int, bool or Literal[...]"
            )
    tries = next((extra for extra in extras if isinstance(extra, Tries)), None)
    size = next((extra for extra in extras if isinstance(extra, Size)), None)
    default = tuple(param.default) if isinstance(param.default, list) else param.default  # as a case holds it
    if not (tries or size) and float in free:
        tries = _usual_tries(default, choices)
    if default is REQUIRED and not (tries or size or choices):
        raise TypeError("has no default, so give the harness a value: Annotated[int, Tries(3)] or Size(64)")
    accepted = dict.fromkeys([*[types.NoneType] * optional, *map(type, choices), *free])
    choices += (None,) * bool(choices and optional)
    return ScalarParam(param.name, default, tuple(accepted), choices, tuple(dict.fromkeys(free)), tries, size)


def _usual_tries(default: Any, choices: tuple[Any, ...]) -> Tries:
    """For a float. A default such as None, 0 or infinity switches an option off, so it vouches for no other value."""
    if isinstance(default, int | float) and 0 < abs(default) < math.inf:
        return Tries(default / 2, apart=choices)
    return Tries(0.5, apart=choices if default is REQUIRED or default in choices else (*choices, default))
