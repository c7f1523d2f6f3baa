"""A decoding step's products: linear layers on a few rows, with their neighbours fused in."""

from typing import Annotated, Literal

from torch import Tensor

from popcorn._ops._common import (
    EPS,
    MODERATE,
    NORMAL,
    WEIGHT,
    Eps,
)
from popcorn._ops._projection import Projected, project, projection_flops
from popcorn._ops._shapes import Shape
from popcorn._ops.activations import geglu, swiglu
from popcorn._ops.norms import Gain, Rows, rms_norm
from popcorn.spec import Float, Rule, Tries
from popcorn.spec._contract import declare

Weight = Float[Tensor, "out_features hidden", WEIGHT]
Bias = Float[Tensor, "out_features", NORMAL]
Offset = Annotated[float, Tries(1.0)]

_FEW = (1, 8, 64)
# The hidden, query, key and MLP widths of SmolLM2 135M, Llama 3.2 1B and Llama 3 8B.
_WIDTHS = ((576, 576, 192, 1536), (2048, 2048, 512, 8192), (4096, 4096, 1024, 14336))
_QKV = {"second_weight": True, "third_weight": True}
_EARLY = {"prefetch": True}


def _products(hidden: int, out_features: int, **others: int) -> Shape:
    return {"rows": _FEW, "hidden": hidden, "out_features": out_features, **others}


@declare(
    requires=[
        EPS,
        Rule("third_weight needs second_weight", lambda second_weight, third_weight: second_weight or not third_weight),
        Rule("second_bias needs second_weight", lambda second_weight, second_bias: second_weight or not second_bias),
        Rule("third_bias needs third_weight", lambda third_weight, third_bias: third_weight or not third_bias),
    ],
    shapes=[_products(hidden, q, second_features=kv, third_features=kv) for hidden, q, kv, _ in _WIDTHS],
    options=[
        _QKV,
        {**_QKV, **_EARLY},
        {**_QKV, "bias": True, "second_bias": True, "third_bias": True},
        {"second_weight": True},
        {},
    ],
    flops=projection_flops,
)
def rms_norm_projections(
    x: Rows,
    norm_weight: Gain,
    weight: Weight,
    second_weight: Float[Tensor, "second_features hidden", WEIGHT] | None = None,
    third_weight: Float[Tensor, "third_features hidden", WEIGHT] | None = None,
    bias: Bias | None = None,
    second_bias: Float[Tensor, "second_features", NORMAL] | None = None,
    third_bias: Float[Tensor, "third_features", NORMAL] | None = None,
    eps: Eps = 1e-6,
    offset: Offset = 0.0,
    prefetch: bool = False,
) -> tuple[Projected, Tensor | None, Tensor | None]:
    """`rms_norm` and up to three linear layers that read it, such as those of queries, keys and values.

        h = rms_norm(x, norm_weight, None, eps, offset)        y = h weightᵀ + bias

    Returns y, and likewise the results of `second_weight` with `second_bias` and of `third_weight` with `third_bias`,
    or None for an absent weight. All have the dtype of x. `prefetch` promises that no kernel still under way writes to
    a weight or a bias, so that they may be read early.

    Source: Root Mean Square Layer Normalization, https://arxiv.org/abs/1910.07467
    """
    h = rms_norm(x, norm_weight, None, eps, offset)
    second = None if second_weight is None else project(h, second_weight, second_bias)
    third = None if third_weight is None else project(h, third_weight, third_bias)
    return project(h, weight, bias), second, third


@declare(
    requires=[EPS],
    shapes=[_products(hidden, inner) for hidden, *_, inner in _WIDTHS],
    options=[{}, _EARLY],
    flops=lambda rows, hidden, out_features: 4 * rows * hidden * out_features,
)
def rms_norm_glu(
    x: Rows,
    norm_weight: Gain,
    gate_weight: Weight,
    up_weight: Weight,
    gate: Literal["swiglu", "geglu"] = "swiglu",
    eps: Eps = 1e-6,
    offset: Offset = 0.0,
    prefetch: bool = False,
) -> Projected:
    """`rms_norm` and the first half of a gated MLP.

        h = rms_norm(x, norm_weight, None, eps, offset)        y = gate(h gate_weightᵀ, h up_weightᵀ)

    `gate` is the op `swiglu` or `geglu`. The result is [..., out_features] with the dtype of x. `prefetch` is as in
    `rms_norm_projections`.

    Source: GLU Variants Improve Transformer, https://arxiv.org/abs/2002.05202
    """
    h = rms_norm(x, norm_weight, None, eps, offset)
    return (swiglu if gate == "swiglu" else geglu)(project(h, gate_weight), project(h, up_weight))


@declare(
    shapes=[_products(inner, hidden) for hidden, q, _, mlp in _WIDTHS for inner in (q, mlp)],
    options=[{}, _EARLY],
    flops=projection_flops,
)
def linear_add(
    x: Float[Tensor, "... hidden", MODERATE],
    weight: Weight,
    residual: Float[Tensor, "... out_features", MODERATE],
    bias: Bias | None = None,
    prefetch: bool = False,
) -> Projected:
    """A linear layer and the residual addition after it.

        y = residual + x weightᵀ + bias

    The result has the shape and dtype of `residual`. `prefetch` is as in `rms_norm_projections`.

    Source: Deep Residual Learning for Image Recognition, https://arxiv.org/abs/1512.03385
    """
    return residual + project(x, weight, bias)
