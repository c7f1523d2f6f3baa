"""Takes single definitions out of the files in `unsloth/kernels`.

`import unsloth` patches torch, Triton and transformers. Even its kernel files, imported alone, register operators,
change the compiler's cache key and wrap `accelerate`. So a file is never run whole: only the top-level statements
that a definition depends on are, in a module that `sys.modules` doesn't list.
"""

import ast
import functools
import importlib.util
import threading
import types
from pathlib import Path
from typing import Any

import torch

_LOCK = threading.RLock()  # a backward pass asks from a thread of its own
_HARMLESS = {"functools", "hashlib", "os", "torch", "triton", "typing", "warnings"}
_IMPORTED_WHOLE = {"indexing", "triton_launch"}  # they only define things, partly inside `try`


def _platform() -> dict[str, Any]:
    """Stand-ins for the accelerator-specific names of Unsloth's `utils.py`, which would import the rest of Unsloth."""
    import triton.language as tl
    from triton.language.extra import libdevice

    return {
        "torch_gpu_device": lambda device: torch.cuda.device(-1 if device.index is None else device.index),
        "is_cdna": lambda: bool(torch.version.hip) and torch.cuda.get_device_properties().warp_size == 64,
        "triton_tanh": libdevice.tanh,
        "triton_cast": tl.cast,
    }


class _File:
    def __init__(self, stem: str) -> None:
        spec = importlib.util.find_spec("unsloth")
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError("No module named 'unsloth'", name="unsloth")
        self.path = Path(spec.origin).parent / "kernels" / f"{stem}.py"
        self.module = types.ModuleType(f"unsloth.kernels.{stem}")
        self._statements = ast.parse(self.path.read_bytes(), self.path).body
        if stem == "utils":
            vars(self.module).update(_platform())
        elif stem in _IMPORTED_WHOLE:
            self._run(self._statements)

    def define(self, name: str) -> Any:
        needed, wanted = set(), [name]
        while wanted:
            if (current := wanted.pop()) in vars(self.module):
                continue
            for statement in self._statements:
                if isinstance(statement, ast.Import | ast.ImportFrom):
                    self._import(statement, current)
                elif statement not in needed and current in _defined_by(statement):
                    needed.add(statement)
                    wanted += [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)]
        self._run([statement for statement in self._statements if statement in needed])
        return getattr(self.module, name)

    def _import(self, statement: ast.Import | ast.ImportFrom, name: str) -> None:
        for alias in statement.names:
            if name != (alias.asname or alias.name):
                continue
            source = getattr(statement, "module", None) or alias.name
            if (level := getattr(statement, "level", 0)) == 1:
                sibling = _file(source)
                setattr(self.module, name, sibling.module if source == alias.name else sibling.define(alias.name))
            elif level == 0 and source.partition(".")[0] in _HARMLESS:
                self._run([statement])
            else:
                raise ImportError(f"{self.path} needs {name} from {source}, which may change the process on import")

    def _run(self, statements: list[ast.stmt]) -> None:
        exec(compile(ast.Module(statements, []), self.path, "exec"), vars(self.module))


def _defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return [target.id for target in targets if isinstance(target, ast.Name)]
    return []


_file = functools.cache(_File)


@functools.cache
def unsloth(stem: str, name: str) -> Any:
    """`name` as `unsloth/kernels/<stem>.py` defines it."""
    with _LOCK:
        return _file(stem).define(name)
