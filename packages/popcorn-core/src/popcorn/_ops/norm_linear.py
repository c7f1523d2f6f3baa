"""Normalized projections: a norm and the linear layer after it as one op, so that kernels need not keep h."""

from torch import Tensor

from popcorn._ops._common import EPS, MODERATE, Eps
from popcorn._ops._projection import (
    UP_PROJECTIONS,
    LinearBias,
    LinearWeight,
    Projected,
    layers,
    project,
    projection_flops,
)
from popcorn._ops.norms import (
    GROUP_RULES,
    Bias,
    Gain,
    Groups,
    Rows,
    Tokens,
    group_norm,
    layer_norm,
    layer_norm_gated,
    rms_norm,
    rms_norm_gated,
)
from popcorn.spec import Float
from popcorn.spec._contract import declare

Gates = Float[Tensor, "... hidden", MODERATE]

# The gated and grouped norms come before a mixer's output projection, which is square.
_SQUARES = ((768, 768), (2048, 2048), (4096, 4096))
OUTPUT_PROJECTIONS = layers("hidden", "out_features", *_SQUARES)
WITH_BIASES = [{"norm_bias": True, "linear_bias": True}, {}]


@declare(requires=[EPS], shapes=UP_PROJECTIONS, flops=projection_flops)
def rms_norm_linear(
    x: Rows,
    norm_weight: Gain,
    norm_bias: Bias | None,
    linear_weight: LinearWeight,
    linear_bias: LinearBias | None = None,
    eps: Eps = 1e-6,
) -> Projected:
    """`rms_norm` and a linear layer.

        h = rms_norm(x, norm_weight, norm_bias, eps)        y = h linear_weightᵀ + linear_bias

    The result is [..., out_features] with the dtype of x.

    Source: Root Mean Square Layer Normalization, https://arxiv.org/abs/1910.07467
    """
    return project(rms_norm(x, norm_weight, norm_bias, eps), linear_weight, linear_bias)


@declare(requires=[EPS], shapes=UP_PROJECTIONS, options=WITH_BIASES, flops=projection_flops)
def layer_norm_linear(
    x: Rows,
    norm_weight: Gain,
    norm_bias: Bias | None,
    linear_weight: LinearWeight,
    linear_bias: LinearBias | None = None,
    eps: Eps = 1e-6,
) -> Projected:
    """`layer_norm` and a linear layer.

        h = layer_norm(x, norm_weight, norm_bias, eps)        y = h linear_weightᵀ + linear_bias

    The result is [..., out_features] with the dtype of x.

    Source: Layer Normalization, https://arxiv.org/abs/1607.06450
    """
    return project(layer_norm(x, norm_weight, norm_bias, eps), linear_weight, linear_bias)


@declare(
    requires=GROUP_RULES,
    shapes=[{**shape, "num_groups": 8} for shape in layers("hidden", "out_features", *_SQUARES, rows="tokens")],
    options=[{**options, "num_groups": 4} for options in WITH_BIASES],
    flops=lambda tokens, hidden, out_features: projection_flops(tokens, hidden, out_features),
)
def group_norm_linear(
    x: Tokens,
    norm_weight: Gain,
    norm_bias: Bias | None,
    linear_weight: LinearWeight,
    linear_bias: LinearBias | None = None,
    num_groups: Groups = 1,
    eps: Eps = 1e-6,
) -> Float[Tensor, "tokens out_features"]:
    """`group_norm` and one linear layer over the channels of all groups.

        h = group_norm(x, norm_weight, norm_bias, num_groups, eps)        y = h linear_weightᵀ + linear_bias

    The result is [tokens, out_features] with the dtype of x.

    Source: Group Normalization, https://arxiv.org/abs/1803.08494
    """
    return project(group_norm(x, norm_weight, norm_bias, num_groups, eps), linear_weight, linear_bias)


@declare(requires=[EPS], shapes=OUTPUT_PROJECTIONS, flops=projection_flops)
def rms_norm_swish_linear(
    x: Rows,
    g: Gates,
    norm_weight: Gain,
    norm_bias: Bias | None,
    linear_weight: LinearWeight,
    linear_bias: LinearBias | None = None,
    eps: Eps = 1e-6,
) -> Projected:
    """`rms_norm_gated` with a swish gate, and a linear layer.

        h = rms_norm(x, norm_weight, norm_bias, eps) · silu(g)        y = h linear_weightᵀ + linear_bias

    The result is [..., out_features] with the dtype of x.

    Source: Root Mean Square Layer Normalization, https://arxiv.org/abs/1910.07467
    """
    return project(rms_norm_gated(x, g, norm_weight, norm_bias, "swish", eps), linear_weight, linear_bias)


@declare(requires=[EPS], shapes=OUTPUT_PROJECTIONS, options=WITH_BIASES, flops=projection_flops)
def layer_norm_swish_linear(
    x: Rows,
    g: Gates,
    norm_weight: Gain,
    norm_bias: Bias | None,
    linear_weight: LinearWeight,
    linear_bias: LinearBias | None = None,
    eps: Eps = 1e-6,
) -> Projected:
    """`layer_norm_gated` with a swish gate, and a linear layer.

        h = layer_norm(x, norm_weight, norm_bias, eps) · silu(g)        y = h linear_weightᵀ + linear_bias

    The result is [..., out_features] with the dtype of x.

    Source: Layer Normalization, https://arxiv.org/abs/1607.06450
    """
    return project(layer_norm_gated(x, g, norm_weight, norm_bias, "swish", eps), linear_weight, linear_bias)
