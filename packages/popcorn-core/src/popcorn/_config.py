"""The dispatch policy: scoped overrides on top of the environment."""

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from popcorn._errors import unknown, warn_once

Objective = Literal["time", "memory"]


@dataclass(frozen=True)
class Policy:
    validate: bool
    bench: bool
    skip_reports: bool
    cache_dir: Path
    strict: bool = False
    objective: Objective = "time"


@dataclass(frozen=True, eq=False)
class Scope:
    """One `with` block. Equal blocks share one object, so a warm call hashes nothing but its identity."""

    parent: "Scope | None" = None
    overrides: tuple[tuple[str, Any], ...] = ()
    forced: tuple[tuple[str, str], ...] = ()  # (op, backend)

    def policy(self) -> Policy:
        environment = Policy(
            validate=_switch("POPCORN_VALIDATE"),
            bench=_switch("POPCORN_BENCH"),
            skip_reports=_switch("POPCORN_SKIP_REPORTS"),
            cache_dir=_folder(os.environ.get("POPCORN_CACHE_DIR") or "~/.cache/popcorn"),
        )
        return replace(environment, **dict(self.overrides)) if self.overrides else environment


SCOPE: ContextVar[Scope] = ContextVar("popcorn.scope", default=Scope())  # noqa: B039


@functools.lru_cache(maxsize=256)
def _child(parent: Scope, overrides: tuple[tuple[str, Any], ...], forced: tuple[tuple[str, str], ...]) -> Scope:
    return Scope(parent, parent.overrides + overrides, parent.forced + forced)


def enter(overrides: tuple[tuple[str, Any], ...] = (), forced: tuple[tuple[str, str], ...] = ()) -> None:
    SCOPE.set(_child(SCOPE.get(), overrides, forced))


def leave() -> None:
    scope = SCOPE.get()
    SCOPE.set(scope.parent or scope)


def current_policy() -> Policy:
    return SCOPE.get().policy()


@functools.lru_cache(maxsize=16)
def _folder(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _switch(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        warn_once(name, f"{name}={value!r} is neither on nor off, so it is off; set it to 1 or 0")
    return value in ("1", "true", "yes", "on")


@contextlib.contextmanager
def config(
    *,
    objective: Objective | None = None,
    strict: bool | None = None,
    validate: bool | None = None,
    bench: bool | None = None,
    skip_reports: bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Iterator[None]:
    """Change how calls are dispatched inside a `with` block, in this thread or task. Blocks nest.

    objective: rank by "time" (the default) or by peak "memory".
    strict: never run a kernel outside the sizes that it passed at.
    validate: grade each new case on the caller's tensors (POPCORN_VALIDATE).
    bench: grade and time every candidate on each new case (POPCORN_BENCH).
    skip_reports: ignore the records that packages ship (POPCORN_SKIP_REPORTS).
    cache_dir: where local records are kept (POPCORN_CACHE_DIR).
    """
    if objective not in (None, "time", "memory"):
        raise ValueError(f"popcorn.config: {unknown('objective', objective, ('time', 'memory'))}")
    given: dict[str, Any] = {"strict": strict, "validate": validate, "bench": bench, "skip_reports": skip_reports}
    for name, value in given.items():
        if not isinstance(value, bool | None):
            raise TypeError(f"popcorn.config: {name} must be True or False, got {value!r}")
    given |= {"objective": objective, "cache_dir": None if cache_dir is None else _folder(os.fspath(cache_dir))}
    enter(tuple((name, value) for name, value in given.items() if value is not None))
    try:
        yield
    finally:
        leave()
