"""Quantized projections: BitNet's layers, with 8-bit activations and weights of −1, 0 or 1."""

from collections.abc import Callable

import torch
from torch import Tensor

from popcorn._ops._common import EPS, WEIGHT, Eps, positive, wide
from popcorn._ops._projection import LinearBias, Projected, layers, project, projection_flops
from popcorn._ops.linear import product_flops
from popcorn._ops.norms import layer_norm, rms_norm
from popcorn.spec import Float, Int, Int8, MixedFloat, Values
from popcorn.spec._contract import declare
from popcorn.spec._rules import Facts, ask
from popcorn.spec._values import REAL

FLOOR = 1e-5  # under the statistic that sets each scale
BIT_LINEAR_EPS = 1e-6


def to_levels(x: Tensor, scale: Tensor, lowest: int, highest: int) -> Tensor:
    """x rounded to whole multiples of 1 / scale, with the gradient of x itself."""
    levels = (scale * x).round().clamp(lowest, highest) / scale
    return levels.detach() + (x - x.detach())


def quantize_rows(h: Tensor) -> Tensor:
    return to_levels(h, 127 / h.abs().amax(-1, keepdim=True).clamp_min(FLOOR), -128, 127)


def quantize_matrix(weight: Tensor) -> Tensor:
    return to_levels(weight, 1 / weight.abs().mean().clamp_min(FLOOR), -1, 1)


def project_quantized(h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return project(quantize_rows(wide(h)).to(h.dtype), quantize_matrix(wide(weight)), bias)


# Right kernels disagree on a value that is nearly halfway between two levels, so the draws below avoid those.
# The activations depend on the norm's parameters, which therefore follow from the channel and not from z.
def _gains(z: Tensor) -> Tensor:
    return 1 + 0.5 * torch.arange(z.shape[-1], device=z.device).mul(2.4).sin()


def _shifts(z: Tensor) -> Tensor:
    return 0.5 * torch.arange(z.shape[-1], device=z.device).mul(1.7).cos()


def _near_levels(centred: bool) -> Values:
    """Rows with each entry moved so that, once normalized, it is half as far from its level."""

    def moved(how: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def draw(z: Tensor, into: torch.dtype, facts: Facts) -> Tensor:
            x = ask(how, {"z": z, "into": into})
            deviation = x - x.mean(-1, keepdim=True) if centred else x
            slope = (deviation.square().mean(-1, keepdim=True) + facts.get("eps", BIT_LINEAR_EPS)).rsqrt()
            if facts["norm_weight"]:
                slope = slope * _gains(z).to(facts["norm_weight"])
            h = slope * deviation + (_shifts(z).to(facts["norm_bias"]) if facts["norm_bias"] else 0)
            return x + (quantize_rows(h) - h) / (2 * slope)

        return draw

    return Values("", moved(REAL.draw), {name: moved(how) for name, how in REAL.hazards.items()})


def _off_half_the_mean(z: Tensor) -> Tensor:
    """Weights that avoid half the mean magnitude, the boundary at which they round to 0 or to ±1."""
    z = z / z.abs().mean()
    return WEIGHT.draw(z + 0.1 * z.sign() * (z.abs() - 0.5).sign())


Rows = Float[Tensor, "... hidden", _near_levels(centred=False)]
Gain = MixedFloat[Tensor, "hidden", Values("", _gains)]
Bias = MixedFloat[Tensor, "hidden", Values("", _shifts)]
Weight = MixedFloat[Tensor, "out_features hidden", Values("", _off_half_the_mean)]

# The hidden and MLP widths of BitNet b1.58 at 700M and 2B parameters, after a smaller one.
_WIDTHS = ((512, 1536), (1536, 4096), (2560, 6912))
SHAPES = layers("hidden", "out_features", *_WIDTHS)


@declare(requires=[positive("hidden")], shapes=SHAPES, options=[{"norm_weight": True}, {}], flops=projection_flops)
def bit_linear(
    x: Rows,
    weight: Weight,
    bias: LinearBias | None = None,
    norm_weight: Gain | None = None,
    norm_bias: Bias | None = None,
) -> Projected:
    """BitNet's linear layer as it is trained: `rms_norm`, then a product of quantized operands.

        h = x / √(mean(x²) + 1e-6) · norm_weight + norm_bias        y = A(h) W(weight)ᵀ + bias
        A(h) = clip(round(s · h), −128, 127) / s,    s = 127 / max(max |h|, 1e-5), for each row
        W(w) = clip(round(s · w), −1, 1) / s,        s = 1 / max(mean |w|, 1e-5), for the whole matrix

    A and W are evaluated in float32, and gradients pass through them as if they were the identity. A value
    halfway between two levels goes to the even one; close to halfway, implementations can differ by a level.
    The result is [..., out_features] with the dtype of x.

    Source: The Era of 1-bit LLMs, https://arxiv.org/abs/2402.17764
    """
    gain = x.new_ones(x.shape[-1]) if norm_weight is None else norm_weight
    return project_quantized(rms_norm(x, gain, norm_bias, BIT_LINEAR_EPS), weight, bias)


@declare(requires=[EPS, positive("hidden")], shapes=SHAPES, flops=projection_flops)
def rms_norm_linear_quant(
    x: Rows,
    norm_weight: Gain,
    norm_bias: Bias | None,
    linear_weight: Weight,
    linear_bias: LinearBias | None = None,
    eps: Eps = 1e-6,
) -> Projected:
    """`rms_norm_linear` with quantized operands.

        h = rms_norm(x, norm_weight, norm_bias, eps)        y = A(h) W(linear_weight)ᵀ + linear_bias

    A and W are the quantizers of `bit_linear`: halves go to the even level, and gradients pass straight
    through. The result is [..., out_features] with the dtype of x.

    Source: The Era of 1-bit LLMs, https://arxiv.org/abs/2402.17764
    """
    return project_quantized(rms_norm(x, norm_weight, norm_bias, eps), linear_weight, linear_bias)


@declare(requires=[EPS, positive("hidden")], shapes=SHAPES, options=[{"norm_bias": True}, {}], flops=projection_flops)
def layer_norm_linear_quant(
    x: Float[Tensor, "... hidden", _near_levels(centred=True)],
    norm_weight: Gain,
    norm_bias: Bias | None,
    linear_weight: Weight,
    linear_bias: LinearBias | None = None,
    eps: Eps = 1e-6,
) -> Projected:
    """`layer_norm_linear` with quantized operands.

        h = layer_norm(x, norm_weight, norm_bias, eps)        y = A(h) W(linear_weight)ᵀ + linear_bias

    A and W are the quantizers of `bit_linear`: halves go to the even level, and gradients pass straight
    through. The result is [..., out_features] with the dtype of x.

    Source: BitNet, https://arxiv.org/abs/2310.11453
    """
    return project_quantized(layer_norm(x, norm_weight, norm_bias, eps), linear_weight, linear_bias)


# With every term at its extreme, a sum overflows 16 bits after 256 terms.
BYTES = Values("", lambda z: (64 * z).round().clamp(-128, 127), {"extreme": lambda z: torch.full_like(z, -128)})
TERNARY = Values("holds −1, 0 or 1", lambda z: z.round().clamp(-1, 1), {"extreme": lambda z: -torch.ones_like(z)})


@declare(shapes=layers("inner", "cols", *_WIDTHS), flops=product_flops)
def int8_int2_matmul(
    a: Int8[Tensor, "rows inner", BYTES], b: Int8[Tensor, "inner cols", TERNARY]
) -> Int[Tensor, "rows cols"]:
    """The exact product of 8-bit activations and ternary weights, as BitNet is served.

        y_ij = Σ_r a_ir · b_rj

    b has one weight in each entry; it is not packed. The result is int32 [rows, cols], and has no gradient.

    Source: The Era of 1-bit LLMs, https://arxiv.org/abs/2402.17764
    """
    # PyTorch has no int32 product on CUDA, and float64 holds every such sum exactly.
    return (a.double() @ b.double()).int()
