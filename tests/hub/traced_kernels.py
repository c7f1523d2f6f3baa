"""An op whose kernel notes its calls in the folder $TRACE, and waits at a marked width. Jobs import it too."""

import os
import time
from pathlib import Path

from torch import Tensor

import popcorn
from popcorn.spec import Float


@popcorn.kernel(shapes=[{"rows": 50, "hidden": (8, 16, 24, 32)}])
def triple(x: Float[Tensor, "... hidden"]) -> Tensor:
    """Three times x."""
    return 3 * x


@triple.register("traced")
def traced(x):
    folder = Path(os.environ["TRACE"])
    with (folder / "calls").open("a") as calls:
        print(os.getpid(), x.shape[-1], file=calls)
    if (mark := folder / f"wait-at-{x.shape[-1]}").exists():
        mark.write_text(f"{os.getpid()} {os.getppid()}")
        mark.rename(folder / "waiting")
        time.sleep(600)
    return x + x + x
