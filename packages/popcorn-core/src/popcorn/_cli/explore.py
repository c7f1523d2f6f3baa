"""`popcorn explore`."""

import argparse
import os
import sys
import webbrowser
from pathlib import Path
from typing import Any

from tqdm import tqdm

from popcorn._cli.common import command, find_ops, print_json, require_writable_file
from popcorn._config import current_policy
from popcorn._explorer.packing import pack_known
from popcorn._explorer.page import has_only_core, page


def add_to(commands: Any) -> None:
    parser = command(commands, "explore", explore)
    parser.add_argument("ops", nargs="*", metavar="OP", help="all of them by default")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the page here instead of opening it")


def explore(options: argparse.Namespace) -> None:
    """Open the Kernel Explorer: charts of who is fastest where, and of what failed or is unmeasured.

    It is one HTML file that holds the shipped and local records, and works offline.
    """
    names = [op.__name__ for op in find_ops(options.ops)]
    path = (options.out or current_policy().cache_dir / "explorer.html").absolute()
    require_writable_file(path)  # before the work, which can take a minute
    ops = list(tqdm(pack_known(names), "reading records", len(names), unit="op", leave=False, disable=None))
    path.write_text(page(ops, options.modules), "utf-8")
    opened = not options.out and _has_screen() and webbrowser.open(path.as_uri())
    if options.json:
        print_json({"page": str(path), "ops": len(names), "opened": opened})
    else:
        print(f"Opened {path}." if opened else f"Wrote {path}. Open it in a browser, on this machine or any other.")
        if has_only_core():
            print("It leaves out other libraries' kernels until you install their packages; see docs/backends.md.")


def _has_screen() -> bool:
    """Without one, as over SSH, `webbrowser` would start a text browser, which cannot run the page."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
