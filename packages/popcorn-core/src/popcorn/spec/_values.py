"""What a tensor's entries may be, and how the harness draws them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Values:
    """A tensor's domain. It is documented and drawn from, but calls aren't checked against it: that would stall a GPU.

    `draw` names what it needs: `z` (standard normal float32 of the tensor's shape and device), `rng` (a
    generator on that device), `into` (the dtype that the result is cast to), any dimension or scalar, or
    `facts` for all of those by name.
    `hazards` are further draws that stay in the domain and tend to break kernels. Hazards of one name
    are applied to all of an op's tensors together. `holds(tensor, facts)` is the exception, for small tensors
    that kernels index with: it is asked on the first call of each size.
    """

    about: str
    draw: Callable[..., Tensor]
    hazards: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)
    holds: Callable[[Tensor, Mapping[str, Any]], bool] | None = None


def _with_zeros(z: Tensor) -> Tensor:
    """Padding leaves whole rows of zeros, and a ReLU leaves scattered ones."""
    if z.ndim > 1:
        z[..., :1, :] = 0
    return z.masked_fill(z.abs() < 0.3, 0)


REAL = Values(
    "",
    lambda z: z,
    # The shift is as far as each dtype still tells the entries apart.
    {
        "large": lambda z: 100 * z,
        "tiny": lambda z: 1e-3 * z,
        "shifted": lambda z, into: z + (1000 if into.itemsize >= 4 else 8),
        "zero": _with_zeros,
    },
)
FLAGS = Values("", lambda z: z > -1)
SMALL_INTEGERS = Values("", lambda z: z.abs().clamp_max(1.5))
