"""Linear maps: matrix products, lookups and MLP layers. Autocast never changes the dtype of a result."""

from collections.abc import Callable
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import MODERATE, NORMAL, WEIGHT, positive, wide
from popcorn._ops._needed import rows_used
from popcorn._ops._projection import (
    INPUT_FIRST,
    MLPS,
    LinearBias,
    LinearWeight,
    Projected,
    layers,
    project,
    projection_flops,
)
from popcorn._ops._shapes import rows_by, sequences
from popcorn._ops.activations import swiglu
from popcorn.spec import Float, Int, MixedFloat, Rule, Tries, Values, indices_into
from popcorn.spec._contract import declare

Rows = Float[Tensor, "... hidden", MODERATE]
Product = Float[Tensor, "rows cols"]

PRODUCTS = layers("inner", "cols", *MLPS)


def product_flops(rows: int, inner: int, cols: int) -> int:
    return 2 * rows * inner * cols


ADDEND = Values("", lambda z: z, {"unread": lambda z, beta: z if beta else torch.full_like(z, torch.nan)})


@declare(shapes=PRODUCTS, flops=product_flops)
def addmm(
    x: Float[Tensor, "rows cols", ADDEND],
    a: Float[Tensor, "rows inner", MODERATE],
    b: Float[Tensor, "inner cols", INPUT_FIRST],
    alpha: Annotated[float, Tries(0.5, -2.0)] = 1.0,
    beta: Annotated[float, Tries(0.25, -3.0, apart=(0.0,))] = 1.0,
) -> Product:
    """A matrix product added to a matrix.

        y = alpha · a b + beta · x

    With `beta=0`, x is not read and may hold NaN. Evaluated in float32; the result has the shape and dtype of x.

    Source: `torch.addmm` in PyTorch, https://pytorch.org/docs/stable
    """
    return torch.addmm(wide(x), wide(a), wide(b), alpha=alpha, beta=beta).to(a.dtype)


# Draws for a product that feeds a kink, such as ReLU's. Every entry of the product is an odd multiple of one small
# number, so it is never near enough to 0 for rounding to decide its sign.
def _left(z: Tensor, activation: str) -> Tensor:
    if not activation.endswith("relu"):
        return z
    whole = (4 * z).round()
    whole[:, :1] += 0.5
    return whole / 4


def _right(z: Tensor, activation: str) -> Tensor:
    if not activation.endswith("relu"):
        return INPUT_FIRST.draw(z)
    whole = (4 * z).round()
    whole[:1] += 1 - whole[:1] % 2
    return whole / 2 ** (2 + len(z).bit_length() // 2)


LEFT = Values(
    "",
    _left,
    {"large": lambda z, activation: 4 * _left(z, activation), "tiny": lambda z, activation: _left(z, activation) / 16},
)
EPILOGUES: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda z: z,
    "leaky_relu": F.leaky_relu,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@declare(shapes=PRODUCTS, flops=product_flops)
def matmul(
    a: Float[Tensor, "rows inner", LEFT],
    b: Float[Tensor, "inner cols", Values("", _right)],
    activation: Literal["", "leaky_relu", "relu", "sigmoid", "tanh"] = "",
) -> Product:
    """A matrix product, with an optional activation of each entry.

        y = φ(a b)

    "leaky_relu" has a slope of 0.01 below zero. At exactly zero, it and "relu" take the slope of their negative
    side. Evaluated in float32; the result is [rows, cols] with the dtype of a.

    Source: `matmul` in flash-linear-attention, https://github.com/fla-org/flash-linear-attention
    """
    return EPILOGUES[activation](wide(wide(a) @ wide(b))).to(a.dtype)


@declare(
    requires=[positive("vocab")],
    shapes=sequences(
        {"vocab": 8192, "hidden": 256},
        {"vocab": 50257, "hidden": 768},
        {"vocab": 128256, "hidden": 2048},
        lengths=[(1, 1), (64, 1), (2, 512), (4, 4096)],
    ),
    needed={"weight": lambda batch, seq, vocab: rows_used(vocab, batch * seq)},
)
def embedding(
    weight: Float[Tensor, "vocab hidden", NORMAL], indices: Int[Tensor, "batch seq", indices_into("vocab")]
) -> Float[Tensor, "batch seq hidden"]:
    """Looks up a row of `weight` for each index.

        y[b, t] = weight[indices[b, t]]

    The result is [batch, seq, hidden] with the dtype of `weight`, whose gradient is a dense tensor.

    Source: `torch.nn.functional.embedding` in PyTorch, https://pytorch.org/docs/stable
    """
    return F.embedding(indices, weight)


@declare(
    requires=[Rule("hidden must be a power of two", lambda hidden: hidden.bit_count() == 1)],
    shapes=rows_by("hidden", (64, 128, 1024, 4096, 16384), most=2**26),
    backward_elements=lambda rows, hidden: 2 * rows * hidden,
)
def hadamard_transform(
    x: Float[Tensor, "... hidden"], scale: Annotated[float, Tries(0.125, -0.3)] = 1.0
) -> Float[Tensor, "... hidden"]:
    """Multiplies each row by Sylvester's Hadamard matrix.

        y = scale · x H_hidden,    H_1 = [1],    H_2n = [[H_n, H_n], [H_n, −H_n]]

    With a scale of 1 / √hidden it keeps lengths and is its own inverse. Evaluated in float32; the result has the
    shape and dtype of x.

    Source: fast-hadamard-transform, https://github.com/Dao-AILab/fast-hadamard-transform
    """
    h = wide(x)
    # Each round transforms the index's lowest bit and moves it to the top.
    for _ in range(x.shape[-1].bit_length() - 1):
        even, odd = h.unflatten(-1, (h.shape[-1] // 2, 2)).unbind(-1)
        h = torch.cat([even + odd, even - odd], -1)
    return (scale * h).to(x.dtype)


@declare(shapes=layers("out_features", "hidden", *MLPS), flops=projection_flops)
def swiglu_linear(x: Rows, y: Rows, weight: LinearWeight, bias: LinearBias | None = None) -> Projected:
    """`swiglu` and the projection after it: the second half of a Llama-style MLP.

        result = (silu(x) · y) weightᵀ + bias

    The result is [..., out_features] with the dtype of x.

    Source: GLU Variants Improve Transformer, https://arxiv.org/abs/2002.05202
    """
    return project(swiglu(x, y), weight, bias)


@declare(
    shapes=layers("hidden", "intermediate", *MLPS),
    flops=lambda rows, hidden, intermediate: 6 * rows * hidden * intermediate,
)
def swiglu_mlp(
    x: Rows,
    gate_weight: MixedFloat[Tensor, "intermediate hidden", WEIGHT],
    up_weight: MixedFloat[Tensor, "intermediate hidden", WEIGHT],
    down_weight: MixedFloat[Tensor, "hidden intermediate", WEIGHT],
) -> Tensor:
    """A whole Llama-style MLP.

        y = (silu(x gate_weightᵀ) · (x up_weightᵀ)) down_weightᵀ

    The result has the shape of x. It is float32 even for 16-bit inputs, and float64 for float64.

    Source: GLU Variants Improve Transformer, https://arxiv.org/abs/2002.05202
    """
    h = wide(x)
    return swiglu_linear(project(h, gate_weight), project(h, up_weight), down_weight)
