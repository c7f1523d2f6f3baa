"""A decay for each channel as a product of two factors, so that a whole chunk's scores are one matrix product.

With G the running sum of a chunk's gates, the decay from j to t is e^(G_t) · e^(−G_j). The second factor would
overflow under strong gates. But raising a gate to −40 changes its decay by less than 5e-18, and over 32 such gates
both factors fit in float64 once G is centred.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from popcorn.impls.chunked._chunks import is_launch_bound
from popcorn.spec import Rule

SPLIT_CHUNK = 32
NEEDS_FLOAT64 = Rule("needs a device that has float64", lambda device: device != "mps")

_LOWEST_GATE = -40.0
# Chunks whose mean gate is higher have G above −40, which float32 resolves to 2e-6.
_MILD_GATE = -1.25


def _is_mild(g: Tensor) -> bool:
    """Only the CPU looks at the values: on an accelerator that would stall the host."""
    if is_launch_bound(g) or g.numel() == 0 or torch.compiler.is_compiling():
        return False
    return bool(g.detach().sum(-2).min() > _MILD_GATE * g.shape[-2])


class SplitDecay(NamedTuple):
    """fall_t ⊙ rise_j is the decay from j to t. Where j > t it may be infinite, so `tril` must drop it."""

    fall: Tensor
    rise: Tensor
    first: float  # the fall before the chunk's first gate
    last: Tensor  # the fall after its last gate, [..., 1, channels]
    across: Tensor  # the whole chunk's decay in the working precision, [..., channels, 1]

    @staticmethod
    def of(g: Tensor, read_first: bool = False) -> "SplitDecay":
        """For log gates [..., size, channels]. With `read_first`, fall_t leaves out g_t."""
        if _is_mild(g):
            gates, centre, sums = g, 0.0, g.cumsum(-2)
        else:
            gates, centre = g.clamp_min(_LOWEST_GATE).double(), -_LOWEST_GATE * g.shape[-2] / 2
            sums = gates.cumsum(-2) + centre
        total = gates.sum(-2, keepdim=True)
        fall = (sums - gates if read_first else sums).exp()
        return SplitDecay(fall, (-sums).exp(), math.exp(centre), (total + centre).exp(), total.exp().mT.to(g.dtype))

    def from_start(self, fallen: Tensor) -> Tensor:
        """x ⊙ fall as x decayed from the chunk's start, in the working precision."""
        return (fallen if self.first == 1 else fallen / self.first).to(self.across.dtype)

    def to_end(self, risen: Tensor) -> Tensor:
        """x ⊙ rise as x decayed to the chunk's end, in the working precision."""
        return (risen * self.last).to(self.across.dtype)
