"""Matrix products of 8-bit floats. Both operands have the summed axis last, as tensor cores read them."""

from typing import Any, Literal

import torch
from torch import Tensor

from popcorn._ops._common import MODERATE, NORMAL, packed_lengths, positive, wide
from popcorn._ops._float8 import (
    POWERS,
    Scale,
    Scaling,
    dequantized,
    quantized,
    scale_shape,
    without_autocast,
)
from popcorn._ops._needed import busy_groups
from popcorn._ops._projection import LinearBias, LinearWeight, Projected, projection_flops
from popcorn._ops.experts import by_group
from popcorn._ops.linear import product_flops
from popcorn.spec import Float, Float8, Float32, Int, MixedFloat, Rule, Values, constant, offsets_into
from popcorn.spec._contract import declare

Result = Literal["bfloat16", "float16", "float32"]

_E5M2 = torch.float8_e5m2
# Terms of one sign show an accumulator that is too short, as its errors then add up.
BYTES = Values(
    "",
    lambda z: 4 * z,
    {
        "one-signed": lambda z: z.abs(),
        "subnormal": lambda z: z / 128,
        "NaN": lambda z: z.where(z.abs() < 3.5, torch.nan),
    },
)
_LAYERS = ((1024, 1024), (2048, 8192), (4096, 4096), (14336, 4096))
_GROUPS = ((8, 1024, 1024), (32, 2048, 1024), (8, 4096, 4096))


def _rounded(y: Tensor, operand: Tensor, out_dtype: str) -> Tensor:
    """Float64 operands, which only the harness passes, keep float64."""
    return y if operand.dtype == torch.float64 else y.to(getattr(torch, out_dtype))


def _of_a(scaling: str) -> str:
    return "block" if scaling == "tile" else scaling


@declare(
    derived={
        "a_scales": lambda scaling, rows, inner: scale_shape(_of_a(scaling), rows, inner)[0],
        "b_scales": lambda scaling, cols, inner: scale_shape(scaling, cols, inner)[0],
        "blocks": lambda scaling, rows, inner: scale_shape(scaling, rows, inner)[1],
    },
    shapes=[{"inner": inner, "cols": cols, "rows": (16, 256, 2048, 8192)} for inner, cols in _LAYERS],
    options=[{}, {"a": _E5M2}, {"scaling": "row"}, {"scaling": "tile"}],
    flops=product_flops,
    float8="inputs",
)
def fp8_matmul(
    a: Float8[Tensor, "rows inner", BYTES],
    a_scale: Float32[Tensor, "a_scales blocks", POWERS, constant],
    b: Float8[Tensor, "cols inner", BYTES],
    b_scale: Float32[Tensor, "b_scales blocks", POWERS, constant],
    bias: MixedFloat[Tensor, "cols", NORMAL, constant] | None = None,
    scaling: Scaling = "tensor",
    out_dtype: Result = "bfloat16",
) -> Tensor:
    """The product of two results of `fp8_quantize`.

        y = (a · a_scale) (b · b_scale)ᵀ + bias

    Both have the given `scaling`, except that "tile" pairs blocks of a with tiles of b, as DeepSeek V3 pairs
    activations with weights. Evaluated in float32 and rounded once. The result is [rows, cols] of `out_dtype`, and has
    no gradient.

    Source: DeepSeek-V3 Technical Report, https://arxiv.org/abs/2412.19437
    """
    with without_autocast(a):
        y = dequantized(a, a_scale, _of_a(scaling)) @ dequantized(b, b_scale, scaling).T
    return _rounded(y if bias is None else y + bias.detach(), a, out_dtype)


@declare(
    requires=[positive("groups")],
    shapes=[{"groups": n, "inner": inner, "cols": cols, "tokens": (512, 16384)} for n, inner, cols in _GROUPS],
    options=[{}, {"a": _E5M2}],
    flops=lambda tokens, inner, cols: 2 * tokens * inner * cols,
    float8="inputs",
    needed={"b": busy_groups},
)
def fp8_grouped_matmul(
    a: Float8[Tensor, "tokens inner", BYTES],
    a_scale: Float32[Tensor, "#tokens 1", POWERS, constant],
    b: Float8[Tensor, "groups cols inner", BYTES],
    b_scale: Float32[Tensor, "#groups #cols 1", POWERS, constant],
    offsets: Int[Tensor, "groups+1", offsets_into("tokens")],
    out_dtype: Result = "bfloat16",
) -> Tensor:
    """`fp8_matmul` with a matrix for each group of consecutive rows, as experts have.

        y_t = (a_t · a_scale) (b[g] · b_scale)ᵀ        for offsets[g] ≤ t < offsets[g + 1]

    A group may be empty. The result is [tokens, cols] of `out_dtype`, and has no gradient.

    Source: DeepSeek-V3 Technical Report, https://arxiv.org/abs/2412.19437
    """
    sizes = packed_lengths(offsets, len(a), "fp8_grouped_matmul: offsets")
    with without_autocast(a):
        return _rounded(by_group(dequantized(a, a_scale), dequantized(b, b_scale).mT, sizes), a, out_dtype)


@declare(
    shapes=[{"height": height, "cols": cols, "tokens": (256, 2048, 8192)} for cols, height in _LAYERS],
    options=[{"a": _E5M2}, {"a": _E5M2, "out_dtype": "float32"}],
    flops=lambda tokens, height, cols: 2 * tokens * height * cols,
    float8="inputs",
)
def fp8_outer(
    a: Float8[Tensor, "height tokens", BYTES],
    a_scale: Scale,
    b: Float8[Tensor, "cols tokens", BYTES],
    b_scale: Scale,
    out_dtype: Result = "bfloat16",
) -> Tensor:
    """`fp8_matmul` with the sum over the tokens, which gives a weight's gradient.

        y = Σ_t (a[:, t] · a_scale) (b[:, t] · b_scale)ᵀ

    Here it is the summed axis that changes from call to call, so evidence carries over along it. The result is
    [height, cols] of `out_dtype`, and has no gradient.

    Source: FP8 Formats for Deep Learning, https://arxiv.org/abs/2209.05433
    """
    return fp8_matmul(a, a_scale, b, b_scale, None, "tensor", out_dtype)


@declare(
    requires=[Rule("needs at least one group", lambda boundaries: boundaries > 1)],
    derived={"groups": lambda boundaries: boundaries - 1},
    shapes=[
        {"boundaries": n + 1, "height": height, "cols": cols, "tokens": (512, 16384)} for n, cols, height in _GROUPS
    ],
    options=[{"a": _E5M2}],
    flops=lambda tokens, height, cols: 2 * tokens * height * cols,
    float8="inputs",
)
def fp8_grouped_outer(
    a: Float8[Tensor, "height tokens", BYTES],
    a_scale: Scale,
    b: Float8[Tensor, "cols tokens", BYTES],
    b_scale: Scale,
    offsets: Int[Tensor, "boundaries", offsets_into("tokens")],
    out_dtype: Result = "bfloat16",
) -> Tensor:
    """`fp8_outer` over each group of consecutive tokens, which gives the gradients of the experts' weights.

        y[g] = Σ_t (a[:, t] · a_scale) (b[:, t] · b_scale)ᵀ        over offsets[g] ≤ t < offsets[g + 1]

    An empty group gives zeros. The result is [groups, height, cols] of `out_dtype`, and has no gradient.

    Source: DeepSeek-V3 Technical Report, https://arxiv.org/abs/2412.19437
    """
    sizes = packed_lengths(offsets, a.shape[1], "fp8_grouped_outer: offsets")
    pairs = zip(dequantized(a, a_scale).split(sizes, 1), dequantized(b, b_scale).split(sizes, 1), strict=True)
    with without_autocast(a):
        return _rounded(torch.stack([left @ right.T for left, right in pairs]), a, out_dtype)


class _Float8Product(torch.autograd.Function):
    """a bᵀ, of operands that are first rounded to 8 bits. Its gradients are two more such products."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, a_format: str, a_scaling: str, b_scaling: str) -> Tensor:
        (qa, a_scale), (qb, b_scale) = quantized(a, a_format, a_scaling), quantized(b, "e4m3", b_scaling)
        dtype = wide(a).dtype
        with without_autocast(a):
            return dequantized(qa.to(dtype), a_scale, a_scaling) @ dequantized(qb.to(dtype), b_scale, b_scaling).T

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.scalings = inputs[3:]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (scaling, of_b), needs = ctx.saved_tensors, ctx.scalings, ctx.needs_input_grad
        format = "e5m2" if scaling == "tensor" else "e4m3"
        da = _Float8Product.apply(dy, b.T, format, scaling, of_b).to(a.dtype) if needs[0] else None
        db = _Float8Product.apply(dy.T, a.T, format, scaling, scaling).to(b.dtype) if needs[1] else None
        return da, db, None, None, None


@declare(
    shapes=[{"hidden": inner, "out_features": cols, "rows": (256, 2048, 8192)} for inner, cols in _LAYERS],
    options=[{}, {"bias": True}, {"scaling": "row"}, {"scaling": "block"}],
    flops=projection_flops,
    float8="inputs",
)
def fp8_linear(
    x: Float[Tensor, "... hidden", MODERATE],
    weight: LinearWeight,
    bias: LinearBias | None = None,
    scaling: Literal["tensor", "row", "block"] = "tensor",
) -> Projected:
    """A linear layer whose three products take 8-bit operands.

        y = Q(x) Q(weight)ᵀ + bias        dx = G(dy) Q(weightᵀ)ᵀ        dweight = G(dyᵀ) Q(xᵀ)ᵀ

    Q and G round as `fp8_quantize` does with this `scaling`, so rows and blocks lie along each product's summed
    axis. With "block", the weight has tiles instead, as in DeepSeek V3. Q uses "e4m3". So does G, except with
    "tensor", where gradients need the range of "e5m2". The bias and its gradient are not rounded to 8 bits. Sums are
    in float32, and the result is [..., out_features] with the dtype of x.

    Source: DeepSeek-V3 Technical Report, https://arxiv.org/abs/2412.19437
    """
    # `numel` also keeps tracers from inlining this reference: an exported graph would lose its backward pass.
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    y = _Float8Product.apply(rows, weight, "e4m3", scaling, "tile" if scaling == "block" else scaling)
    return (y if bias is None else y + bias).to(x.dtype).reshape(*x.shape[:-1], weight.shape[0])
