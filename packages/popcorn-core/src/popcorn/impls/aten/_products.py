"""Matrix products in the dtype of their operands, where the references widen them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn import _compat
from popcorn._ops._projection import project
from popcorn._ops.linear import EPILOGUES, swiglu_linear
from popcorn.impls.aten._backend import ATEN
from popcorn.plugin import Rule, dense

_NARROW = Rule("has nothing to add in float32", lambda dtype: dtype.itemsize == 2)


@ATEN.implements("addmm", _NARROW)
def addmm(x: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> Tensor:
    return torch.addmm(x, a, b, alpha=alpha, beta=beta).to(a.dtype)


@ATEN.implements("matmul", _NARROW)
def matmul(a: Tensor, b: Tensor, activation: str) -> Tensor:
    return EPILOGUES[activation](a @ b).to(a.dtype)


@ATEN.implements("swiglu_mlp", _NARROW)
def swiglu_mlp(x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    return swiglu_linear(project(x, gate_weight), project(x, up_weight), down_weight).float()


@ATEN.implements(
    "int8_int2_matmul",
    Rule(
        "needs inner and cols divisible by 8 on a GPU",
        lambda device, inner, cols: device == "cpu" or inner % 8 == cols % 8 == 0,
    ),
)
def int8_int2_matmul(a: Tensor, b: Tensor) -> Tensor:
    """cuBLAS needs more than 16 rows, and has its int8 kernels for every size only with b stored by column."""
    rows = len(a)
    return _compat.int_mm(dense(a if rows > 16 else F.pad(a, (0, 0, 0, 32 - rows))), dense(b.T).T)[:rows]
