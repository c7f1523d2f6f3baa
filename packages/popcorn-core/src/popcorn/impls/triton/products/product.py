# mypy: allow-untyped-defs, allow-incomplete-defs
"""Each group's rows times its own matrix."""

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.common.activation_functions import squared_relu
from popcorn.impls.triton.products import tilings
from popcorn.impls.triton.products.operands import (
    Weights,
    add_product,
    columns,
    load_rows,
    load_weight,
    ragged,
    rows_of,
    store_rows,
)
from popcorn.impls.triton.products.schedule import Groups, group_layout, locate, steps, tile_position


@Launcher
@triton.jit(do_not_specialize=["rows", "groups"])
def _product_kernel(
    X, X2, W, W2, Bias, Rectified, Offsets, Out, rows, groups, inputs, outputs,
    INPUT_FIRST: tl.constexpr, PACKED: tl.constexpr, CHECK: tl.constexpr, RECTIFY: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr, FLATTEN: tl.constexpr,
):  # fmt: skip
    surveyed, height, origin = group_layout(Offsets, groups, rows, ROWS, GROUPS, CHECK)
    width, count = tl.cdiv(outputs, COLS), steps(inputs, DEPTH)
    every = count if X2 is None else 2 * count
    tl.assume(every > 0)
    for tile in tl.range(tl.program_id(0), height * width, tl.num_programs(0), flatten=FLATTEN):
        tile_row, tile_col = tile_position(tile, height, width)
        group, span = locate(surveyed, tile_row, ROWS)
        own, first_col, matrix = rows_of(span, inputs, ROWS), tile_col * COLS, group * (1 + PACKED)
        total = tl.zeros((ROWS, COLS), tl.float32)
        for step in range(every):
            # The loop has one `tl.dot`, because Triton synchronises between two that share an accumulator.
            left, right, which, first = X, W, matrix, step * DEPTH
            if X2 is not None:  # noqa: SIM102
                if step >= count:
                    left, right, which, first = X2, W2, matrix + PACKED, (step - count) * DEPTH
            x = load_rows(left, span, own, first, inputs, DEPTH)
            weight = load_weight(right, which, (first, first_col), (inputs, outputs), DEPTH, COLS, INPUT_FIRST)
            total = add_product(total, x, weight)
        if CHECK:
            total += origin
        if Bias is not None:
            col = first_col + tl.arange(0, COLS)[None, :]
            total += tl.load(Bias + col, col < outputs).to(tl.float32)
        for part in tl.static_range(PARTS):
            out, start = columns(total, part, PARTS), first_col + part * (COLS // PARTS)
            if RECTIFY:
                out = squared_relu(out)[0]
            if Rectified is not None:
                h = load_rows(Rectified, span, rows_of(span, outputs, ROWS), start, outputs, COLS // PARTS)
                out = 2 * out * tl.sqrt(h.to(tl.float32))
            store_rows(Out, span, start, outputs, out)


def multiply(
    out: Tensor,
    x: Tensor,
    weights: Weights,
    groups: Groups,
    x2: Tensor | None = None,
    bias: Tensor | None = None,
    check: bool = False,
    rectify: bool = False,
    rectified: Tensor | None = None,
) -> Tensor:
    """Fills `out` with x · weights.first + x2 · weights.second + bias. With `check`, bad offsets give NaN.

    `rectify` applies the squared ReLU to that. Given such a result h as `rectified`, it is scaled by the slope 2·√h.
    """
    device, inputs, outputs = x.get_device(), weights.inputs, weights.outputs
    weights, kind, itemsize = tilings.classify(x, weights, groups)
    tiling = tilings.product(kind, itemsize)
    warps, stages, rows, cols, depth, parts, tma = tiling
    if rectified is not None and tma:
        parts *= 2  # to leave registers for it
    _product_kernel(
        tiling.programs(groups.most_tiles(rows) * -(-outputs // cols), device),
        warps,
        (
            ragged(x, rows, depth, tma),
            ragged(x2, rows, depth, tma),
            *weights.operands(depth, cols, tma),
            bias,
            rectified,
            groups.offsets,
            ragged(out, rows, cols // parts, tma),
        ),
        (groups.rows, groups.number, inputs, outputs),
        (),
        (weights.input_first, int(weights.packed), check, rectify, groups.block, rows, cols, depth, parts, tma),
        stages,
    )
    return out
