"""What the commands share: options, lookups and output."""

import argparse
import contextlib
import json
import math
import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch

from popcorn._registry import load_failure, unavailable, why_not_among
from popcorn._text import table
from popcorn.bench._devices import resolve_device
from popcorn.kernels._op import KERNELS, Op


class UsageError(Exception):
    """A mistake in the command; the message says how to mend it."""


def command(commands: Any, name: str, run: Callable[[argparse.Namespace], int | None]) -> argparse.ArgumentParser:
    """Add a command, described by the docstring of `run`."""
    summary = (run.__doc__ or "").partition("\n")[0]
    parser = commands.add_parser(name, help=summary[:1].lower() + summary[1:].rstrip("."), description=run.__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that defines your own ops or implementations",
    )
    parser.set_defaults(run=run)
    return parser


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        with contextlib.suppress(ValueError):
            if 0 < (value := kind(text)) < math.inf:
                return value
        raise argparse.ArgumentTypeError(f"must be a {'whole ' * (kind is int)}number above 0, got {text!r}")

    return positive_number


def find_ops(names: Sequence[str]) -> list[Op[Any]]:
    """The named ops, or all of them."""
    try:
        return [KERNELS[name] for name in dict.fromkeys(names or KERNELS)]
    except KeyError as error:
        raise UsageError(f"{error} (an op of your own needs --import MODULE)") from None


def check_backends(names: Sequence[str], ops: Sequence[Op[Any]]) -> None:
    known = {name for op in ops for i in op._router.implementations().values() for name in (i.name, i.backend.name)}
    for name in names:
        if name not in known:
            what = ops[0].__name__ if len(ops) == 1 else "these ops"
            raise UsageError(why_not_among(name, known, what, f"backend for {what}" if len(ops) == 1 else "backend"))


def require_usable(ops: Sequence[Op[Any]], backends: Sequence[str], kind: str) -> None:
    check_backends(backends, ops)
    for name in backends:
        named = [
            (op, i) for op in ops for i in op._router.implementations().values() if name in (i.name, i.backend.name)
        ]
        reasons = [unavailable(impl.backend, kind) or load_failure(op._spec, impl) for op, impl in named]
        if all(reasons):
            raise UsageError(f"{name} {reasons[0]}")


def find_device(name: str | None) -> torch.device:
    try:
        return resolve_device(name)
    except ValueError as error:
        raise UsageError(str(error)) from None


def require_writable_file(path: Path) -> None:
    """For an `--out` that is written after long work. A file that is there stays as it is."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not os.path.lexists(path)
        path.open("a").close()
        if is_new:
            path.unlink()
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror}); name another file with --out") from None


def import_options(modules: Sequence[str]) -> str:
    """What a suggested command must end with to know the same ops."""
    return "".join(f" --import {shlex.quote(module)}" for module in modules)


def discard(stream: TextIO) -> None:
    """Points a broken stream at /dev/null. Python would otherwise fail to flush it, and exit with status 120."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def warn(text: str) -> None:
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_rows(rows: Sequence[Mapping[str, Any]], **formats: Callable[[Any], str]) -> None:
    """A table of the rows. A column's unit suffix is left to its format."""
    heading = [name.removesuffix("_ms").removesuffix("_bytes").replace("_", " ") for name in rows[0]]
    print(table([heading, *([formats.get(name, str)(value) for name, value in row.items()] for row in rows)]))
