# mypy: allow-untyped-defs, allow-incomplete-defs
"""`logsumexp` in Triton: one read forward, and one read and one write backward."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, as_rows
from popcorn.impls.triton.common.log_softmax_gradient import EACH_ROW, backward, empty_stats, store_stats
from popcorn.impls.triton.common.peeling import alignment
from popcorn.impls.triton.common.softmax_statistics import launches, own_rows, row_statistics, scan_tiling, split_rows
from popcorn.plugin import differentiable


@Launcher
@triton.jit(do_not_specialize=["rows", "width", "stride", "pieces", "merged"])
def _forward_kernel(
    X, Partial, Y, Stats, rows, width, stride, pieces, merged, scale,
    ALIGNMENT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    row = own_rows(pieces, ROWS)
    exists = row < rows
    peak, total, _ = row_statistics(
        X, Partial, row, exists, width, stride, pieces, merged, scale, False, False, ALIGNMENT, BLOCK, STAGES
    )
    if pieces == 1:
        log_total = tl.log(total)
        tl.store(Y + row, tl.where(peak == float("inf"), peak, scale * peak + log_total), exists)
        store_stats(Stats, row, exists, peak, log_total, 1.0, tl.full((), -1, tl.int32))


def _fwd(needs: Needs, x: Tensor, scale: float) -> tuple[Tensor, Tensors]:
    batch, seq, width = x.shape
    rows, (source, stride) = batch * seq, as_rows(x)
    y, stats = x.new_empty((batch, seq)), empty_stats(x, rows) if needs[0] else None
    warps, tile_rows, block, stages = scan_tiling(x, width)
    count, partial = split_rows(x, rows, width)
    for pieces, merged in launches(count):
        _forward_kernel(
            -(-rows // tile_rows) * pieces,
            warps,
            (source, partial, y, stats),
            (rows, width, stride, pieces, merged),
            (scale,),
            (alignment(width, stride), tile_rows, block, stages),
        )
    return y, (x, stats)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    return (backward(saved[0], saved[1], grads[0], EACH_ROW.value, constants[1]),)


_apply = differentiable(_fwd, _bwd)


def logsumexp(x: Tensor, scale: float | None = None) -> Tensor:
    if scale is None or scale > 0:
        return _apply(x, float(scale or 1))
    # The kernels need a positive scale, so its sign or its zero goes into x. Neither product rounds.
    return _apply(-x, -float(scale)) if scale else _apply(x * 0, 1.0)
