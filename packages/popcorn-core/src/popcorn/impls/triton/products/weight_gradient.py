# mypy: allow-untyped-defs, allow-incomplete-defs
"""The gradient of each group's matrix. One program sums over all of a group's rows, so the order is fixed."""

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.products import tilings
from popcorn.impls.triton.products.operands import (
    add_product,
    columns,
    load_rows,
    matrices,
    ragged,
    rows_of,
    store_matrix,
)
from popcorn.impls.triton.products.schedule import Groups, steps, tile_position


@Launcher
@triton.jit(do_not_specialize=["rows", "groups", "half", "halves"])
def _weight_gradient_kernel(
    Left, Right, Offsets, Out, rows, groups, half, halves, left_width, right_width,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr, FLATTEN: tl.constexpr,
):  # fmt: skip
    height, width = tl.cdiv(left_width, ROWS), tl.cdiv(right_width, COLS)
    for tile in tl.range(tl.program_id(0), groups * height * width, tl.num_programs(0), flatten=FLATTEN):
        group, start, size = tile // (height * width), 0, rows
        if Offsets is not None:  # clamped, as they may be the caller's
            start = tl.minimum(tl.maximum(tl.load(Offsets + group), 0), rows).to(tl.int32)
            size = tl.minimum(tl.maximum(tl.load(Offsets + group + 1), start), rows).to(tl.int32) - start
        tile_row, tile_col = tile_position(tile % (height * width), height, width)
        total = tl.zeros((ROWS, COLS), tl.float32)
        for step in range(steps(size, DEPTH)):
            span = (start, size, step * DEPTH)
            left = load_rows(Left, span, rows_of(span, left_width, DEPTH), tile_row * ROWS, left_width, ROWS)
            right = load_rows(Right, span, rows_of(span, right_width, DEPTH), tile_col * COLS, right_width, COLS)
            total = add_product(total, left.T, right)
        for part in tl.static_range(PARTS):
            block, col = columns(total, part, PARTS), tile_col * COLS + part * (COLS // PARTS)
            store_matrix(Out, group * halves + half, tile_row * ROWS, col, left_width, right_width, block)


def weight_gradient(
    out: Tensor,
    x: Tensor,
    dy: Tensor,
    groups: Groups,
    input_first: bool,
    half: int | None = None,
) -> Tensor:
    """Fills `out` with xᵀ · dy for each group, or its transpose; with `half`, only that half of each matrix."""
    left, right = (x, dy) if input_first else (dy, x)
    device, height, width = x.get_device(), left.shape[-1], right.shape[-1]
    tiling = tilings.weight_gradient(tilings.kind(x, groups, height, width), x.element_size())
    warps, stages, rows, cols, depth, parts, tma = tiling
    parts *= out.element_size() // 2 if tma else 1  # each goes through shared memory
    _weight_gradient_kernel(
        tiling.programs(groups.number * -(-height // rows) * -(-width // cols), device),
        warps,
        (
            ragged(left, depth, rows, tma),
            ragged(right, depth, cols, tma),
            groups.offsets,
            matrices(out, height, width, rows, cols // parts) if tma else out,
        ),
        (groups.rows, groups.number, half or 0, 1 if half is None else 2, height, width),
        (),
        (rows, cols, depth, parts, tma),
        stages,
    )
    return out
