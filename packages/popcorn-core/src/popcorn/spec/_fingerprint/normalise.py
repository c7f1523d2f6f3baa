"""Turns Python's syntax tree into the normal form: names resolved, constants folded and dead branches dropped."""

import ast
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from popcorn._runtime.tuning import tuned_settings
from popcorn.spec._fingerprint import tree
from popcorn.spec._fingerprint.modules import REGISTRATIONS, Global, Library, Module, attribute, bound_name
from popcorn.spec._fingerprint.tree import Constant, Name, Specialised, Tree, Variable, is_a

Function = ast.FunctionDef | ast.Lambda

# Decorators that leave a function's parameters as they are: for `f(...)`, and for `kernel[grid](...)`.
_CALLED_AS_WRITTEN = {"jit", "cache", "lru_cache", "no_grad", "contextmanager", *REGISTRATIONS}
_LAUNCHED_AS_WRITTEN = {"jit", "autotune", "heuristics"}
_FORWARD_KEYWORDS = {"dict", "partial", "checkpoint"}  # calls that may pass their keywords on to the author's functions
_IGNORED_FIELDS = {"ctx", "kind", "type_comment"}


def _last_name(node: Any) -> str:
    node = getattr(node, "func", node)
    return getattr(node, "attr", None) or getattr(node, "id", "")


def decorators_of(node: Function) -> set[str]:
    return set(map(_last_name, getattr(node, "decorator_list", ())))


def _parameters(node: Function) -> list[tuple[str, ast.arg, ast.expr | None]]:
    """The kind, node and default of each."""
    a = node.args
    ordinary = [*a.posonlyargs, *a.args]
    defaults = [*[None] * (len(ordinary) - len(a.defaults)), *a.defaults]
    return [
        *(("", arg, default) for arg, default in zip(ordinary, defaults, strict=True)),
        *(("keyword", arg, default) for arg, default in zip(a.kwonlyargs, a.kw_defaults, strict=True)),
        *((kind, arg, None) for kind, arg in (("*", a.vararg), ("**", a.kwarg)) if arg),
    ]


class _Scope:
    def __init__(self, node: ast.AST, parent: "_Scope | None", variables: Iterable[str] = ()) -> None:
        self.node, self.parent = node, parent
        self.names: dict[str, Tree] = {name: Variable() for name in variables}
        self.sought: set[str] = set()  # names that were taken for those of an outer scope
        self.outer: set[str] = set()  # declared global or nonlocal


class Normaliser:
    """For one definition. A method that is named after a class of `ast` handles those nodes."""

    def __init__(self, module: Module, closure: Mapping[str, Tree] | None = None) -> None:
        self.module, self._closure = module, closure or {}
        self._scope: _Scope | None = None
        self._variables: defaultdict[ast.AST, set[str]] = defaultdict(set)
        self._guessed_wrong = False

    def run(self, convert: Callable[..., Tree], *arguments: Any) -> Tree:
        """Calls `convert` until its guesses hold: names count as constants or globals until live code assigns them."""
        while True:
            self._guessed_wrong = False
            result = convert(*arguments)
            if not self._guessed_wrong:
                return result

    def _enter(self, node: ast.AST) -> _Scope:
        self._scope = _Scope(node, self._scope, self._variables[node])
        return self._scope

    def _lookup(self, name: str) -> Tree:
        scope = self._scope
        while scope:
            if name in scope.names and (scope is self._scope or not isinstance(scope.node, ast.ClassDef)):
                return scope.names[name]
            scope.sought.add(name)
            scope = scope.parent
        return self._closure[name] if name in self._closure else self.module.lookup(name)

    def _target(self, name: str, fixed: Tree = None, scope: _Scope | None = None) -> Tree:
        """What an assignment to `name` writes to. None if the name can stand for the value `fixed` throughout."""
        scope = scope or self._scope
        if scope and name in scope.outer:
            scope, fixed = scope.parent, None
            while scope and name not in scope.names:
                scope = scope.parent
        if scope is None:
            return self._closure[name] if name in self._closure else self.module.lookup(name)
        if isinstance(scope.node, ast.ClassDef):
            return scope.names.setdefault(name, Name("member", name))
        known = scope.names.get(name)
        if isinstance(known, Variable):
            return known
        if fixed is not None and (known == fixed or (known is None and name not in scope.sought)):
            scope.names[name] = fixed
            return None
        if known is not None or name in scope.sought:
            self._variables[scope.node].add(name)
            self._guessed_wrong = True
        scope.names[name] = variable = Variable()
        return variable

    def _bind(self, name: str, value: Tree, is_fixed: bool) -> list[Tree]:
        target = self._target(name, value if is_fixed else None)
        return [] if target is None or target is value else [("Assign", target, value)]

    def visit(self, node: Any) -> Tree:
        kind = type(node).__name__
        if method := getattr(self, kind, None):
            return method(node)
        if isinstance(node, list):
            return self.block(node) if node and isinstance(node[0], ast.stmt) else tuple(map(self.visit, node))
        if not isinstance(node, ast.AST):
            return ascii(node)
        fields = (getattr(node, name, None) for name in node._fields if name not in _IGNORED_FIELDS)
        return kind, *map(self.visit, fields)

    def block(self, statements: Iterable[ast.stmt]) -> Tree:
        return tuple(tree.without_temporaries(self._live(statements)))

    def _live(self, statements: Iterable[ast.stmt]) -> list[Tree]:
        """Normalised statements, up to the first that leaves the block. A visitor may return a list of them."""
        live: list[Tree] = []
        for statement in statements:
            result = self.visit(statement)
            live += result if isinstance(result, list) else [result]
            if live and is_a(live[-1], "Return", "Raise", "Continue", "Break"):
                break
        return live

    def _condition(self, node: ast.expr) -> Tree:
        if isinstance(node, ast.BoolOp):
            return tree.joined(type(node.op).__name__, [*map(self._condition, node.values)], as_condition=True)
        return self.visit(node)

    def _key(self, node: ast.expr | None) -> Tree:
        key = self.visit(node)
        return Name("key", key.value) if isinstance(key, Constant) and isinstance(key.value, str) else key

    # Definitions

    def function(self, node: Function, constants: Iterable[tuple[str, Constant]] = (), named: bool = True) -> Tree:
        """`named` says that a caller which was not matched to the parameters may pass them by keyword."""
        fixed, kinds = dict(constants), decorators_of(node)
        decorators = [self.visit(d) for d in getattr(node, "decorator_list", ()) if not self._registers(d)]
        if "tunable" in kinds and isinstance(node, ast.FunctionDef):
            decorators.append(repr(tuned_settings(self.module.name, node.name)))
        is_method = self._scope is not None and isinstance(self._scope.node, ast.ClassDef)
        is_kernel = "jit" in kinds or (bool(decorators) and "kernel" in kinds)  # whose compiler reads annotations
        parameters = [
            (arg.arg, kind, self.visit(default), self._annotation(arg.annotation, is_kernel))
            for kind, arg, default in _parameters(node)
        ]
        scope, prologue = self._enter(node), []
        signature: list[Tree] = []
        for name, kind, *rest in parameters:
            if name in fixed:
                prologue += self._bind(name, Constant(fixed[name].value, is_argument=True), is_fixed=True)
            else:
                variable = scope.names[name] = Variable()
                variable.is_self = is_method and not signature
                signature.append((variable, kind, *rest))
            if named and kind not in ("*", "**") and (is_kernel or name not in fixed):
                role = "kernel parameter" if is_kernel else "method parameter" if is_method else "parameter"
                signature.append(Name(role, name, scope.names[name]))
        if is_kernel:
            decorators = [_naming_parameters(decorator, scope.names) for decorator in decorators]
        body = self.block(node.body) if isinstance(node.body, list) else (("Return", self.visit(node.body)),)
        self._scope = scope.parent
        return "Function", tuple(signature), tuple(decorators), (*prologue, *body)

    def _registers(self, decorator: ast.expr) -> bool:
        if (name := _last_name(decorator)) != "kernel":
            return name in REGISTRATIONS
        found = self.visit(getattr(decorator, "func", decorator))  # by origin, as other libraries have a `kernel` too
        return isinstance(found, Library) and found.path in ("popcorn.kernel", "kernel")

    def _annotation(self, node: ast.expr | None, always: bool = False) -> Tree:
        return self.visit(node) if node and (always or _last_name(node) == "constexpr") else ""

    def cls(self, node: ast.ClassDef) -> Tree:
        header = self.visit(node.bases), self.visit(node.keywords), self.visit(node.decorator_list)
        scope = self._enter(node)
        body = self.block(node.body)
        self._scope = scope.parent
        return "Class", *header, body

    def FunctionDef(self, node: ast.FunctionDef) -> Tree:
        return "Define", self._target(node.name), self.function(node)

    def ClassDef(self, node: ast.ClassDef) -> Tree:
        return "Define", self._target(node.name), self.cls(node)

    def Lambda(self, node: ast.Lambda) -> Tree:
        return self.function(node)

    # Statements

    def Import(self, node: ast.Import | ast.ImportFrom) -> Tree:
        return [s for a in node.names for s in self._bind(bound_name(a), self.module.imported(node, a), is_fixed=True)]

    ImportFrom = Import

    def Global(self, node: ast.Global | ast.Nonlocal) -> Tree:
        if self._scope:
            self._scope.outer.update(node.names)
        return []

    Nonlocal = Global

    def Pass(self, node: ast.Pass) -> Tree:
        return []

    def Expr(self, node: ast.Expr) -> Tree:
        return [] if isinstance(node.value, ast.Constant) else ("Expr", self.visit(node.value))

    def Assign(self, node: ast.Assign) -> Tree:
        value = self.visit(node.value)
        if len(node.targets) == 1 and isinstance(target := node.targets[0], ast.Name):
            return self._bind(target.id, value, tree.is_flag(value) or getattr(value, "is_argument", False))
        return "Assign", self.visit(node.targets), value

    def AnnAssign(self, node: ast.AnnAssign) -> Tree:
        is_field = self._scope is not None and isinstance(self._scope.node, ast.ClassDef)
        annotation = self._annotation(node.annotation)
        if is_field or (annotation and not tree.is_flag(self.visit(node.value))):
            return "Declare", self.visit(node.value), self.visit(node.target), annotation
        return self.Assign(ast.Assign([node.target], node.value)) if node.value else []

    def AugAssign(self, node: ast.AugAssign) -> Tree:
        how, value = type(node.op).__name__, self.visit(node.value)
        return [] if tree.is_neutral(how, value) else ("Update", how, self.visit(node.target), value)

    def If(self, node: ast.If) -> Tree:
        test = self._condition(node.test)
        if isinstance(test, Constant):
            return self._live(node.body if test.value else node.orelse)
        return "If", test, self.block(node.body), self.block(node.orelse)

    def Assert(self, node: ast.Assert) -> Tree:
        test = self._condition(node.test)
        return [] if isinstance(test, Constant) and test.value else ("Assert", test)

    def Raise(self, node: ast.Raise) -> Tree:
        """Keeps the exception's type and drops its message, so that rewording an error stales nothing."""
        return "Raise", self.visit(getattr(node.exc, "func", node.exc))

    def ExceptHandler(self, node: ast.ExceptHandler) -> Tree:
        return "Except", self.visit(node.type), self._target(node.name) if node.name else "", self.block(node.body)

    def MatchAs(self, node: Any) -> Tree:
        pattern = self.visit(getattr(node, "pattern", "*"))
        return "Capture", pattern, self._target(node.name) if node.name else ""

    MatchStar = MatchAs

    # Expressions

    def Name(self, node: ast.Name) -> Tree:
        return self._lookup(node.id) if isinstance(node.ctx, ast.Load) else self._target(node.id)

    def Constant(self, node: ast.Constant) -> Tree:
        if isinstance(node.value, str) and node.value.endswith(".cu"):
            path = os.path.join(os.path.dirname(self.module.file), node.value)
            if os.path.isfile(path):
                return Name("cuda", path)
        return Constant(node.value)

    def JoinedStr(self, node: ast.JoinedStr) -> Tree:
        """Python versions differ in where they put empty strings."""
        return "Format", *(self.visit(part) for part in node.values if getattr(part, "value", None) != "")

    def Attribute(self, node: ast.Attribute) -> Tree:
        owner, is_read = self.visit(node.value), isinstance(node.ctx, ast.Load)
        if found := attribute(owner, node.attr):
            return found
        role = ("own attribute" if is_read else "new attribute") if getattr(owner, "is_self", False) else "attribute"
        return "Attribute", owner, Name(role, node.attr)

    def Subscript(self, node: ast.Subscript) -> Tree:
        return "Subscript", self.visit(node.value), self._key(node.slice)

    def Dict(self, node: ast.Dict) -> Tree:
        return "Dict", *((self._key(key), self.visit(value)) for key, value in zip(node.keys, node.values, strict=True))

    def UnaryOp(self, node: ast.UnaryOp) -> Tree:
        is_not = isinstance(node.op, ast.Not)
        operand = self._condition(node.operand) if is_not else self.visit(node.operand)
        if is_not and isinstance(operand, Constant):
            return Constant(not operand.value)
        if isinstance(node.op, ast.USub) and tree.is_number(operand):
            return Constant(-operand.value)
        return type(node.op).__name__, operand

    def BinOp(self, node: ast.BinOp) -> Tree:
        how, left, right = type(node.op).__name__, self.visit(node.left), self.visit(node.right)
        if tree.is_neutral(how, right) and not isinstance(left, Constant):
            return left
        if how in ("Add", "Mult") and tree.is_neutral(how, left) and not isinstance(right, Constant):
            return right
        return how, left, right

    def BoolOp(self, node: ast.BoolOp) -> Tree:
        return tree.joined(type(node.op).__name__, [*map(self.visit, node.values)], as_condition=False)

    def Compare(self, node: ast.Compare) -> Tree:
        operands = self.visit([node.left, *node.comparators])
        if len(operands) == 2:
            return tree.compared(type(node.ops[0]).__name__, *operands)
        return "Compare", self.visit(node.ops), operands

    def IfExp(self, node: ast.IfExp) -> Tree:
        test = self._condition(node.test)
        if isinstance(test, Constant):
            return self.visit(node.body if test.value else node.orelse)
        return "IfExp", test, self.visit(node.body), self.visit(node.orelse)

    def NamedExpr(self, node: ast.NamedExpr) -> Tree:
        scope = self._scope
        while scope and hasattr(scope.node, "generators"):
            scope = scope.parent
        return "Walrus", self.visit(node.value), self._target(node.target.id, scope=scope)

    def ListComp(self, node: Any) -> Tree:
        first, scope = self.visit(node.generators[0].iter), self._enter(node)
        loops = [
            (self.visit(loop.target), self.visit(loop.iter) if index else first, self.visit(loop.ifs))
            for index, loop in enumerate(node.generators)
        ]
        element = self.visit([node.key, node.value] if isinstance(node, ast.DictComp) else node.elt)
        self._scope = scope.parent
        return "Comprehension", type(node).__name__, *loops, element

    SetComp = DictComp = GeneratorExp = ListComp

    def Call(self, node: ast.Call) -> Tree:
        callee, arguments = self.visit(node.func), self.visit(node.args)
        keywords = [(keyword.arg or "**", self.visit(keyword.value)) for keyword in node.keywords]
        if isinstance(callee, Library):
            number = arguments[0] if callee in tree.CONVERSIONS and len(arguments) == 1 else None
            if number and (tree.is_neutral("Add", number) or tree.is_neutral("Mult", number)):
                return Constant(tree.CONVERSIONS[callee](number.value), is_argument=True)
            passes_on = _last_name(node) in _FORWARD_KEYWORDS or any(isinstance(a, Global) for a in arguments)
            role = "keyword" if passes_on else "library keyword"
        elif matched := self._matched(callee, arguments, keywords):
            return matched
        else:
            role = "method keyword" if is_a(callee, "Attribute") else "keyword"
        return "Call", callee, arguments, tuple((Name(role, name), value) for name, value in keywords)

    def _matched(self, callee: Tree, arguments: Tree, keywords: list[tuple[str, Tree]]) -> Tree:
        """A call of a known function or a launch of a known kernel, with its arguments in the parameters' order."""
        function, grid = callee[1:] if is_a(callee, "Subscript") else (callee, None)
        if not isinstance(function, Global) or len(function.statements) > 1:
            return None
        node, allowed = function.statements[0], _CALLED_AS_WRITTEN if grid is None else _LAUNCHED_AS_WRITTEN
        if not isinstance(node, ast.FunctionDef) or not decorators_of(node) <= allowed:
            return None
        parameters, given = _parameters(node), dict(keywords)
        names = [arg.arg for kind, arg, _ in parameters if kind in ("", "keyword")]
        if "**" in given or any(is_a(argument, "Starred") for argument in arguments):
            labelled = [(str(names.index(k)) if k in names else Name("keyword", k), v) for k, v in keywords]
            return "Call", callee, arguments, tuple(labelled)
        ordinary = len(node.args.posonlyargs) + len(node.args.args)
        given.update(zip(names[:ordinary], arguments, strict=False))
        constants, passed = [], []
        for _, arg, default in parameters[: len(names)]:
            value = given.pop(arg.arg, None) or (_literal(default) if default else None) or "default"
            is_compiled_in = grid is None or _last_name(arg.annotation) == "constexpr" or value == Constant(None)
            if isinstance(value, Constant) and is_compiled_in:
                constants.append((arg.arg, value))
            else:
                passed.append(value)
        options = tuple((Name("keyword", name), value) for name, value in given.items())
        target = Specialised(function, tuple(constants))
        return "Call", target, "" if grid is None else grid, (*passed, *arguments[ordinary:]), options


def _literal(node: ast.expr) -> Constant | None:
    match node:
        case ast.Constant(value):
            return Constant(value)
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value) | float(value))):
            return Constant(-value)
    return None


def _naming_parameters(decorator: Tree, parameters: Mapping[str, Tree]) -> Tree:
    """A kernel's decorators name its parameters in strings, as in `do_not_specialize=["rows"]`."""
    if type(decorator) is tuple:
        return tuple(_naming_parameters(part, parameters) for part in decorator)
    text = decorator.text if isinstance(decorator, Name) and decorator.role == "key" else getattr(decorator, "value", 0)
    return parameters.get(text, decorator) if isinstance(text, str) else decorator
