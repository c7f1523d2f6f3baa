"""A hash of a function's code and of the helpers it uses.

It is taken over the tokens of the syntax tree, so comments, docstrings, type hints, layout and the
Python version don't enter it. A string that names a `.cu` file, relative to its module, brings in that file and its
headers.
"""

import ast
import functools
import hashlib
import importlib.util
import linecache
import os
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from popcorn._runtime.nvrtc import read_sources
from popcorn._runtime.tuning import tuned_settings

# These say where a function is used, not what it computes.
_REGISTRATIONS = {"declare", "implements", "kernel", "register"}
# Of Popcorn's own modules only these compute results.
_COMPUTING = ("popcorn.impls", "popcorn._ops")
_PLAIN = (bool, int, float, str, bytes, types.NoneType)
_CUDA_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)


def fingerprint(fn: Callable[..., Any], *extras: str) -> str:
    return hashlib.sha256("\0".join([*_Walk(fn).tokens, *extras]).encode()).hexdigest()[:16]


class _Source:
    """One file's top-level definitions by name, and all its functions by first line."""

    def __init__(self, text: str) -> None:
        tree = ast.parse(text)
        self.definitions: dict[str, list[ast.stmt]] = {}
        for statement in tree.body:
            for name in _defined_by(statement):
                self.definitions.setdefault(name, []).append(statement)
        self.functions: dict[int, list[ast.AST]] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                first = min(n.lineno for n in [node, *getattr(node, "decorator_list", [])])
                self.functions.setdefault(first, []).append(node)


_parse = functools.lru_cache(maxsize=256)(_Source)


def _source(filename: str) -> _Source:
    try:
        return _parse("".join(linecache.getlines(filename)))
    except SyntaxError:  # the file was edited after it was imported
        return _parse("")


def _defined_by(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name
    elif isinstance(statement, ast.Import | ast.ImportFrom):
        yield from (alias.asname or alias.name.partition(".")[0] for alias in statement.names)
    elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        for target in getattr(statement, "targets", None) or [statement.target]:  # type: ignore[union-attr]
            yield from (n.id for n in ast.walk(target) if isinstance(n, ast.Name))
    elif isinstance(statement, ast.If | ast.Try | ast.With):
        for child in ast.iter_child_nodes(statement):
            if isinstance(child, ast.stmt):
                yield from _defined_by(child)


def _children(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """The fields that affect what the code does. Empty ones differ between Python versions."""
    for name, value in ast.iter_fields(node):
        if name in ("annotation", "returns") and value and "constexpr" not in ast.unparse(value):
            continue
        if name == "decorator_list":
            value = [d for d in value if _last_name(getattr(d, "func", d)) not in _REGISTRATIONS]
        elif isinstance(value, list):
            value = [item for item in value if not _is_prose(node, item)]
        if name not in ("ctx", "kind") and value is not None and value != []:
            yield name, value


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _is_prose(parent: ast.AST, node: Any) -> bool:
    if isinstance(parent, ast.JoinedStr):
        return isinstance(node, ast.Constant) and node.value == ""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _locals(node: ast.AST) -> set[str]:
    """Names that a function binds itself, which therefore aren't the module's."""
    if not isinstance(node, ast.FunctionDef | ast.Lambda):
        return set()
    names = {n.arg for n in ast.walk(node) if isinstance(n, ast.arg)}
    return names | {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}


def _cuda_words(path: Path) -> list[str]:
    texts = read_sources(path).values() if os.path.isfile(path) else ()
    return [word for text in texts for word in _CUDA_STRING_OR_COMMENT.sub(r"\1 ", text).split()]


class _Walk:
    def __init__(self, root: Callable[..., Any]) -> None:
        self.tokens: list[str] = []
        self._package = (getattr(root, "__module__", None) or "").partition(".")[0]
        self._seen: set[object] = set()
        self._pending: deque[tuple[str, str, str]] = deque()
        self.value(root)
        while self._pending:
            self._define(*self._pending.popleft())

    def _is_new(self, key: object) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new

    def _is_library(self, value: Any) -> bool:
        """Libraries are told apart by their versions, which records hold separately."""
        module = getattr(value, "__module__", None) or ""
        package = module.partition(".")[0]
        if package == "popcorn":
            return not module.startswith(_COMPUTING)
        installed = "-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")
        foreign = package in ("torch", "triton") or package in sys.stdlib_module_names
        return foreign or (installed and package != self._package)

    def value(self, value: Any) -> None:
        """A live object: the function itself, or something it closes over."""
        if isinstance(value, _PLAIN):
            self.tokens.append(repr(value))
        elif isinstance(value, tuple):
            for item in value:
                self.value(item)
        elif isinstance(value, functools.partial):
            self.value((value.func, value.args, tuple(value.keywords.items())))
        elif isinstance(value, types.MethodType):
            self.value((value.__func__, value.__self__))
        elif isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, type):
            self.tokens.append(value.__name__)  # autograd's `apply` is built in from some version of torch on
            self.value(value.__self__)
        elif callable(value) and (inner := getattr(value, "__wrapped__", None) or getattr(value, "fn", None)):
            self.value(inner)  # a decorated function, or a Triton kernel
        elif isinstance(value, types.FunctionType) and hasattr(value, "passes"):
            self.value(value.passes)  # what `differentiable` joined
        elif not callable(value) or self._is_library(value) or isinstance(value, types.BuiltinFunctionType):
            self.tokens.append(str(getattr(value, "__name__", type(value).__name__)))
        elif isinstance(value, types.FunctionType):
            self._function(value)
        else:
            members = vars(value if isinstance(value, type) else type(value)).values()
            self.value(tuple(m for m in members if isinstance(m, types.FunctionType | staticmethod)))

    def _function(self, fn: types.FunctionType) -> None:
        if not self._is_new(fn):
            return
        code, module = fn.__code__, fn.__globals__.get("__name__", "")
        # A lambda in a decorator may start on the same line as the function.
        on_its_line = _source(code.co_filename).functions.get(code.co_firstlineno, [])
        if nodes := [node for node in on_its_line if isinstance(node, ast.Lambda) == (code.co_name == "<lambda>")]:
            for node in nodes:
                self._node(node, module, code.co_filename, set(code.co_freevars))
        else:
            self._bytecode(code, fn.__globals__)
        for cell in fn.__closure__ or ():
            try:
                self.value(cell.cell_contents)
            except ValueError:  # not assigned yet
                continue
        self.value(fn.__defaults__)

    def _bytecode(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """For code typed at a prompt, which has no source."""
        self.tokens += [code.co_code.hex(), *code.co_names]
        for const in code.co_consts:
            self._bytecode(const, scope) if isinstance(const, types.CodeType) else self.value(const)
        self.value(tuple(scope.get(name) for name in code.co_names))

    def _node(self, node: Any, module: str, filename: str, bound: set[str]) -> None:
        if isinstance(node, list):
            for item in node:
                self._node(item, module, filename, bound)
            self.tokens.append("]")
        elif not isinstance(node, ast.AST):
            self.tokens.append(ascii(node))
            if isinstance(node, str) and node.endswith(".cu"):
                self.tokens += _cuda_words(Path(filename).parent / node)
        else:
            self.tokens.append(type(node).__name__)
            bound = bound | _locals(node)
            for name, child in _children(node):
                self.tokens.append(name)
                self._node(child, module, filename, bound)
            if isinstance(node, ast.Name) and node.id not in bound:
                self._global(node.id, module, filename)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    self._import(node, alias, module, filename)

    def _global(self, name: str, module: str, filename: str) -> None:
        if self._is_new((filename, name)):
            self._pending.append((name, module, filename))

    def _define(self, name: str, module: str, filename: str) -> None:
        statements = _source(filename).definitions.get(name, [])
        if not statements and (filename.startswith("<") or "ipykernel" in filename):
            self.value(getattr(sys.modules.get(module), name, None))  # defined in another notebook cell
        for statement in statements:
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                self._node(statement, module, filename, set())
                if "tunable" in map(_last_name, getattr(statement, "decorator_list", ())):
                    self.tokens.append(repr(tuned_settings(module, name)))
                continue
            for alias in statement.names:
                if name == (alias.asname or alias.name.partition(".")[0]):
                    self._import(statement, alias, module, filename)

    def _import(self, node: ast.Import | ast.ImportFrom, alias: ast.alias, module: str, file: str) -> None:
        """Follow one imported name into the author's own code. A whole module counts whole."""
        target = alias.name
        if isinstance(node, ast.ImportFrom):
            package = module if Path(file).stem == "__init__" else module.rpartition(".")[0]
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            target = f"{parent}.{alias.name}"
            if not _own_file(target, module, file) and (found := _own_file(parent, module, file)):
                self._global(alias.name, parent, found)
        if found := _own_file(target, module, file):
            for name in _source(found).definitions:
                self._global(name, target, found)


def _own_file(target: str, module: str, filename: str) -> str | None:
    """The file of `target` if it belongs with `module`: in the same package, or beside a loose script."""
    top, path = target.partition(".")[0], Path(filename)
    if top == "popcorn" and not target.startswith(_COMPUTING):
        return None
    depth = module.count(".") + (path.stem == "__init__")
    if (depth and top != module.partition(".")[0]) or depth >= len(path.parents):
        return None
    stem = path.parents[depth].joinpath(*target.split("."))
    return next((str(p) for p in (stem.with_suffix(".py"), stem / "__init__.py") if p.is_file()), None)
