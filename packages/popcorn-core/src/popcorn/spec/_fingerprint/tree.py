"""The normal form of code: nested tuples of words, these leaves, and references to other definitions."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from popcorn.spec._fingerprint.modules import Global, Library

Tree = Any


class Variable:
    """A local name. It is hashed by the order in which variables first appear."""

    is_self = False  # the first parameter of a method


class Constant:
    def __init__(self, value: Any, is_argument: bool = False) -> None:
        self.value, self.text, self.is_argument = value, ascii(value), is_argument

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and other.text == self.text


class Name(NamedTuple):
    """A name that counts only if something refers to it by its spelling. `_Hash._spell` has the roles."""

    role: str
    text: str
    detail: Any = None


class Specialised(NamedTuple):
    """A function whose callers' arguments are all matched to its parameters, with the constant ones filled in."""

    function: Global
    constants: tuple[tuple[str, Constant], ...]


_COMPARISONS = {"Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt}
_COMPARISONS |= {"GtE": operator.ge, "Is": operator.is_, "IsNot": operator.is_not}
_NEUTRAL = {"Add": 0, "Sub": 0, "Mult": 1, "Div": 1, "Pow": 1}
CONVERSIONS = {Library(kind.__name__): kind for kind in (bool, int, float)}


def is_a(tree: Tree, *kinds: str) -> bool:
    return type(tree) is tuple and bool(tree) and type(tree[0]) is str and tree[0] in kinds


def is_number(tree: Tree) -> bool:
    return isinstance(tree, Constant) and isinstance(tree.value, int | float)


def is_flag(tree: Tree) -> bool:
    return isinstance(tree, Constant) and (tree.value is None or isinstance(tree.value, bool))


def compared(how: str, left: Tree, right: Tree) -> Tree:
    if isinstance(left, Constant) and isinstance(right, Constant) and how in _COMPARISONS:
        decided = is_flag(left) or is_flag(right) if how.startswith("Is") else is_number(left) and is_number(right)
        if decided or how.endswith("Eq"):
            return Constant(_COMPARISONS[how](left.value, right.value))
    return how, left, right


def is_neutral(how: str, operand: Tree) -> bool:
    """An option that is off, as in `x * scale` where the call has scale=1."""
    return is_number(operand) and operand.is_argument and operand.value == _NEUTRAL.get(how)


def joined(how: str, operands: list[Tree], as_condition: bool) -> Tree:
    """`and` or `or`, without the operands that cannot matter."""
    kept = []
    for position, operand in enumerate(operands, 1):
        if not isinstance(operand, Constant):
            kept.append(operand)
        elif bool(operand.value) == (how == "Or"):
            kept = [operand] if as_condition and not has_effects(tuple(kept)) else [*kept, operand]
            break
        elif position == len(operands) and not (as_condition and kept):
            kept.append(operand)
    return kept[0] if len(kept) == 1 else (how, *kept)


def _in_order(tree: Tree) -> Iterator[Tree]:
    """Every part, in the order in which it is evaluated."""
    if type(tree) is tuple:
        for part in tree:
            yield from _in_order(part)
    yield tree


def has_effects(tree: Tree) -> bool:
    return any(is_a(part, "Call", "Walrus", "Yield") for part in _in_order(tree))


def _replaced(tree: Tree, old: Variable, new: Tree) -> Tree:
    return tuple(_replaced(part, old, new) for part in tree) if type(tree) is tuple else new if tree is old else tree


def without_temporaries(block: list[Tree]) -> list[Tree]:
    """Rewrites `y = f(x); return y` as `return f(x)`. Dropping a disabled option's branch leaves the first form."""
    while len(block) > 1 and is_a(block[-1], "Return") and is_a(block[-2], "Assign"):
        _, target, value = block[-2]
        parts = [*_in_order(block[-1])] if isinstance(target, Variable) else []
        uses = [position for position, part in enumerate(parts) if part is target]
        if len(uses) != 1 or any(is_a(part, "Call") for part in parts[: uses[0]]):
            break
        if any(is_a(part, "Function", "Comprehension", "IfExp", "And", "Or") for part in parts):
            break
        block[-2:] = [_replaced(block[-1], target, value)]
    return block
