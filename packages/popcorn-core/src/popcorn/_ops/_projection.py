"""The linear layer that many ops end in: its parameters, its sizes and its cost."""

import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import NORMAL, WEIGHT
from popcorn._ops._shapes import Shape
from popcorn.spec import Float, MixedFloat, Values

Projected = Float[Tensor, "... out_features"]
LinearWeight = MixedFloat[Tensor, "out_features hidden", WEIGHT]
LinearBias = MixedFloat[Tensor, "out_features", NORMAL]

INPUT_FIRST = Values("", lambda z: z / max(1, z.shape[-2]) ** 0.5)  # a weight of [..., input, output]


def layers(inner: str, outer: str, *sizes: tuple[int, int], rows: str = "rows") -> list[Shape]:
    """Each (inner, outer) pair of widths at row counts from decoding to training."""
    return [{inner: m, outer: n, rows: (1, 64, 256, 2048, 8192)} for m, n in sizes]


# The hidden and MLP widths of SmolLM2 135M, Llama 3.2 1B and Llama 3 8B.
MLPS = ((576, 1536), (2048, 8192), (4096, 14336))
UP_PROJECTIONS = layers("hidden", "out_features", *MLPS)


def projection_flops(rows: int, hidden: int, out_features: int) -> int:
    return 2 * rows * hidden * out_features


def project(h: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """h · weightᵀ + bias in the dtype of h, also under autocast."""
    return F.linear(h, weight.to(h.dtype), None if bias is None else bias.to(h.dtype)).to(h.dtype)
