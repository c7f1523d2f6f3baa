"""Normalizations. A row is a slice along the last axis, and `eps` always sits under the square root."""

from typing import Annotated

from torch import Tensor

from popcorn._ops._common import EPS, GAIN, NORMAL, Eps, wide
from popcorn._ops._shapes import MODEL_WIDTHS, rows_by
from popcorn.spec import Float, MixedFloat, Tries
from popcorn.spec._contract import declare

Rows = Float[Tensor, "... hidden"]
Gain = MixedFloat[Tensor, "hidden", GAIN]
Bias = MixedFloat[Tensor, "hidden", NORMAL]
Offset = Annotated[float, Tries(1.0, apart=(0.0,))]

SHAPES = rows_by("hidden", MODEL_WIDTHS)


def unit_rms(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def affine(x: Tensor, weight: Tensor, bias: Tensor | None, offset: float = 0.0) -> Tensor:
    y = x * (wide(weight) + offset if offset else wide(weight))
    return y if bias is None else y + wide(bias)


@declare(requires=[EPS], shapes=SHAPES)
def rms_norm(x: Rows, weight: Gain, bias: Bias | None = None, eps: Eps = 1e-6, offset: Offset = 0.0) -> Rows:
    """Root-mean-square normalization.

        y = x / √(mean(x²) + eps) · (weight + offset) + bias

    The normalized row is rounded to the dtype of x before the weight multiplies it. `offset=1` is Gemma's
    convention, in which a zero weight means unit gain. The result has the shape and dtype of x.

    Source: Root Mean Square Layer Normalization, https://arxiv.org/abs/1910.07467
    """
    return affine(unit_rms(wide(x), eps).to(x.dtype), weight, bias, offset).to(x.dtype)


@declare(requires=[EPS], shapes=SHAPES)
def add_rms_norm(x: Rows, residual: Rows, weight: Gain, eps: Eps = 1e-6, offset: Offset = 0.0) -> tuple[Rows, Rows]:
    """A residual addition followed by `rms_norm`.

        s = x + residual        y = s / √(mean(s²) + eps) · (weight + offset)

    Returns (y, s), both with the shape and dtype of x, and both differentiable.

    Source: Root Mean Square Layer Normalization, https://arxiv.org/abs/1910.07467
    """
    total = x + residual
    return rms_norm(total, weight, None, eps, offset), total


@declare(requires=[EPS], shapes=SHAPES, options=[{"bias": True}, {}])
def layer_norm(x: Rows, weight: Gain, bias: Bias | None = None, eps: Eps = 1e-6, offset: Offset = 0.0) -> Rows:
    """Layer normalization over the last axis.

        y = (x − μ) / √(mean((x − μ)²) + eps) · (weight + offset) + bias,    μ = mean(x)

    Evaluated in float32 and rounded once. The result has the shape and dtype of x.

    Source: Layer Normalization, https://arxiv.org/abs/1607.06450
    """
    h = wide(x)
    return affine(unit_rms(h - h.mean(-1, keepdim=True), eps), weight, bias, offset).to(x.dtype)
