# mypy: allow-untyped-defs, allow-incomplete-defs
"""A product with the squared ReLU, or with its slope, as the epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import count_rows
from popcorn.impls._nonlinear_tl import squared_relu
from popcorn.impls._products_tl import tilings
from popcorn.impls._products_tl.operands import (
    Weights,
    add_product,
    columns,
    load_rows,
    load_weight,
    ragged,
    rows_of,
    store_rows,
)
from popcorn.impls._products_tl.schedule import Groups, steps, tile_position


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _rectifying_kernel(
    X, W, H, Out, rows, inputs, outputs, INPUT_FIRST: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr, FLATTEN: tl.constexpr,
):  # fmt: skip
    height, width, count = tl.cdiv(rows, ROWS), tl.cdiv(outputs, COLS), steps(inputs, DEPTH)
    for tile in tl.range(tl.program_id(0), height * width, tl.num_programs(0), flatten=FLATTEN):
        tile_row, tile_col = tile_position(tile, height, width)
        span = (0, rows, tile_row * ROWS)
        own, first_col = rows_of(span, inputs, ROWS), tile_col * COLS
        total = tl.zeros((ROWS, COLS), tl.float32)
        for step in range(count):
            x = load_rows(X, span, own, step * DEPTH, inputs, DEPTH)
            weight = load_weight(W, 0, (step * DEPTH, first_col), (inputs, outputs), DEPTH, COLS, INPUT_FIRST)
            total = add_product(total, x, weight)
        for part in tl.static_range(PARTS):
            product, col = columns(total, part, PARTS), first_col + part * (COLS // PARTS)
            if H is None:
                out = squared_relu(product)[0]
            else:
                h = load_rows(H, span, rows_of(span, outputs, ROWS), col, outputs, COLS // PARTS)
                out = 2 * product * tl.sqrt(h.to(tl.float32))
            store_rows(Out, span, col, outputs, out)


def rectify(x: Tensor, weights: Weights, h: Tensor | None = None) -> Tensor:
    """relu(x · weights)², as a matrix. With such a result as h, x · weights times its slope 2·√h instead."""
    groups = Groups(count_rows(x))
    weights, kind, itemsize = tilings.classify(x, weights, groups)
    tiling = tilings.product(kind, itemsize)
    warps, stages, rows, cols, depth, parts, tma = tiling
    if h is not None and tma:
        parts *= 2  # to leave registers for h
    out = x.new_empty((groups.rows, weights.outputs))
    _rectifying_kernel(
        tiling.programs(groups.most_tiles(rows) * -(-weights.outputs // cols), x.get_device()),
        warps,
        (ragged(x, rows, depth, tma), weights.operands(depth, cols, tma)[0], h, ragged(out, rows, cols // parts, tma)),
        (groups.rows, weights.inputs, weights.outputs),
        (),
        (weights.input_first, rows, cols, depth, parts, tma),
        stages,
    )
    return out
