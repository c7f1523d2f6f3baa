"""The `popcorn` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from popcorn._cli import demo, inventory, measure, new, records
from popcorn._cli.common import UsageError
from popcorn._errors import one_line
from popcorn.bench._pool import WorkerError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="popcorn", description="Fast PyTorch kernels, chosen by measurement.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo.add_to(commands)
    inventory.add_to(commands)
    bench = commands.add_parser("bench", help="measure implementations and look at the records")
    bench_commands = bench.add_subparsers(required=True, metavar="COMMAND")
    measure.add_to(bench_commands)
    records.add_to(bench_commands)
    new.add_to(commands.add_parser("new", help="start a package").add_subparsers(required=True, metavar="WHAT"))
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
