"""Runs a function's own code with other values for some of its globals, or for some attributes of its `self`."""

import inspect
from collections.abc import Callable, Hashable
from types import CellType, FunctionType
from typing import Any

from popcorn._models.swap import Unfit

_COPIES: dict[Hashable, Callable[..., Any]] = {}


def rebound(fn: Any, names: dict[str, Hashable]) -> Callable[..., Any]:
    """A copy of `fn`, with its decorators, in which these globals mean something else.

    Equal requests share a copy, so that torch.compile compiles one layer for all.
    """
    source = inspect.unwrap(fn)
    others = [id(source.__globals__.get(name)) for name in source.__code__.co_names if name not in names]
    key = fn, *names.items(), *others
    if key not in _COPIES:
        _COPIES[key] = _copy(fn, names)
    return _COPIES[key]


def _copy(fn: Any, names: dict[str, Hashable]) -> FunctionType:
    code, scope, cells = fn.__code__, fn.__globals__, fn.__closure__ or ()
    if hasattr(fn, "__wrapped__"):
        if not any(_holds(cell, fn.__wrapped__) for cell in cells):
            raise Unfit("its forward is behind a decorator that cannot be copied")
        inner = CellType(_copy(fn.__wrapped__, names))
        cells = tuple(inner if _holds(cell, fn.__wrapped__) else cell for cell in cells)
    else:
        # torch.compile tells functions apart by their code object, and would look globals up by the __name__.
        code, scope = code.replace(), {name: value for name, value in scope.items() if name != "__name__"} | names
    copy = FunctionType(code, scope, fn.__name__, fn.__defaults__, cells)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # a variable that the decorator never set
        return False


def shallow_copy(module: Any, **replaced: Any) -> Any:
    """Like a `Proxy`, but of the module's own class, for code that looks at that or calls its other methods."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **replaced)
    return twin


class Proxy:
    """Takes a module's place as the `self` of its own forward, with other values for some attributes."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        self._module = module
        for name, value in replaced.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class Redirected(Proxy):
    """A child of a `Proxy`, whose calls go to `run`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)
