"""What a CUDA graph of a module takes for granted, and a copy of the module that has other weights."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from popcorn._compat import buffers_of, children_of, descendants, parameters_of
from popcorn._models.swap import Unfit, stock_class

_PLAIN = frozenset((bool, int, float, str, type(None), torch.dtype))
MACHINERY = frozenset(vars(Module())) - {"training"}
HOOKS = frozenset(name for name in MACHINERY if "hook" in name)
_DICTS = (dict, OrderedDict)
_INDEX = "layer_idx"
# `transformers` wraps its modules with the `kernels` package, if that is installed.
_LIBRARIES = ("torch.", "transformers.", "kernels.", "peft.", "bitsandbytes.", "popcorn.")


def frozen(value: Any) -> Any:
    """Equal for equal settings. An object of another kind counts by its identity, so the caller must keep it alive."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in _DICTS:
        return tuple([(key, item if type(item) in _PLAIN else frozen(item)) for key, item in value.items()])
    if kind in (list, tuple, set):
        return tuple([frozen(item) for item in value])
    if is_dataclass(kind) and kind.__module__.startswith(__package__):
        return kind, *[frozen(getattr(value, field.name)) for field in fields(value)]
    if isinstance(value, Module) and not (children_of(value) or parameters_of(value) or buffers_of(value)):
        return settings_of(value)  # transformers gives each attention layer its own wrapper of the rotary function
    if isinstance(value, Tensor):
        raise Unfit("holds a tensor that is not a parameter")
    return kind, id(value)


def settings_of(module: Module) -> Hashable:
    """All that tells it from the same module of another layer, but for its weights and what is in its children."""
    names = vars(module).keys() - MACHINERY - {_INDEX}
    if "lora_A" in children_of(module):
        names -= {"kwargs"}  # what peft built it from, with its name in the model
    own = [(name, v if type(v) in _PLAIN else frozen(v)) for name, v in vars(module).items() if name in names]
    return type(module), *own, *children_of(module)


def has_foreign_forward(cls: type[Module], home: str) -> bool:
    """Whether its forward, or a wrapper around that, is from neither `home` nor a known library.

    Such code may keep a state in Python. `functools.wraps` copies a function's `__module__`, but not its globals.
    """
    function: Any = cls.forward
    while function is not None:
        source = getattr(function, "__globals__", {}).get("__name__", "")
        if source != home and not source.startswith(_LIBRARIES):
            return True
        function = getattr(function, "__wrapped__", None)
    return False


class Snapshot:
    """Tells quickly whether a module and those inside it are as they were. It keeps no module or weight alive.

    That covers their classes, children and settings, and each tensor's address and layout but not its values.
    """

    def __init__(self, module: Module, ignored: frozenset[str] = frozenset(), weights: bool = True) -> None:
        """`ignored` names attributes that may change. Without `weights`, the parameters may too."""
        modules, self._ignored = descendants([module]), ignored
        self._classes: list[Any] = [*map(type, modules)]
        self._forwards: dict[Any, Any] = {cls: cls.forward for cls in {*self._classes, *map(stock_class, modules)}}
        self._attributes = [
            {
                name: _Anything() if (name in ignored and value) or (value is own and not weights) else _noted(value)
                for name, value in vars(one).items()
            }
            for one, own in zip(modules, map(parameters_of, modules), strict=True)
        ]

    def matches(self, module: Module) -> bool:
        modules = descendants([module])
        if [*map(type, modules)] != self._classes or any(cls.forward is not f for cls, f in self._forwards.items()):
            return False
        try:  # the notes stand on the left, so that they do the comparing
            pairs = zip(self._attributes, map(vars, modules), strict=True)
            return all(old == new or self._heeded(old) == self._heeded(new) for old, new in pairs)
        except (RuntimeError, ValueError):  # a setting has become a tensor or an array
            return False

    def _heeded(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in attributes.items() if name not in self._ignored}


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True


class _SameObject(weakref.ref[Any]):
    def __eq__(self, other: object) -> bool:
        return other is not None and other is self()


class _SameMemory:
    def __init__(self, x: Tensor) -> None:
        self._kind, self._place = type(x), (x.data_ptr(), x.dtype, x.shape, x.stride())

    def __eq__(self, x: Any) -> bool:
        return type(x) is self._kind and (x.data_ptr(), x.dtype, x.shape, x.stride()) == self._place


class _SameConfig:
    def __init__(self, config: Any) -> None:
        self._kind, self._settings = type(config), _noted(vars(config))

    def __eq__(self, other: object) -> bool:
        return type(other) is self._kind and self._settings == vars(other)


def _noted(value: Any) -> Any:
    """Compares equal to the value for as long as that has not changed."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in _DICTS:
        return kind({key: _noted(item) for key, item in value.items()})
    if kind in (list, tuple):
        return kind(map(_noted, value))
    if kind is set:
        return {*value}
    if kind in (Tensor, Parameter) and value.layout == torch.strided:
        return _SameMemory(value)
    if hasattr(kind, "get_text_config"):
        return _SameConfig(value)
    return _SameObject(value) if kind.__weakrefoffset__ else value


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return type(value)({key: _copied(item) for key, item in value.items()}) if type(value) in _DICTS else value
    return type(value)(map(_copied, value)) if type(value) in (list, set) else value


def weights_of(modules: Iterable[Module]) -> list[Tensor]:
    """The modules' own parameters. For a module's `descendants`, they are in the order of `with_weights`."""
    return [weight for module in modules for weight in parameters_of(module).values() if weight is not None]


class _AnyIndex:
    """A layer's index in a copy that stands for many layers. It can be passed on, and any other use raises."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Unfit("depends on its index")

    __eq__ = __ne__ = __bool__ = __hash__ = _refuse


def with_weights(module: Module, weights: Iterator[Tensor]) -> Any:
    """A copy without hooks, which later changes to the module's settings don't reach."""
    pairs = [(module, _blank(module))]
    for one, twin in pairs:
        parameters_of(twin).update({name: w if w is None else next(weights) for name, w in parameters_of(one).items()})
        for name, child in children_of(one).items():
            children_of(twin)[name] = child if child is None else _blank(child)
            pairs += [(child, children_of(twin)[name])] * (child is not None)
    return pairs[0][1]


def _blank(module: Module) -> Module:
    twin = object.__new__(type(module))
    Module.__init__(twin)
    vars(twin).update({name: _copied(value) for name, value in vars(module).items() if name not in MACHINERY})
    if _INDEX in vars(twin):
        vars(twin)[_INDEX] = _AnyIndex()
    return twin
