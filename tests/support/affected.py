"""`pytest --affected [REVISION]`: only the tests that depend on what has changed since the revision.

A file depends on the modules and files that it imports or names. Every test imports every op, so a change to an op's
reference, kernels or records is followed by the op's name instead.
"""

import ast
import contextlib
import re
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pytest

ROOT = Path(__file__).parents[2]
_SETTINGS = re.compile(r"(.*/)?pyproject\.toml|uv\.lock")
_OP_CODE = re.compile(r"packages/(popcorn-core/src/popcorn/(_ops|impls|records)|(?!popcorn-core)[^/]+/src)/")
_CALLS_OPS = re.compile(r"(?!packages/)|packages/popcorn-core/src/popcorn/(_models|nn)/")
_EVERY_OP = re.compile(r"\b(KERNELS|SPECS|IMPLEMENTATIONS|BACKENDS|_implementations)\b(?!\[)")
_READS_SOURCE = re.compile(r"""glob\("[^"]*\*\.py"\)""")
_TYPES_ONLY = re.compile(r"^if TYPE_CHECKING:\n(?:(?: .*)?\n)+", re.MULTILINE)
_CODE = (".py", ".cu", ".cuh", ".h")


def _imports(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def _module_name(path):
    parts = PurePosixPath(re.sub(r"^(packages/[^/]+/src|tests)/", "", path)).with_suffix("").parts
    return ".".join(part for part in parts if part != "__init__")


@dataclass(eq=False)
class Affected:
    """A pytest plugin. A test is about an op if its parameters name the op."""

    ops: set
    touched: set  # the ops that changed
    whole: set  # files that depend on a change
    calling: set  # files that call those ops, whose tests run unless they are about other ops
    listing: set  # files whose helpers go over all ops, whose tests run if they are about those ops

    def keeps(self, test_id):
        path, _, name = test_id.partition("::")
        about = self.ops & set(re.findall(r"\w+", name.partition("[")[2]))
        return path in self.whole or bool(about & self.touched if about else path in self.calling)

    def pytest_ignore_collect(self, collection_path):
        if collection_path.match("test_*.py") and collection_path.is_relative_to(ROOT):
            return collection_path.relative_to(ROOT).as_posix() not in self.whole | self.calling | self.listing or None
        return None

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if not self.keeps(item.nodeid)])
        items[:] = [item for item in items if self.keeps(item.nodeid)]

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK


class Graph:
    """`texts` has the code of each file, and `paths` are all files, including those that were deleted."""

    def __init__(self, texts, paths):
        self.texts, self.paths, self.users = texts, paths, defaultdict(set)
        modules = {_module_name(path): path for path in paths if path.endswith(".py")}
        lazy = _TYPES_ONLY.search(texts.get(modules.get("popcorn"), ""))
        for name in _imports(lazy[0]) if lazy else ():
            modules.setdefault(f"popcorn.{name.rpartition('.')[2]}", modules.get(name.rpartition(".")[0]))
        for path, text in texts.items():
            for used in self._uses(path, _TYPES_ONLY.sub("", text), modules):
                self.users[used].add(path)

    def _uses(self, path, text, modules):
        names, folder = set(re.findall(r"\b\w+(?:\.\w+)+", text)), path.rpartition("/")[0]
        with contextlib.suppress(SyntaxError):  # its own tests will report it
            imported = set(_imports(text) if path.endswith(".py") else ())
            names = names - {name.rpartition(".")[0] for name in imported} | imported  # `from package import module`
        names |= {f"{folder}.{name}" for name in names if not path.startswith("packages/")}  # a script's neighbours
        for name in names:
            while name and name not in modules:
                name = name.rpartition(".")[0]
            if name != folder:
                yield modules.get(name)
        if "iter_modules" in text:
            yield from (other for other in modules.values() if other and other.startswith(f"{folder}/"))
        if path.startswith("tests/"):
            yield from (f"{parent}/conftest.py" for parent in PurePosixPath(path).parents)
            for scripts in re.findall(r'"(benchmarks|examples)[/"]', text):
                yield from (other for other in self.paths if other.startswith(f"{scripts}/"))
            yield from (f"tools/{name}" for name in names if name.endswith(".py"))

    def _naming(self, path):
        """The files that read a file which is not Python: those that name it, or else its nearest named folder."""
        file = PurePosixPath(path)
        name = "*.md" if file.suffix == ".md" else file.name if file.suffix else path
        for word in [name, *(f'"{parent.name}"' for parent in file.parents[:2] if parent.name)]:
            if found := {other for other, text in self.texts.items() if word in text}:
                return found
        return {f"{parent}/__init__.py" for parent in file.parents if "/src/" in str(parent)} & self.paths

    def _start(self, path):
        if path.endswith("/__init__.py"):  # it runs before every module of its package
            return {other for other in self.paths if other.startswith(path.removesuffix("__init__.py"))}
        return {path} if path.endswith(".py") else {path, *self._naming(path)}

    def _reach(self, paths, allowed=lambda path: True):
        found, waiting = set(paths), list(paths)
        for path in waiting:
            users = self.users[path] if path.endswith(".py") else self._naming(path) if path.endswith(_CODE) else ()
            waiting += (new := {user for user in users if allowed(user)} - found)
            found |= new
        return found

    def affected(self, changed, ops):
        if any(map(_SETTINGS.fullmatch, changed)):
            return Affected(ops, set(), self.paths, set(), set())
        whole, touched = set(), set()
        for path in changed:
            start, own = self._start(path), set()
            if _OP_CODE.match(path):
                code = {path} if "/records/" in path else self._reach(start, _OP_CODE.match)
                defined = (re.findall(r"^def (\w+)", self.texts.get(file, ""), re.MULTILINE) for file in code)
                declared = re.findall(r'"(\w+)"', self.texts.get(path, ""))
                if own := ops & {*path.split("/"), *declared}.union(*defined):
                    start = {user for file in code for user in self.users[file] if _CALLS_OPS.match(user)}
            whole |= self._reach(start)
            touched |= own
        if any(re.match(r"packages/.*\.py$", path) for path in changed):
            whole |= {path for path, text in self.texts.items() if _READS_SOURCE.search(text)}
        callers = {path: text for path, text in self.texts.items() if touched and _CALLS_OPS.match(path)}
        callers.pop("tests/conftest.py", None)
        listing = {path for path, text in callers.items() if path.startswith("tests/") and _EVERY_OP.search(text)}
        naming = {path for path, text in callers.items() if touched & set(re.findall(r"\w+", text))}
        return Affected(ops, touched, whole, listing | self._reach(naming, _CALLS_OPS.match), self._reach(listing))


def _git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise pytest.UsageError(f"--affected: {done.stderr.strip()}; give a revision, as in --affected=HEAD~1")
    return set(filter(None, done.stdout.split("\0")))


def checkout(deleted=frozenset()):
    paths = deleted | _git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    files = {path: ROOT / path for path in paths if path.endswith(_CODE) and ROOT / path != Path(__file__)}
    return Graph({path: file.read_text("utf-8") for path, file in files.items() if file.is_file()}, paths)


def since(revision, ops):
    changed = _git("diff", "-z", "--name-only", "--no-renames", "--merge-base", revision)
    changed |= _git("ls-files", "-z", "--others", "--exclude-standard")
    return checkout(changed).affected(changed, set(ops))
