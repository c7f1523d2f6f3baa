"""Launches the grouped products of `grouped.cu`.

Rows are [rows, 1, width] and weights [groups, height, 1, width], which are the shapes that tensor maps take.
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from popcorn._runtime.tensor_maps import launch_with_maps
from popcorn.impls._layout import cast, multiprocessors, shared_bytes
from popcorn.impls.cuda.common.kernel import hopper_kernel
from popcorn.plugin import dense

_kernel = hopper_kernel("grouped.cu", "grouped_product", ["704s"])
_TAIL = struct.Struct("3i2f")

PLAIN, GATE, GATE_GRADIENT, _OUTER_TRANSPOSED, _OUTER_DIRECT = range(5)  # `Kind` in grouped_epilogues.cuh


class Groups(NamedTuple):
    offsets: Tensor  # int32: the bounds of the groups, and then a zero
    sources: Tensor | None = None  # the token of each row


class Weight(NamedTuple):
    matrices: Tensor
    input_first: bool

    @staticmethod
    def of(weight: Tensor, dtype: torch.dtype, input_first: bool) -> "Weight":
        return Weight(dense(cast(weight, dtype)).unsqueeze(2), input_first)

    def transposed(self) -> "Weight":
        return Weight(self.matrices, not self.input_first)


class Operands(NamedTuple):
    """What an epilogue reads and writes, as `Arguments` in grouped.cuh has it."""

    bias: Tensor | None = None
    out: Tensor | None = None
    z: Tensor | None = None
    h: Tensor | None = None
    shares: Tensor | None = None
    terms: Tensor | None = None


def new_rows(like: Tensor, count: int, width: int) -> Tensor:
    return like.new_empty((count, 1, width))


def _launch(
    kind: int, clamped: bool, input_first: bool, maps: list[tuple[Tensor, int]], groups: Groups,
    tokens: Tensor | None, operands: Operands, *scalars: float,
) -> None:  # fmt: skip
    """A block for each multiprocessor. It may start while the kernel before it runs."""
    device, gathers = groups.offsets.get_device(), tokens is not None
    variant = maps[0][0].dtype, kind, clamped, input_first, gathers
    cluster = 1 if gathers and kind < _OUTER_TRANSPOSED else 2
    launch = _kernel(device, variant, 384, shared_bytes(device), cluster, early=True)
    result = next(x for x in (operands.z, operands.out, operands.h) if x is not None)
    maps = [*maps, (result if result.shape[1:-1] == (1,) else result.view(-1, 1, result.shape[-1]), 64)]
    blocks, tail = min(_kernel.resident(launch), multiprocessors(device)), _TAIL.pack(len(groups.offsets) - 2, *scalars)
    launch_with_maps(launch, blocks, maps, (*groups, tokens, *operands), tail)


def multiply(
    kind: int, x: Tensor, weight: Weight, groups: Groups, operands: Operands, clamp: tuple[float, float] | None = None
) -> None:
    """Each row times its group's matrix. If x is [tokens, width], the rows are gathered from it."""
    matrices, input_first = weight
    gathers, halves, depth = x.ndim == 2, kind == GATE and not clamp, x.shape[-1]
    width = matrices.shape[3 if input_first else 1] // (1 + halves)
    maps = [(matrices, 32 if halves else 64), (matrices, 64) if gathers else (x, 32)]
    tokens, scalars = x if gathers else None, (width, depth, *(clamp or (1, 0)))
    _launch(kind, clamp is not None, input_first, maps, groups, tokens, operands, *scalars)


def weight_gradient(out: Tensor, x: Tensor, rows: Tensor, groups: Groups, x_first: bool) -> Tensor:
    """Each group's xᵀ · rows if `x_first`, or else its transpose. x may be tokens, as in `multiply`."""
    kind, tokens = _OUTER_DIRECT if x_first else _OUTER_TRANSPOSED, x if x.ndim == 2 else None
    maps = [(x if tokens is None else rows, 64), (rows, 64)]
    _launch(kind, False, False, maps, groups, tokens, Operands(out=out), x.shape[-1], rows.shape[-1], 1, 0)
    return out
