"""A user's own op, small enough to try many candidates on."""

import torch
from torch import Tensor

import popcorn
from popcorn.spec import Float


@popcorn.kernel(shapes=[{"rows": (24, 48), "hidden": 40}])
def faint(x: Float[Tensor, "rows hidden"], gain: Float[Tensor, "hidden"]) -> Float[Tensor, "rows hidden"]:
    """tanh(x) * gain / 10000, which is below any fixed tolerance"""
    wide = torch.promote_types(x.dtype, torch.float32)
    return (x.to(wide).tanh() * gain.to(wide) * 1e-4).to(x.dtype)
