"""The `popcorn` command."""

import argparse
import difflib
import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from popcorn._cli.common import UsageError, discard, warn
from popcorn.bench._workers.pool import WorkerError

_GROUPS = {
    "bench": "measure implementations, and look at and share the records",
    "loop": "improve a kernel: try an edit, then keep or revert it",
    "new": "start a backend package or a kernel",
}
_WHERE = "the module must be installed, in this folder or on PYTHONPATH"


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors list the valid options or commands."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses unknown options here. argparse leaves that to the top parser, which cannot list this command's."""
        options, rest = super().parse_known_args(args, namespace)
        if rest:
            near = difflib.get_close_matches(rest[0].partition("=")[0], self._option_string_actions, n=1, cutoff=0.75)
            self.error(f"unrecognized arguments: {' '.join(rest)}" + (f"; did you mean {near[0]}?" if near else ""))
        return options, rest

    def error(self, message: str) -> NoReturn:
        """A group's usage line doesn't name its commands, so it shows its whole help."""
        shown = f"{self.format_help()}\n" if self._subparsers else self.format_usage()
        self.exit(2, f"{shown}{self.prog}: error: {message}\n")


def _parser() -> argparse.ArgumentParser:
    """Each module here that has an `add_to` adds its commands, under the `GROUP` that it names, if any."""
    parser = _Parser(prog="popcorn", description="Fast PyTorch kernels, chosen by measurement.")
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
        if not module or module.startswith(".") or module.endswith(".py") or os.sep in module:
            name = Path(module).stem or "my_ops"
            raise UsageError(f"--import takes a module's name, such as {name}, got {module!r}; {_WHERE}")
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            # Any other fault is in the user's own code, where a traceback helps most.
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            raise UsageError(f"cannot import {module!r} ({error}); {_WHERE}") from None


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 if something failed and 2 for a mistake in the command.

    Scripts discard an edit when a loop command returns 1, so there 1 is only ever a verdict, and every error is 2.
    """
    argv = sys.argv[1:] if argv is None else argv
    is_loop, options = list(argv[:1]) == ["loop"], None
    try:
        options = _parser().parse_args(argv)
        if options.modules:
            _import(options.modules)
        return options.run(options) or 0
    except BrokenPipeError:  # as in `popcorn list | head`
        discard(sys.stdout)
        return 2 if is_loop else 0
    except (UsageError, WorkerError, OSError) as error:
        warn(f"popcorn: {error}")
        return 2 if is_loop or isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        warn("popcorn: interrupted; finished records are saved")
        return 130
    except BaseException as error:  # including sys.exit() in an imported module
        if not is_loop or (options is None and isinstance(error, SystemExit)):
            raise
        warn(traceback.format_exc().rstrip())
        return 2
