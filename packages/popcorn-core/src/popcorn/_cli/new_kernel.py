"""`popcorn new kernel`."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from popcorn._cli._backend_template import function_stub
from popcorn._cli.common import command, find_ops, import_options, print_json
from popcorn._cli.new import write_new

GROUP = "new"

_FOLDER = Path("impls")
_HEAD = '''\
"""A candidate for `{op}`. After each edit, `popcorn loop try {op}` says whether to keep it.

It must match the reference, take any strides, and leave its inputs and the upstream gradient as they were.
Remove an optional parameter that it doesn't support, and it gets only the calls that leave it out.
`popcorn.plugin.differentiable` joins a forward and a backward function that launch your kernels.
"""

from torch import Tensor

import popcorn
from popcorn.plugin import Rule

# The calls that it cannot take, such as Rule("takes no float32", lambda dtype: dtype.itemsize == 2)
LIMITS: list[Rule] = []
'''


def add_to(commands: Any) -> None:
    parser = command(commands, "kernel", kernel)
    parser.add_argument("op", metavar="OP")
    parser.add_argument("--dir", type=Path, default=_FOLDER, metavar="DIR", help="./impls by default")


def kernel(options: argparse.Namespace) -> None:
    """Start a candidate kernel for `popcorn loop`.

    It has the op's signature and calls the reference, so it passes at once and sets the baseline.
    """
    (op,) = find_ops([options.op])
    name = op.__name__
    (path,) = write_new(options.dir, {f"{name}_tl.py": _HEAD.format(op=name) + function_stub(op._spec)})
    if options.json:
        return print_json({"op": name, "files": [str(path)]})
    words = [name, *["--candidate", str(path)] * (options.dir != _FOLDER)]
    step = f"popcorn loop try {shlex.join(words)}{import_options(options.modules)} --tag baseline"
    return print(f"Wrote {path}\nNext:\n  {step}")
