"""The `popcorn` command."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from popcorn._cli.common import UsageError
from popcorn._errors import one_line
from popcorn.bench._pool import WorkerError

_GROUPS = {
    "bench": "measure implementations, and look at and share the records",
    "loop": "improve a kernel: try an edit, then keep or revert it",
    "new": "start a backend package or a kernel",
}


def _parser() -> argparse.ArgumentParser:
    """Each module here that has an `add_to` adds its commands, under the `GROUP` that it names, if any."""
    parser = argparse.ArgumentParser(prog="popcorn", description="Fast PyTorch kernels, chosen by measurement.")
    groups = {"": parser.add_subparsers(required=True, metavar="COMMAND")}
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    for module in sorted((m for m in modules if hasattr(m, "add_to")), key=lambda m: getattr(m, "GROUP", "")):
        group = getattr(module, "GROUP", "")
        if group not in groups:
            parent = groups[""].add_parser(group, help=_GROUPS[group])
            groups[group] = parent.add_subparsers(required=True, metavar="COMMAND")
        module.add_to(groups[group])
    return parser


def _import(modules: Sequence[str]) -> None:
    sys.path.append(os.getcwd())
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UsageError(f"cannot import {module!r} ({one_line(error)}); give a name such as my_ops") from error


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 if something failed and 2 for a mistake in the command."""
    options = _parser().parse_args(argv)
    try:
        if options.modules:
            _import(options.modules)
        return options.run(options) or 0
    except BrokenPipeError:  # as in `popcorn list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UsageError, WorkerError, OSError) as error:
        print(f"popcorn: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("popcorn: interrupted; finished records are saved", file=sys.stderr)
        return 130
