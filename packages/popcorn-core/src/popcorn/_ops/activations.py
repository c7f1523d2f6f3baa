"""Pointwise nonlinearities, gated products and row reductions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import LOGITS, wide
from popcorn._ops._shapes import MLP_WIDTHS, rows_by
from popcorn.spec import Float
from popcorn.spec._contract import declare

Rows = Float[Tensor, "... hidden"]

SHAPES = rows_by("hidden", MLP_WIDTHS)


@declare(shapes=SHAPES)
def swiglu(a: Rows, b: Rows) -> Rows:
    """The gated product of a Llama-style MLP.

        y = silu(a) · b,    silu(z) = z / (1 + e^(−z))

    The result has the shape and dtype of a.

    Source: GLU Variants Improve Transformer, https://arxiv.org/abs/2002.05202
    """
    return F.silu(a) * b


@declare(shapes=rows_by("hidden", (64, 512, 2048, 4096, 8192, 32000, 131072)))
def softmax(x: Float[Tensor, "... hidden", LOGITS]) -> Rows:
    """Softmax over the last axis.

        y_i = e^(x_i) / Σ_j e^(x_j)

    An entry of −∞ gets probability 0, and a row of nothing else gives NaN. Evaluated in float32; the result
    has the shape and dtype of x.
    """
    return torch.softmax(wide(x), -1).to(x.dtype)
