# mypy: allow-untyped-defs, allow-incomplete-defs
"""The two products before SwiGLU, with the activation as their epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.common.activation_functions import silu
from popcorn.impls.triton.products import tilings
from popcorn.impls.triton.products.operands import (
    Weights,
    add_product,
    columns,
    either,
    load_rows,
    load_weight,
    ragged,
    rows_of,
    store_rows,
)
from popcorn.impls.triton.products.schedule import Groups, group_layout, locate, steps, tile_position


@Launcher
@triton.jit(do_not_specialize=["rows", "groups", "top_k"])
def _gate_kernel(
    X, Slots, Gate, Up, Offsets, A, B, H, rows, groups, top_k, inputs, outputs,
    INPUT_FIRST: tl.constexpr, PACKED: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    surveyed, height, _ = group_layout(Offsets, groups, rows, ROWS, GROUPS, False)
    width, count = tl.cdiv(outputs, COLS), steps(inputs, DEPTH)
    for tile in range(tl.program_id(0), height * width, tl.num_programs(0)):
        tile_row, tile_col = tile_position(tile, height, width)
        group, span = locate(surveyed, tile_row, ROWS)
        sources, first_col, matrix = rows_of(span, inputs, ROWS, Slots, top_k), tile_col * COLS, group * (1 + PACKED)
        gate, up = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
        for step in range(count):
            x, corner = load_rows(X, span, sources, step * DEPTH, inputs, DEPTH), (step * DEPTH, first_col)
            gate_weight = load_weight(Gate, matrix, corner, (inputs, outputs), DEPTH, COLS, INPUT_FIRST)
            up_weight = load_weight(Up, matrix + PACKED, corner, (inputs, outputs), DEPTH, COLS, INPUT_FIRST)
            gate, up = add_product(gate, x, gate_weight), add_product(up, x, up_weight)
        for part in tl.static_range(PARTS):
            a, b, col = columns(gate, part, PARTS), columns(up, part, PARTS), first_col + part * (COLS // PARTS)
            if A is not None:
                store_rows(A, span, col, outputs, a)
                store_rows(B, span, col, outputs, b)
            store_rows(H, span, col, outputs, silu(a)[0] * b)


@triton.jit
def _pack(x):
    """Two 16-bit numbers to a register, which the compiler doesn't do for what a loop carries."""
    even, odd = x.to(tl.uint16, bitcast=True).to(tl.uint32).reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return even | (odd << 16)


@triton.jit
def _unpack(pairs, dtype: tl.constexpr):
    halves = tl.join(pairs, pairs >> 16).reshape(pairs.shape[0], 2 * pairs.shape[1])
    return halves.to(tl.uint16).to(dtype, bitcast=True)


@Launcher
@triton.jit(do_not_specialize=["rows", "groups", "top_k"])
def _alternating_kernel(
    X, Slots, Gate, Up, Offsets, A, B, H, rows, groups, top_k, inputs, outputs,
    INPUT_FIRST: tl.constexpr, PACKED: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """One loop takes a tile's two products in turn, so the tile can be twice as wide and its loads never pause."""
    dtype: tl.constexpr = H.dtype
    surveyed, height, _ = group_layout(Offsets, groups, rows, ROWS, GROUPS, False)
    width, count = tl.cdiv(outputs, COLS), steps(inputs, DEPTH)
    a, total = _pack(tl.zeros((ROWS, COLS), dtype)), tl.zeros((ROWS, COLS), tl.float32)
    tile, step, group, first_col = tl.program_id(0), 0, 0, 0
    span = (group, group, group)
    sources = rows_of(span, inputs, ROWS)
    for _step in range(2 * count * tl.cdiv(height * width - tl.program_id(0), tl.num_programs(0))):
        if step == 0:
            tile_row, tile_col = tile_position(tile, height, width)
            group, span = locate(surveyed, tile_row, ROWS)
            sources, first_col = rows_of(span, inputs, ROWS, Slots, top_k), tile_col * COLS
            tile += tl.num_programs(0)
        second = step >= count
        first, matrix = (step - second * count) * DEPTH, group * (1 + PACKED) + second * PACKED
        x = load_rows(X, span, sources, first, inputs, DEPTH)
        weight = load_weight(
            either(second, Gate, Up), matrix, (first, first_col), (inputs, outputs), DEPTH, COLS, INPUT_FIRST
        )
        total = add_product(total, x, weight)
        if first == (count - 1) * DEPTH:
            b = total.to(dtype)
            if A is not None:
                for part in tl.static_range(PARTS):
                    store_rows(
                        either(second, A, B), span, first_col + part * (COLS // PARTS), outputs, columns(b, part, PARTS)
                    )
            if second:
                for part in tl.static_range(PARTS):
                    h = silu(_unpack(columns(a, part, PARTS), dtype).to(tl.float32))[0] * columns(b, part, PARTS)
                    store_rows(H, span, first_col + part * (COLS // PARTS), outputs, h)
            a, total = _pack(b), tl.zeros((ROWS, COLS), tl.float32)
        step = tl.where(step == 2 * count - 1, 0, step + 1)


def gate(
    x: Tensor, weights: Weights, groups: Groups, keep: bool, slots: Tensor | None = None, top_k: int = 1
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """h = silu(a) · b, and if `keep` the projections a and b. With `slots`, row i is x[slots[i] // top_k]."""
    device, inputs, outputs = x.get_device(), weights.inputs, weights.outputs
    weights, kind, itemsize = tilings.classify(x, weights, groups)
    tiling = tilings.gate(kind, itemsize)
    warps, stages, rows, cols, depth, parts, tma = tiling
    h = x.new_empty((groups.rows, outputs))
    a, b = (torch.empty_like(h), torch.empty_like(h)) if keep else (None, None)
    operands = weights.operands(depth, cols, tma)
    (_alternating_kernel if tma else _gate_kernel)(
        tiling.programs(groups.most_tiles(rows) * -(-outputs // cols), device),
        warps,
        (
            ragged(x, rows, depth, tma and slots is None),
            slots,
            *operands,
            groups.offsets,
            *[ragged(out, rows, cols // parts, tma) for out in (a, b, h)],
        ),
        (groups.rows, groups.number, top_k, inputs, outputs),
        (),
        (weights.input_first, int(weights.packed), groups.block, rows, cols, depth, parts),
        stages,
    )
    return h, a, b
