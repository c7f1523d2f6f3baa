"""Exceptions, warnings and the wording they share."""

import difflib
import os
import sys
import warnings
from collections.abc import Hashable, Iterable


class DispatchError(RuntimeError):
    """A backend was asked for by name and cannot take the call."""


class UnvalidatedWarning(UserWarning):
    """A call runs the reference, because no kernel has passed it and measuring is off."""


_PACKAGE = os.path.dirname(__file__) + os.sep
_warned: set[Hashable] = set()


def warn_once(key: Hashable, message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn the first time `key` is seen, pointing at the nearest frame outside Popcorn."""
    if key in _warned:
        return
    _warned.add(key)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, "<popcorn")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is not one of `known`, and list the near names, or else all of them."""
    names = sorted(known)
    near = difflib.get_close_matches(str(name), names, n=4, cutoff=0.6)
    hint = f"did you mean {' or '.join(map(repr, near))}?" if near else ""
    are_listed = kind == "op" and len(names) > 16
    choices = "`popcorn list` shows all of them" if are_listed else f"choose from {', '.join(names)}"
    return f"unknown {kind} {name!r}; {hint or choices}"


def one_line(error: BaseException, limit: int = 300) -> str:
    """An exception's type and message on a single line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:limit]
