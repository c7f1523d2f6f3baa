"""Conditions on a call, written as functions of the facts they name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

# Dimensions and scalars by name; a tensor's name gives its dtype, or None when it is absent.
# Also `dtype` (the op's own), `grad` and the traits; an implementation's limits get `device` and `arch` too.
Facts = Mapping[str, Any]


def wanted(fn: Callable[..., Any]) -> tuple[str, ...]:
    """The facts that `fn` asks for: its parameters without a default."""
    code = fn.__code__
    return code.co_varnames[: code.co_argcount - len(fn.__defaults__ or ())]


def ask(fn: Callable[..., Any], facts: Facts) -> Any:
    """Call `fn` with the facts it names. A dimension that only an absent tensor has is None."""
    return fn(*map(facts.get, wanted(fn)))


@dataclass(frozen=True)
class Rule:
    """Something a call must satisfy: an op's requirement or an implementation's limit.

    `holds` names the facts it needs: `Rule("needs an even width", lambda hidden: hidden % 2 == 0)`.
    A rule that names a dimension which the call doesn't have is skipped.
    """

    says: str
    holds: Callable[..., object]
    names: tuple[str, ...] = ()  # the facts to pass, where they aren't the names of its parameters

    @staticmethod
    def about(name: str, says: str, holds: Callable[[Any], object]) -> "Rule":
        """A rule on one fact whose name is only known at run time."""
        return Rule(f"{name} {says}", holds, (name,))

    @cached_property
    def facts(self) -> tuple[str, ...]:
        return self.names or wanted(self.holds)

    def broken_by(self, facts: Facts) -> str | None:
        """The rule and the offending values, or None if it holds."""
        names = self.facts
        if not all(map(facts.__contains__, names)) or self.holds(*map(facts.__getitem__, names)):
            return None
        got = ", ".join(f"{name}={facts[name]}".replace("torch.", "") for name in names)
        return f"{self.says}, got {got}" if got else self.says
