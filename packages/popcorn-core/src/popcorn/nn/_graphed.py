"""A CUDA graph for the decoding step of a model that you have written yourself."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from popcorn._compat import buffers_of, descendants, parameters_of
from popcorn._config import SCOPE, for_a_graph
from popcorn._errors import warn_once
from popcorn._models.module_state import MACHINERY
from popcorn._runtime.graphs import kernel_switches
from popcorn._runtime.step_graph import LOCK, Waits, capture_step, drop_large_pools, is_alone, stepping, warming_up

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_MOST_GRAPHS = 8
_LONGEST_STATE = 1024  # items in a module's list or dict; a longer one is taken for data, such as a vocabulary
_SETTING_UP = 2  # calls that may create the state, such as a prompt's and the first token's
_CHANGES_STATE = (
    "popcorn.graphed: the step runs without a graph, as each call replaces a tensor or changes a number in its state; "
    "update tensors in place, as with copy_"
)


@dataclass
class _Captured:
    graph: Any
    inputs: list[Tensor]
    result: Any


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if type(value) is Tensor:
            yield value
        elif type(value) in (list, tuple, dict) and len(value) <= _LONGEST_STATE:
            yield from _tensors_in(value.values() if type(value) is dict else value)


def _tensors_of(module: Module) -> list[Any]:
    plain = _tensors_in([value for name, value in vars(module).items() if name not in MACHINERY])
    return [*parameters_of(module).values(), *buffers_of(module).values(), *plain]


def _state(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """What a graph takes for granted about a value that is not copied in. `outer` are the objects that hold it."""
    if isinstance(value, Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    if isinstance(value, Module):
        return value, *[(module.training, _state(_tensors_of(module))) for module in descendants([value])]
    if isinstance(value, dict):
        return (*value,), _state([*value.values()], outer)
    if isinstance(value, list | tuple):
        return tuple([_state(item, outer) for item in value])
    has_attributes = hasattr(value, "__dict__") or getattr(type(value), "__slots__", None)  # such as a cache
    if has_attributes and not (callable(value) or isinstance(value, ModuleType)):
        return type(value), id(value) in outer or _state(object.__getstate__(value), (*outer, id(value)))
    if not isinstance(value, Hashable):
        raise TypeError(f"popcorn.graphed: cannot tell when a {type(value).__name__} changes; pass a dict or a tuple")
    return type(value), value


def _copy(result: Any) -> Any:
    if isinstance(result, dict):
        copies = {name: _copy(value) for name, value in result.items()}
        return copies if type(result) is dict else type(result)(**copies)
    if isinstance(result, list | tuple):
        return getattr(result, "_make", type(result))(map(_copy, result))
    if not isinstance(result, Tensor | bool | int | float | str | None):
        raise TypeError(f"popcorn.graphed: cannot copy a {type(result).__name__}; return tensors, tuples or dicts")
    return result.clone() if isinstance(result, Tensor) else result


def _warm_up(call: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> Any:
    before = [x.clone() for x in inputs]
    with warming_up():
        result = _copy(call(inputs))
    if not all(torch.allclose(x, y, 0, 0, equal_nan=True) for x, y in zip(inputs, before, strict=True)):
        raise ValueError("popcorn.graphed: the step wrote to a tensor argument; pass its state in a dict or a list")
    return result


def _capture(call: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> _Captured:
    copies, results = [x.clone() for x in inputs], []
    try:
        graph = capture_step(lambda: results.append(call(copies)), inputs[0].device)
    except Waits as error:
        raise RuntimeError(f"popcorn.graphed: {error}; keep the step's lengths and choices in tensors") from error
    return _Captured(graph, copies, results[0])


def graphed(step: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`step`, without gradients, replayed from a CUDA graph once it has been called twice in the same way.

    Tensor arguments are copied in and results are copied out. Tensors inside other arguments are its state,
    which it updates in place. Another shape, another value of a plain argument, or a move of the state or of a module's
    tensors gets another graph. Whatever else the step reads in Python is frozen. On a CPU it is simply called.
    """
    if not callable(step):
        raise TypeError(f"popcorn.graphed: step must be a function or a module, got {type(step).__name__}")
    owner = getattr(step, "__self__", step)
    known: dict[Hashable, _Captured | None] = {}
    changes = 0  # the calls in a row that changed the state in a way that a replay would not repeat

    @functools.wraps(step, updated=())
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        nonlocal changes
        values = [*args, *kwargs.values()]
        inputs = [x for x in values if isinstance(x, Tensor)]
        if len({x.device for x in inputs}) != 1:
            raise ValueError("popcorn.graphed: pass the step at least one tensor, and all of them on one device")

        def call(tensors: list[Tensor]) -> Any:
            rest = iter(tensors)
            given: Any = [next(rest) if isinstance(x, Tensor) else x for x in values]
            return step(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))

        def forms() -> Hashable:
            given = [(x.shape, x.dtype) if isinstance(x, Tensor) else _state(x) for x in values]
            return *given, _state(owner if isinstance(owner, Module) else None)

        device, before = inputs[0].device, forms()
        modes = SCOPE.get(), torch.is_inference_mode_enabled(), kernel_switches(device)
        place = torch.cuda.current_stream(device) if device.type == "cuda" else device
        key: Any = before, *kwargs, modes, place
        with LOCK, stepping(torch.is_inference_mode_enabled()), for_a_graph():
            if key not in known:
                result = _warm_up(call, inputs)
                changes = 0 if forms() == before else changes + 1
                if not changes:
                    known[key] = None
                elif changes > _SETTING_UP:
                    warn_once(_CHANGES_STATE, _CHANGES_STATE)
                if len(known) > _MOST_GRAPHS:
                    del known[next(iter(known))]
                return result
            if device.type != "cuda" or torch.cuda.is_current_stream_capturing() or not (known[key] or is_alone()):
                return _copy(call(inputs))
            captured = known[key] = known[key] or _capture(call, inputs)
            for own, x in zip(captured.inputs, inputs, strict=True):
                own.copy_(x)
            captured.graph.replay()
            return _copy(captured.result)

    weakref.finalize(run, drop_large_pools)
    return run
