"""The normal form of CUDA C++: no comments, layout or file names, and numbers for its own functions and variables."""

import re
from collections.abc import Iterator
from pathlib import Path

from popcorn._runtime.nvrtc import read_sources

_STRING = r'"(?:\\.|[^"\\\n])*"'
_UNSEEN = re.compile(rf'({_STRING})|//[^\n]*|/\*.*?\*/|\\\n|#\s*pragma\s+once|#\s*include\s*"[^"]+"', re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|#\s*\w+|\.?\d[\w.]*|\w+|\n|::|[-+*/%&|^<>=!]+|\S")
_TYPES = {"auto", "bool", "char", "double", "float", "int", "long", "short", "signed", "unsigned", "void"}
_QUALIFIERS = {"const", "constexpr", "volatile", "static", "inline", "extern", "mutable", "noexcept", "override"}
_KEYWORDS = {"return", "else", "case", "do", "new", "delete", "sizeof", "goto", "operator", "unroll", "if", "for"}
_NAMING_TYPES = {"struct", "class", "using", "enum", "union", "namespace"}
_RESERVED = _TYPES | _QUALIFIERS | _KEYWORDS | _NAMING_TYPES


def normal_form(path: Path) -> tuple[list[str], dict[str, str]]:
    """The tokens of a file and its headers, and the token that stands for each kernel's name."""
    text = "\n".join(_UNSEEN.sub(r"\1 ", source) for source in read_sources(path).values())
    items = [(item, *_declared(item)) for item in _top_level(_TOKEN.findall(f"{text}\n"))]
    shared = {name for _, visible, _ in items for name in visible}
    in_macros = {word for item, _, _ in items if item[0][0] == "#" for word in item}
    # Declarations are sorted by their tokens without names, so that moving one changes nothing. Directives keep their
    # order, which is part of their meaning.
    items.sort(key=lambda it: [] if it[0][0][0] == "#" else ["" if w in shared or w in it[2] else w for w in it[0]])
    tokens: list[str] = []
    numbers: dict[str, str] = {}
    for item, visible, inner in items:
        own: dict[str, str] = {}
        for before, word in zip(["", *item], item, strict=False):
            is_member = before in (".", "->", "::")
            if word in inner and word not in visible and word not in in_macros and not is_member:
                word = own.setdefault(word, f"$local{len(own)}")
            elif word in shared and not (is_member and len(word) == 1):  # as in threadIdx.x
                word = numbers.setdefault(word, f"${len(numbers)}")
            tokens.append(word)
    return tokens, {name: numbers[name] for item, visible, _ in items if "__global__" in item for name in visible}


def _top_level(tokens: list[str]) -> Iterator[list[str]]:
    """Each declaration or directive. All that lies between #if and #endif is one."""
    item: list[str] = []
    depth, in_directive = 0, False
    for token, following in zip(tokens, [*tokens[1:], ""], strict=True):
        if token == "\n" and not in_directive:
            continue
        item.append(token)
        in_directive = token[0] == "#" or (in_directive and token != "\n")
        depth += (token in "{(" or token.startswith("#if")) - (token in "})" or token == "#endif")
        ends = token == ";" or (token == "}" and following not in (";", ",")) or (token == "\n" and item[0][0] == "#")
        if ends and not depth and not in_directive:
            yield item
            item = []
    if item:
        yield item


def _declared(item: list[str]) -> tuple[set[str], set[str]]:
    """The functions and variables that other items can see, and the rest. A name in neither set stays as it is."""
    visible: set[str] = set()
    inner: set[str] = set()
    head = item[: item.index("{")] if "{" in item else item
    is_class = any(word in _NAMING_TYPES for word in head)
    depth = 0
    for first, before, word, after in zip(["", "", *item], ["", *item], item, [*item[1:], ""], strict=False):
        depth += (word in "{(") - (word in "})")
        if not word.isidentifier() or word in _RESERVED or word[:2] == "__":
            continue
        if before == "typename" and after in (",", ">"):
            inner.add(word)
        elif after in ("=", ";", ",", "(", ")", "[", "{", ":", ">") and _ends_type(first, before, after):
            is_visible = depth == is_class and after not in (">", ")") and first not in ("<", ",")
            (visible if is_visible else inner).add(word)
    return visible, inner


def _ends_type(first: str, before: str, after: str) -> bool:
    """Whether a name is being declared, given the two tokens before it and the one after. `*` may also multiply."""
    if before in ("*", "&", ">", ">>", "*>", ","):
        return after == "=" or (before in "*&" and (first in _TYPES or (first.istitle() and after != "(")))
    if before == "__restrict__" or before in _TYPES:
        return True
    return before.isidentifier() and before not in _RESERVED and before != "typename" and before[:2] != "__"
