"""How much decays between two positions of a chunk.

Log gates g are [..., size, channels], with one channel for a scalar gate. Every exponent is a sum over just the
gates between the two positions. A difference of running sums would lose the small gates that follow a huge one,
and a quotient of decays would overflow.
"""

import torch.nn.functional as F
from torch import Tensor


def decay_from_start(g: Tensor) -> Tensor:
    """exp(g_0 + … + g_t): what is left of the chunk's first state once t has decayed it."""
    return g.cumsum(-2).exp()


def decay_to_end(g: Tensor) -> Tensor:
    """exp(g_(t+1) + … + g_last): what is left of t's write at the end of the chunk."""
    return F.pad(g[..., 1:, :], (0, 0, 0, 1)).flip(-2).cumsum(-2).flip(-2).exp()


def decay_across(g: Tensor) -> Tensor:
    """The whole chunk's decay as [..., channels, 1], which scales the rows of a state."""
    return g.sum(-2).exp()[..., None]


def pair_decays(g: Tensor) -> Tensor:
    """For a scalar gate, [..., size, size] with exp(g_(j+1) + … + g_t) at (t, j), and 0 where j > t."""
    return g.expand(*g.shape[:-1], g.shape[-2]).tril(-1).cumsum(-2).exp().tril()
