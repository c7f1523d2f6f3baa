"""A hash of what a function runs: its own code, and the helpers, constants and compiler options that it reaches.

Definitions and variables are numbered in the order in which they are met, so their names and files don't enter it.
`modules` resolves names, `normalise` and `cuda` give each definition's normal form, and this file hashes them.
"""

import ast
import enum
import functools
import hashlib
import inspect
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from popcorn.spec._fingerprint import cuda
from popcorn.spec._fingerprint.modules import Global, Library, Live, Module, is_plumbing, listed_by
from popcorn.spec._fingerprint.normalise import Normaliser, decorators_of
from popcorn.spec._fingerprint.tree import Constant, Name, Specialised, Tree, Variable

_PLAIN = (bool, int, float, str, bytes, types.NoneType, torch.dtype, enum.Enum)


def fingerprint(fn: Callable[..., Any], *extras: str, without: Mapping[str, Any] | None = None) -> str:
    """`without` gives values to parameters. The result is that of the function as written before it had them."""
    without = without or {}
    names = [name for name in _parameter_names(fn) if name not in without]
    tokens = _Hash(fn, without).tokens()
    return hashlib.sha256("\0".join([*tokens, *names, *extras]).encode()).hexdigest()[:16] + f".{len(names)}"


def _parameter_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # a builtin
        return []
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def parameter_count(digest: str) -> int | None:
    """How many parameters the function of this fingerprint had. None for a fingerprint of release 0.1."""
    count = digest.partition(".")[2]
    return int(count) if count.isdecimal() else None


class _Hash:
    def __init__(self, root: Callable[..., Any], without: Mapping[str, Any]) -> None:
        self._package = (getattr(root, "__module__", None) or "").partition(".")[0]
        self._modules: dict[str, Module] = {}
        self._numbers: dict[Any, str] = {}
        self._waiting: list[Any] = []
        self._variables: dict[Variable, str] = {}
        self._written: list[Any] = []
        self._names: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._attributes: dict[str, str] = {}
        self._write((self._object(root, without),))
        for reference in self._waiting:
            self._write((self._definition(reference),))

    def _write(self, tree: tuple[Tree, ...]) -> None:
        write = self._written.append
        write("(")
        for part in tree:
            kind = type(part)
            if kind is tuple:
                self._write(part)
            elif kind is Name and part.role != "cuda":
                detail = part.detail.text if isinstance(part.detail, Constant) else self._variables.get(part.detail, "")
                self._names[part.role][part.text].append(detail)
                write(part._replace(detail=detail))
            elif kind is str or kind is Constant:
                write(part)
            elif kind is Variable:
                write(self._variables.setdefault(part, f"${len(self._variables)}"))
            elif kind is Library:
                write(part.token)
            else:
                if part not in self._numbers:
                    self._numbers[part] = f"@{len(self._numbers)}"
                    self._waiting.append(part)
                write(self._numbers[part])
        write(")")

    def tokens(self) -> list[str]:
        kernels = self._names["cuda kernel"]
        spelt = (
            part if type(part) is str
            else self._spell(part) if type(part) is Name
            else str(kernels.get(part.value, part.text))
            for part in self._written
        )  # fmt: skip
        return [token for token in spelt if token]

    def _spell(self, name: Name) -> str:
        """The text that a name adds to the hash. Its spelling counts only where other code relies on it."""
        role, text, detail = name

        def used_as(*roles: str) -> bool:
            return any(text in self._names[other] for other in roles)

        if role.endswith("parameter"):
            others = {"parameter": "key", "method parameter": "method keyword"}.get(role, "keyword")
            return f"{text}={detail}" if used_as("keyword", others) else ""
        if role == "key" and used_as("kernel parameter"):  # as in meta["BLOCK"]
            return str(self._names["kernel parameter"][text]) + text * used_as("parameter", "keyword")
        if role == "member" or role.endswith("attribute"):
            if text.startswith("_") and not text.endswith("__"):
                is_own = used_as("member", "new attribute")
            else:
                is_own = used_as("new attribute") and not used_as("member", "attribute")
            return self._attributes.setdefault(text, f".{len(self._attributes)}") if is_own else f".{text}"
        return ascii(text)

    def _definition(self, reference: Any) -> Tree:
        if isinstance(reference, Live):
            return self._object(reference.value, {})
        if isinstance(reference, Module):  # it is passed around, so any of its names may be used
            names = [] if is_plumbing(reference.name) else sorted(reference.source.definitions)
            return tuple((name, reference.lookup(name)) for name in names)
        if isinstance(reference, Name):
            tokens, kernels = cuda.normal_form(Path(reference.text))
            for kernel, token in kernels.items():
                self._names["cuda kernel"][kernel].append(token)
            return " ".join(tokens)
        found: Global = reference.function if isinstance(reference, Specialised) else reference
        normaliser = Normaliser(found.module)
        match found.statements:
            case [ast.FunctionDef() as node] if isinstance(reference, Specialised):
                is_launched = "jit" in decorators_of(node)
                return normaliser.run(normaliser.function, node, reference.constants, is_launched)
            case [ast.FunctionDef() as node]:
                return normaliser.run(normaliser.function, node)
            case [ast.ClassDef() as node] if is_plumbing(found.module.name):
                return normaliser.run(normaliser.visit, listed_by(node))
            case [ast.ClassDef() as node]:
                return normaliser.run(normaliser.cls, node)
            case statements:
                return normaliser.run(normaliser.block, statements)

    def _value(self, value: Any) -> Tree:
        if isinstance(value, _PLAIN):
            return ascii(value)
        return ("Tuple", *map(self._value, value)) if isinstance(value, tuple) else Live(value)

    def _object(self, value: Any, without: Mapping[str, Any]) -> Tree:
        """A live object: the function itself, or something that it closes over."""
        if isinstance(value, (*_PLAIN, tuple)):
            return self._value(value)
        if isinstance(value, functools.partial):
            keywords = tuple((Name("keyword", name), self._value(v)) for name, v in value.keywords.items())
            return "Partial", self._object(value.func, without), self._value(value.args), keywords
        if isinstance(value, types.MethodType):
            return "Method", self._object(value.__func__, without), Live(value.__self__)
        if isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, type):
            return "Method", value.__name__, Live(value.__self__)  # autograd's `apply`, from some version of torch on
        if isinstance(value, types.FunctionType) and not self._is_library(value.__globals__.get("__name__")):
            return self._function(value, without)
        if isinstance(value, property | functools.cached_property | classmethod):
            return self._object(next(filter(None, (getattr(value, n, None) for n in ("fget", "func", "__func__")))), {})
        if callable(value) and (inner := getattr(value, "__wrapped__", None) or getattr(value, "fn", None)):
            return self._object(inner, without)  # a decorated function, or a Triton kernel
        if isinstance(value, types.FunctionType) and hasattr(value, "passes"):
            return self._value(value.passes)  # what `differentiable` joined
        if not callable(value) or inspect.isroutine(value) or self._is_library(getattr(value, "__module__", None)):
            return str(getattr(value, "__name__", type(value).__name__))
        if not isinstance(value, type):
            state = getattr(value, "__dict__", {}).values()
            return "Instance", Live(type(value)), self._value(tuple(v for v in state if isinstance(v, _PLAIN)))
        members = [(n, m) for n, m in vars(value).items() if not n.startswith("__") or inspect.isfunction(m)]
        code = (types.FunctionType, staticmethod, classmethod, property, functools.cached_property, *_PLAIN, tuple)
        own = [(Name("member", name), self._value(member)) for name, member in members if isinstance(member, code)]
        return "Class", self._value(value.__bases__), *own

    def _is_library(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package == "popcorn":
            return is_plumbing(module or "")
        installed = "-packages" in (getattr(sys.modules.get(module or ""), "__file__", None) or "")
        foreign = package in ("torch", "triton") or package in sys.stdlib_module_names
        return foreign or (installed and package != self._package)

    def _function(self, fn: types.FunctionType, without: Mapping[str, Any]) -> Tree:
        code, closure = fn.__code__, {}
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            try:
                closure[name] = self._value(cell.cell_contents)
            except ValueError:  # not assigned yet
                closure[name] = "unassigned"
        defaults = [*zip(code.co_varnames[: code.co_argcount][::-1], (fn.__defaults__ or ())[::-1], strict=False)]
        defaults += (fn.__kwdefaults__ or {}).items()
        values = self._value(tuple(value for name, value in defaults if name not in without))
        name = getattr(fn.__globals__.get("__spec__"), "name", None) or fn.__globals__.get("__name__", "")
        module = Module.of(name, code.co_filename, self._modules)
        kind = ast.Lambda if code.co_name == "<lambda>" else ast.FunctionDef
        nodes = module.source.functions_at(code.co_firstlineno, kind)
        if not nodes:
            return self._bytecode(code, fn.__globals__), tuple(closure.values()), values
        normaliser = Normaliser(module, closure)
        constants = [(name, Constant(value)) for name, value in without.items()]
        return *(normaliser.run(normaliser.function, node, constants) for node in nodes), values

    def _bytecode(self, code: types.CodeType, scope: dict[str, Any]) -> Tree:
        """For code typed at a prompt, which has no source."""
        parts = (self._bytecode(c, scope) if isinstance(c, types.CodeType) else self._value(c) for c in code.co_consts)
        return code.co_code.hex(), *code.co_names, *parts, self._value(tuple(map(scope.get, code.co_names)))
