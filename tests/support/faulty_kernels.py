"""An op whose implementations go wrong in every way that a worker has to outlive. Workers import it too."""

import os
import signal
import time

from torch import Tensor

import popcorn
from popcorn.spec import Float, Rule


@popcorn.kernel(shapes=[{"rows": (2, 50), "hidden": 8}])
def double(x: Float[Tensor, "... hidden"]) -> Tensor:
    """Twice x."""
    return 2 * x


@double.register("crashes")
def crashes(x):
    if len(x) == 50:
        os.kill(os.getpid(), signal.SIGSEGV)
    return x + x


@double.register("hangs")
def hangs(x):
    if len(x) == 50 and not x.requires_grad:
        time.sleep(3600)
    return x + x


@double.register("raises")
def raises(x):
    raise ValueError("no good")


@double.register("wrong")
def wrong(x):
    return 2.1 * x


@double.register("picky", Rule("needs more than ten rows", lambda rows: rows > 10))
def picky(x):
    print("noise on standard output")
    return x + x
