"""The dispatch policy: scoped overrides on top of the environment."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

from torch.compiler import is_dynamo_compiling

from popcorn import _hooks
from popcorn._compat import TracingContext, at_trace_time
from popcorn._config.checkpoint import recompute_with
from popcorn._errors import unknown, warn_once
from popcorn._records.record import Stack
from popcorn.spec._case import Case

Objective = Literal["time", "memory"]
Pairs = tuple[tuple[str, Any], ...]
_VARIABLES = [f"POPCORN_{name}" for name in ("VALIDATE", "BENCH", "SKIP_REPORTS", "CACHE_DIR", "PLAN", "MEASURE")]
_SWITCH_VALUES = dict.fromkeys(("0", "false", "no", "off"), False) | dict.fromkeys(("1", "true", "yes", "on"), True)


class Pins(Protocol):
    """What dispatch needs of a `popcorn.Plan`."""

    @property
    def _digest(self) -> str: ...

    def _pin(self, op: str, case: Case, stack: Stack) -> str | None: ...


@dataclass(frozen=True)
class Policy:
    validate: bool
    bench: bool
    skip_reports: bool
    cache_dir: Path
    plan: Pins | Path | None = None  # a path is POPCORN_PLAN, which is only read once an op needs it
    measure: bool = True
    strict: bool = False
    objective: Objective | Literal["device"] = "time"  # the last leaves out the host's time
    vets_forced: bool = False  # Popcorn itself forces a backend, which must then earn a pass as any other would

    def pins(self) -> Pins | None:
        return _plan_in_environment(self.plan) if isinstance(self.plan, Path) else self.plan


@dataclass(frozen=True, eq=False)
class Scope:
    """One `with` block. Equal blocks share one object, so a warm call hashes nothing but its identity."""

    parent: "Scope | None" = None
    overrides: Pairs = ()
    forced: Pairs = ()  # (op, backend)
    listeners: tuple[Callable[..., None], ...] = ()  # each is told of every call, and of what it ran

    def policy(self) -> Policy:
        return _policy(self, *map(os.environ.get, _VARIABLES))

    @functools.cached_property
    def summary(self) -> str:
        """Equal for scopes that may share compiled code."""
        settings = {name: getattr(value, "_digest", value) for name, value in self.overrides}
        return repr((sorted(settings.items()), sorted(dict(self.forced).items()), bool(self.listeners)))


SCOPE: ContextVar[Scope] = ContextVar("popcorn.scope", default=Scope())  # noqa: B039


@functools.lru_cache(maxsize=16)
def _policy(scope: Scope, *values: str | None) -> Policy:
    found = {name: value or "" for name, value in zip(_VARIABLES, values, strict=True)}
    environment = Policy(
        validate=_switch("POPCORN_VALIDATE", found),
        bench=_switch("POPCORN_BENCH", found),
        skip_reports=_switch("POPCORN_SKIP_REPORTS", found),
        cache_dir=_folder(found["POPCORN_CACHE_DIR"] or "~/.cache/popcorn"),
        plan=_folder(found["POPCORN_PLAN"]) if found["POPCORN_PLAN"] else None,
        measure=_switch("POPCORN_MEASURE", found, default=True),
    )
    return replace(environment, **dict(scope.overrides))


@functools.lru_cache(maxsize=256)
def child_of(parent: Scope, overrides: Pairs, forced: Pairs, listeners: tuple[Any, ...] = ()) -> Scope:
    return Scope(parent, parent.overrides + overrides, parent.forced + forced, parent.listeners + listeners)


def enter(overrides: Pairs = (), forced: Pairs = (), listeners: tuple[Any, ...] = ()) -> None:
    if is_dynamo_compiling():
        _enter_traced(overrides, forced)
    else:
        scope = SCOPE.get()
        recompute_with(SCOPE, scope)
        SCOPE.set(child_of(scope, overrides, forced, listeners))


def leave() -> None:
    if is_dynamo_compiling():
        _leave_traced()
    else:
        scope = SCOPE.get()
        SCOPE.set(scope.parent or scope)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Hides calls that Popcorn makes for itself from `popcorn.record`."""
    scope = SCOPE.get()
    token = SCOPE.set(replace(scope, listeners=()) if scope.listeners else scope)
    try:
        yield
    finally:
        SCOPE.reset(token)


@contextlib.contextmanager
def for_a_graph() -> Iterator[None]:
    """Ranks by the device's time alone, which is all that a CUDA graph's replay takes."""
    enter(() if dict(SCOPE.get().overrides).get("objective") == "memory" else (("objective", "device"),))
    try:
        yield
    finally:
        leave()


def traced_scope() -> Scope:
    """The scope of the code that is being compiled, with the blocks that it has entered itself."""
    return getattr(TracingContext.try_get(), "popcorn_scope", None) or SCOPE.get()


# These two store the scope on the trace, not in `SCOPE`, so that a trace abandoned inside a block leaks no settings.
@at_trace_time
def _enter_traced(overrides: Pairs, forced: Pairs) -> None:
    TracingContext.get().popcorn_scope = child_of(traced_scope(), overrides, forced)


@at_trace_time
def _leave_traced() -> None:
    TracingContext.get().popcorn_scope = traced_scope().parent


def current_policy() -> Policy:
    return SCOPE.get().policy()


@functools.lru_cache(maxsize=16)
def _folder(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


@functools.lru_cache(maxsize=16)
def _plan_in_environment(path: Path) -> Pins:
    try:
        return _hooks.plan_type().load(path)
    except (OSError, ValueError) as error:
        raise ValueError(f"POPCORN_PLAN: {error}; correct the variable or unset it") from None


def _as_plan(plan: Any) -> Pins | None:
    if isinstance(plan, str | os.PathLike):
        return _hooks.plan_type().load(plan)
    if plan is False or isinstance(plan, _hooks.plan_type()):
        return plan or None
    raise TypeError(f"popcorn.config: plan must be a Plan, the path of a saved one or False, got {plan!r:.80}")


def _switch(name: str, environment: dict[str, str], default: bool = False) -> bool:
    value = environment[name].strip().lower()
    if value and value not in _SWITCH_VALUES:
        state = "on" if default else "off"
        warn_once(name, f"{name}={value!r} is neither on nor off, so it is {state}; set it to 1 or 0")
    return _SWITCH_VALUES.get(value, default)


@contextlib.contextmanager
def config(
    *,
    objective: Objective | None = None,
    strict: bool | None = None,
    validate: bool | None = None,
    bench: bool | None = None,
    skip_reports: bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    plan: Pins | str | os.PathLike[str] | Literal[False] | None = None,
    measure: bool | None = None,
) -> Iterator[None]:
    """Change how calls are dispatched inside a `with` block, in this thread or task. Blocks nest.

    objective: rank by "time" (the default) or by peak "memory".
    strict: a forced backend needs a pass too.
    validate: grade each new case on the caller's tensors (POPCORN_VALIDATE).
    bench: grade and time every candidate on each new case (POPCORN_BENCH).
    skip_reports: ignore shipped and pulled records (POPCORN_SKIP_REPORTS).
    cache_dir: where local records are kept (POPCORN_CACHE_DIR).
    plan: a `Plan` or its file, whose choices are pinned; False for none (POPCORN_PLAN).
    measure: False stops grading and timing on first use, so only what has already passed runs (POPCORN_MEASURE).
    """
    if objective not in (None, "time", "memory"):
        raise ValueError(f"popcorn.config: {unknown('objective', objective, ('time', 'memory'))}")
    given: dict[str, Any] = {"strict": strict, "validate": validate, "bench": bench, "skip_reports": skip_reports}
    given["measure"] = measure
    for name, value in given.items():
        if value is not None and not isinstance(value, bool):
            raise TypeError(f"popcorn.config: {name} must be True or False, got {value!r}")
    given = {name: value for name, value in {**given, "objective": objective}.items() if value is not None}
    if is_dynamo_compiling() and not (cache_dir is None and plan is None):
        raise ValueError("popcorn.config: set cache_dir and plan around the compiled function, not inside it")
    if cache_dir is not None:
        given["cache_dir"] = Path(os.path.abspath(os.path.expanduser(cache_dir)))
    if plan is not None:
        given["plan"] = _as_plan(plan)
    enter(tuple(given.items()))
    try:
        yield
    finally:
        leave()
