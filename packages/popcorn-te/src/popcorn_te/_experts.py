"""The grouped product of TE's `GroupedLinear`: one cuBLAS call for each group, spread over several streams."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_te._backend import HALF, TE
from popcorn_te._library import engine


def _products(
    left: Sequence[Tensor], right: Sequence[Tensor], out: Sequence[Tensor], layout: str, sizes: list[int]
) -> None:
    """out_g = left_g right_g. cuBLAS is column-major, so the right operand comes first, also in `layout`."""
    engine("cpp_extensions.gemm").general_grouped_gemm(
        list(right), list(left), list(out), [None] * len(out), out[0].dtype, layout=layout, m_splits=sizes
    )


def _forward(needs: Sequence[bool], x: Tensor, weight: Tensor, sizes: list[int]) -> Any:
    x, weight, y = dense(x), dense(weight), x.new_empty(len(x), weight.shape[2])
    with device_of(x):
        _products(x.split(sizes), weight.unbind(), y.split(sizes), "NN", sizes)
    return y, (x, weight)


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    (x, weight), sizes = saved, constants[-1]
    dy, dx, dweight = dense(grads[0]).split(sizes), None, None
    if needs[0]:
        dx = torch.empty_like(x)
        _products(dy, weight.unbind(), dx.split(sizes), "TN", sizes)
    if needs[1]:
        dweight = torch.empty_like(weight)  # TE clears the matrices of empty groups
        _products(x.split(sizes), dy, dweight.unbind(), "NT", sizes)
    return dx, dweight


_grouped = differentiable(_forward, _backward)


@TE.implements(
    "grouped_matmul",
    HALF,
    Rule(
        "needs inner and cols divisible by 8, to keep each group aligned",
        lambda inner, cols: inner % 8 == cols % 8 == 0,
    ),
)
def grouped_matmul(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return _grouped(x, weight.to(x.dtype), offsets.diff().tolist())
