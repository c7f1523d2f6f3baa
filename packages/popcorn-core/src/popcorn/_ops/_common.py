"""Precision, value domains and scalar types that several families share."""

from itertools import pairwise
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn.spec import Rule, Tries, Values
from popcorn.spec._values import LONG_MEMORY, REAL


def wide(x: Tensor) -> Tensor:
    """The working precision: float32, or float64 if that is what came in."""
    return x if x.dtype == torch.float64 else x.float()


def default_scale(softmax_scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale


def share_heads(x: Tensor, heads: int) -> Tensor:
    """Repeat each head of [batch, seq, heads, ...] for the consecutive heads that share it."""
    return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2)


def packed_lengths(offsets: Tensor, total: int, name: str = "cu_seqlens") -> list[int]:
    """The length of each packed sequence. The offsets reach the host here, so every call can afford to check them."""
    bounds = offsets.tolist()
    lengths = [end - start for start, end in pairwise(bounds)]
    if bounds[0] != 0 or bounds[-1] != total or min(lengths) < 0:
        raise ValueError(f"{name} must start at 0, never decrease and end at {total}, the packed length, got {offsets}")
    return lengths


def positive(name: str) -> Rule:
    """The scalar `name` is above zero, if it is given."""
    return Rule.about(name, "must be positive", lambda value: value is None or value > 0)


def _mask_front(z: Tensor) -> Tensor:
    """Logits with whole blocks of −∞. Each row keeps its last quarter, and the first row only its last entry."""
    z[..., : z.shape[-1] * 3 // 4] = -torch.inf
    z[(slice(1),) * (z.ndim - 1)][..., :-1] = -torch.inf
    return z


def _decay_strongly(z: Tensor) -> Tensor:
    """Log gates near −20. The first third of axis 1 stays mild, or the gate's gradient would be all rounding error."""
    gates = F.logsigmoid(2 * z + 3)
    gates[:, z.shape[1] // 3 :] -= 20
    return gates


NORMAL = Values("", lambda z: z)
# For operands of products, where a hundredfold scale would only test overflow.
MODERATE = Values("", lambda z: z, {"large": lambda z: 3 * z, "tiny": lambda z: 0.05 * z})
LOGITS = Values("may hold −∞", lambda z: 2 * z, {**REAL.hazards, "masked": _mask_front})
GAIN = Values("", lambda z: 1 + 0.5 * z, {"zero": lambda z: z.masked_fill(z.abs() < 0.5, 0)})
WEIGHT = Values("", lambda z: z / max(1, z.shape[-1]) ** 0.5)  # [..., output, input]
UNIT = Values("has unit length", lambda z: F.normalize(z, dim=-1))
RATE = Values("lies in (0, 1)", lambda z: z.sigmoid(), {LONG_MEMORY: lambda z: 0.02 * z.sigmoid()})
LOG_GATE = Values(
    "is a natural logarithm, at most 0",
    lambda z: F.logsigmoid(2 * z + 3),
    {
        "strong decay": _decay_strongly,
        "sudden decay": lambda z: F.logsigmoid(2 * z + 3).masked_fill(z < -1.8, -30),
        "weak decay": lambda z: -1e-3 * z.abs(),
        LONG_MEMORY: lambda z: torch.full_like(z, -1e-3),
    },
)

Eps = Annotated[float, Tries(1e-5, 0.1)]
Scale = Annotated[float | None, Tries(0.07)]
Softcap = Annotated[float | None, Tries(30.0, 2.0, apart=(None,))]

EPS = Rule("eps must not be negative", lambda eps: eps >= 0)
