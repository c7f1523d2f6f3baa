"""Matrix products. QuACK's autotuner is left off, as it compiles dozens of kernels for each shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_quack._backend import COUNTED_ROWS, COUNTED_TOKENS, HALF, QUACK, aligned
from popcorn_quack._library import quack
from popcorn_quack._rows import matrix


def gemm(a: Tensor, b: Tensor, **options: Any) -> Tensor:
    return quack("gemm_interface").gemm(a, b, tuned=False, **options)


def _either_major(weight: Tensor) -> Tensor:
    """The weight, dense by rows or by columns, so that a linear layer's transposed weight is not copied."""
    return dense(weight.mT).mT if weight.mT.is_contiguous() else dense(weight)


def _operand_grads(needs: Sequence[bool], dy: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0) -> list[Tensor | None]:
    return [gemm(dy, b.mT, alpha=alpha) if needs[0] else None, gemm(a.mT, dy, alpha=alpha) if needs[1] else None]


def _matmul_fwd(needs: Sequence[bool], a: Tensor, b: Tensor, activation: str) -> Any:
    a, b = matrix(a), _either_major(b)
    with device_of(a):
        if not activation:
            return gemm(a, b), (a, b, None)
        _, y = quack("gemm_interface").gemm_act(a, b, activation=activation, store_preact=False, tuned=False)
    return y, (a, b, y)


def _matmul_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    (dy,), (a, b, y), activation = grads, saved, constants[-1]
    if activation == "relu":
        dy = torch.ops.aten.threshold_backward(dy, y, 0)
    elif activation == "tanh":
        dy = torch.ops.aten.tanh_backward(dy, y)
    return _operand_grads(needs, matrix(dy), a, b)


_matmul = differentiable(_matmul_fwd, _matmul_bwd)


@QUACK.implements(
    "matmul",
    HALF,
    COUNTED_ROWS,
    *aligned("inner", "cols"),
    Rule("has epilogues for relu and tanh only", lambda activation: activation in ("", "relu", "tanh")),
)
def matmul(a: Tensor, b: Tensor, activation: str) -> Tensor:
    return _matmul(a, b, activation)


def _addmm_fwd(needs: Sequence[bool], x: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> Any:
    a, b = matrix(a), _either_major(b)
    with device_of(a):
        if not beta:  # x may hold NaN
            return gemm(a, b, alpha=alpha), (a, b)
        return quack("gemm_interface").gemm_add(a, b, matrix(x), alpha=alpha, beta=beta, tuned=False), (a, b)


def _addmm_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    dy, (a, b), (alpha, beta) = matrix(grads[0]), saved, constants[-2:]
    return beta * dy if needs[0] else None, *_operand_grads(needs[1:], dy, a, b, alpha)


_addmm = differentiable(_addmm_fwd, _addmm_bwd)


@QUACK.implements("addmm", HALF, COUNTED_ROWS, *aligned("inner", "cols"))
def addmm(x: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
    return _addmm(x, a, b, float(alpha), float(beta))


def _grouped_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, offsets: Tensor) -> Any:
    x, weight, offsets = matrix(x), _either_major(weight), dense(offsets.int())
    with device_of(x):
        return gemm(x, weight, cu_seqlens_m=offsets), (x, weight, offsets)


def _grouped_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    dy, (x, weight, offsets) = matrix(grads[0]), saved
    dx = gemm(dy, weight.mT, cu_seqlens_m=offsets) if needs[0] else None
    return dx, gemm(x.mT, dy, cu_seqlens_k=offsets) if needs[1] else None


_grouped = differentiable(_grouped_fwd, _grouped_bwd)


@QUACK.implements("grouped_matmul", HALF, COUNTED_TOKENS, *aligned("inner", "cols"))
def grouped_matmul(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return _grouped(x, weight.to(x.dtype), offsets)
