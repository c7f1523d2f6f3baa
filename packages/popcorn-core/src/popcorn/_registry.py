"""Finds backends through entry points, and says whether an implementation can take a call."""

import functools
import importlib.metadata
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pluggy
import torch

from popcorn._errors import one_line, unknown, warn_once
from popcorn._records.record import REFERENCE, Code, Stack, installed_version
from popcorn._runtime import replay
from popcorn.plugin import API_VERSION, Backend, Implementation
from popcorn.spec._case import dtype_name
from popcorn.spec._contract import Spec
from popcorn.spec._params import REQUIRED, TensorParam
from popcorn.spec._rules import Facts

ENTRY_POINTS = "popcorn.backends"
TORCH = Backend(REFERENCE, dtypes=(), portable=True)

BACKENDS: dict[str, Backend] = {}
IMPLEMENTATIONS: defaultdict[str, dict[str, Implementation]] = defaultdict(dict)
BROKEN_PLUGINS: dict[str, str] = {}
_WAITING: list[importlib.metadata.EntryPoint] = []


class _Hooks:
    @pluggy.HookspecMarker("popcorn")
    def popcorn_backends(self) -> Sequence[Backend]:
        """The plugin's backends. This must not import their libraries."""
        return ()


def load_plugins() -> None:
    _WAITING.extend(sorted(importlib.metadata.entry_points(group=ENTRY_POINTS), key=lambda e: (e.name, e.value)))
    load_waiting_plugins()


def _is_being_imported(module: str) -> bool:
    parts = module.split(".")
    found = (sys.modules.get(".".join(parts[:count])) for count in range(1 + (parts[0] == "popcorn"), len(parts) + 1))
    return any(getattr(getattr(one, "__spec__", None), "_initializing", False) for one in found)


def load_waiting_plugins() -> None:
    """A plugin that is imported before Popcorn is only half there when Popcorn starts, so it has to wait."""
    for entry in [entry for entry in _WAITING if not _is_being_imported(entry.module)]:
        _WAITING[:] = [other for other in _WAITING if other is not entry]
        try:
            _load(entry)
        except Exception as error:  # whatever a plugin does, the others keep working
            BROKEN_PLUGINS[entry.name] = reason = one_line(error)
            package = entry.dist.name if entry.dist else entry.module
            message = f"skipping the Popcorn plugin {entry.name!r}: {reason}; upgrade or uninstall {package}"
            warn_once((ENTRY_POINTS, entry.name), message)


def _load(entry: importlib.metadata.EntryPoint) -> None:
    # A manager for each plugin, because one hook that raises would end a shared call for all of them.
    manager = pluggy.PluginManager("popcorn")
    manager.add_hookspecs(_Hooks)
    manager.register(entry.load(), entry.name)
    manager.check_pending()
    backends = [backend for found in manager.hook.popcorn_backends() for backend in found]
    if not backends:
        raise ValueError("it has no popcorn_backends hook that returns a Backend")
    if len({backend.name for backend in backends}) < len(backends):
        raise ValueError("two of its backends have the same name")
    for backend in backends:
        _verify(backend)
    for backend in backends:
        BACKENDS[backend.name] = backend
        for impl in backend._implementations:
            IMPLEMENTATIONS[impl.op][impl.name] = impl


def _verify(backend: Backend) -> None:
    if backend.api != API_VERSION:
        raise ValueError(f"it was written for plugin API {backend.api}, and this Popcorn has {API_VERSION}")
    if backend.name in (REFERENCE, *BACKENDS) or ":" in backend.name:
        raise ValueError(f"the backend name {backend.name!r} is taken or has a colon")
    names = [(impl.op, impl.name) for impl in backend._implementations]
    if len(set(names)) < len(names):
        raise ValueError(f"{backend.name} implements one op twice; give the second a form=")


@functools.cache
def _requirement(text: str) -> Any:
    from packaging.requirements import Requirement

    return Requirement(text)


def library_version(backend: Backend) -> str | None:
    return installed_version(_requirement(backend.library).name) if backend.library else None


@functools.cache
def unavailable(backend: Backend, kind: str | None = None) -> str | None:
    """Why the backend cannot run in this process, on this device type if one is given, with the fix."""
    try:
        if backend.library:
            command = backend.install or f'pip install "{backend.library}"'
            version, fix = library_version(backend), f"run `{command}`"
            if version is None:
                return f"needs {backend.library}, which is not installed; {fix}"
            if not _requirement(backend.library).specifier.contains(version, prereleases=True):
                return f"needs {backend.library}, found {version}; {fix}"
        if kind and backend.devices and kind not in backend.devices:
            return f"runs on {' or '.join(backend.devices)}, not on {kind}"
        return backend.unavailable(kind) if kind and backend.unavailable else None
    except Exception as error:  # the plugin's own code
        return _faulty(backend.name, error)


def usable_here(backend: Backend) -> str | None:
    """Why the backend runs on none of this machine's devices."""
    reasons = [unavailable(backend, kind) for kind in dict.fromkeys([default_device().type, "cpu"])]
    return reasons[0] if all(reasons) else None


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _faulty(name: str, error: Exception) -> str:
    reason = f"failed to load: {one_line(error)}"
    warn_once(("faulty", name), f"skipping the backend {name}, which {reason}; see `popcorn doctor`")
    return reason


@functools.cache
def load_failure(spec: Spec, impl: Implementation) -> str | None:
    try:
        _parameters(spec, impl)
    except Exception as error:  # the plugin's own code
        return _faulty(impl.backend.name, error)
    return None


def limit_facts(facts: Facts, stack: Stack) -> Facts:
    return {**facts, "device": stack.kind, "arch": stack.arch}


def unsupported(spec: Spec, impl: Implementation, facts: Facts) -> str | None:
    """The first declared limit that the call breaks. `facts` come from `limit_facts`."""
    dtypes = impl.backend.dtypes
    if dtypes and facts["dtype"].is_floating_point and facts["dtype"].itemsize > 1 and facts["dtype"] not in dtypes:
        return f"takes {' or '.join(map(dtype_name, dtypes))}, got {dtype_name(facts['dtype'])}"
    taken = _parameters(spec, impl)
    for param in spec.params:
        if param.name not in taken and facts[param.name] != param.default:
            value = "" if isinstance(param, TensorParam) else f" other than {param.default!r}"
            return f"takes no {param.name}{value}"
    for rule in (*impl.backend.limits, *impl.limits):
        try:
            if broken := rule.broken_by(facts):
                return broken
        except Exception as error:  # the plugin's own code
            return _faulty(impl.backend.name, error)
    return None


@functools.lru_cache(maxsize=4096)
def _parameters(spec: Spec, impl: Implementation) -> dict[str, inspect.Parameter | None]:
    """For each parameter of the op that the function takes, the function's own (None for *args)."""
    names = spec.names
    own = list(impl.signature.parameters.values()) if impl.signature else []
    named = [p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    taken: dict[str, inspect.Parameter | None] = {}
    for index, param in enumerate(named):
        if param.name in names:
            taken[param.name] = param
        elif index < len(names) and spec.params[index].default is REQUIRED and param.default is param.empty:
            taken[names[index]] = param  # a required argument under another name
        elif param.default is param.empty:
            raise TypeError(f"{spec.name}: {impl.name} requires {param.name!r}; the op has {', '.join(names)}")
    if impl.signature is None or len(named) < len(own):
        taken = {name: taken.get(name) for name in names}
    if missing := [p.name for p in spec.params if p.default is REQUIRED and p.name not in taken]:
        raise TypeError(f"{spec.name}: {impl.name} lacks the parameter {missing[0]!r}")
    return taken


@functools.lru_cache(maxsize=4096)
def runner(spec: Spec, impl: Implementation) -> Callable[..., Any]:
    """The implementation as a function of all the op's arguments, by position."""
    names, taken = spec.names, _parameters(spec, impl)
    own = list(impl.signature.parameters.values()) if impl.signature else []
    if tuple(taken) == names and [p for p in own if p.kind != p.KEYWORD_ONLY][: len(names)] == [*taken.values()]:
        return impl.function
    open_ended = not own or any(p.kind == p.VAR_POSITIONAL for p in own)
    passed = [
        name
        if (param.kind == param.POSITIONAL_ONLY if param else open_ended)
        or (open_ended and param and param.kind != param.KEYWORD_ONLY)
        else f"{param.name if param else name}={name}"
        for name, param in taken.items()
    ]
    scope = {"_function": impl.function, "__name__": getattr(impl.function, "__module__", None)}
    run = eval(f"lambda {', '.join(names)}: _function({', '.join(passed)})", scope)
    return replay.first_party(run) if replay.is_first_party(impl.function) else run


def reference_of(spec: Spec) -> Implementation:
    return Implementation(spec.name, TORCH, spec.reference)


def code_of(spec: Spec, impl: Implementation) -> Code:
    library = impl.backend.library
    in_stack = not library or _requirement(library).name in ("torch", "triton")
    return Code(impl.fingerprint, "" if in_stack else library_version(impl.backend) or "", spec.contract)


def why_not_among(name: object, known: Iterable[str], ops: str = "this op", kind: str = "backend") -> str:
    """Why a backend that was asked for is not one of those `known` to implement `ops`, and what to do."""
    if isinstance(name, str) and name in BROKEN_PLUGINS:
        return f"the plugin {name!r} failed to load: {BROKEN_PLUGINS[name]}; see `popcorn doctor`"
    if isinstance(name, str) and name in BACKENDS:
        return f"{name} doesn't implement {ops}; choose from {', '.join(sorted(known))}"
    return f"{unknown(kind, name, known)} (other backends come as packages to install)"
