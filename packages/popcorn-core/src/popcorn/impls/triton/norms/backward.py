"""Launches the backward pass of the RMS, layer and L2 norms."""

import torch
from torch import Tensor

from popcorn._runtime.launch import can_start_early
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import (
    Tensors,
    block_for,
    count_rows,
    dense_if_given,
    empty_rows,
    multiprocessors,
    shared_bytes,
)
from popcorn.impls.triton.norms.forward import Norm
from popcorn.impls.triton.norms.held_backward import held_kernel
from popcorn.impls.triton.norms.sums import add_shares, empty_shares
from popcorn.impls.triton.norms.tiles import cut, read_as_rows, spread
from popcorn.impls.triton.norms.wide_backward import column_kernel, row_kernel

_WIDEST_RECOMPUTED = 8192
_WIDEST_HELD = 16384
_FEW_TOKENS = 64
_SCRATCH_BYTES = 16384  # for sums across warps


@tunable
def _held_settings(block: int, itemsize: int, inputs: int, sums: int) -> list[tuple[int, int, int, int]]:
    """Elements for each thread, the fewest warps, programs for each multiprocessor (0 for one a tile) and stages."""
    resident, stages = max(1, 8192 // max(block, 4096)), 3 if block * itemsize * inputs <= 98304 else 2
    found = [
        (32, 4, resident, stages),
        (16, 4, resident, stages),
        (16, 8, 1, stages + 1),
        (32, 4, resident, stages + 1),
    ]
    found += [(16, 4, 2 * resident, stages), (8, 4, 2 * resident, stages)] * (block <= 2048)
    return found + [(16, 4, 0, 1)] * (not sums)


@tunable
def _wide_settings(itemsize: int) -> list[tuple[int, int, int, int, int]]:
    """Warps and block along the rows; then warps, block and programs for each multiprocessor down the columns."""
    return [(16, 8192, 8, 2048, 4), (8, 4096, 4, 2048, 4), (16, 4096, 4, 1024, 8), (8, 2048, 8, 4096, 2)]


def empty_stats(norm: Norm, x: Tensor, needs: tuple[bool, bool, bool]) -> Tensor | None:
    """Room for the statistics that the backward pass will want. It may be empty, so one kernel serves any batch."""
    tokens, always = count_rows(x), x.shape[-1] > _WIDEST_RECOMPUTED * norm.groups
    if not (any(needs) if always else needs[2]):
        return None
    return x.new_empty((tokens * norm.groups if always or tokens <= _FEW_TOKENS else 0, 2), dtype=torch.float32)


def backward(
    norm: Norm,
    needs: tuple[bool, bool, bool],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Tensor | None,
    dy: Tensor,
    *,
    gate: Tensor | None = None,
    dtotal: Tensor | None = None,
    y: Tensor | None = None,
) -> Tensors:
    """The gradients of x, the gate, the weight and the bias; `needs` has one entry for the last two. Fills `y`."""
    width, tokens = x.shape[-1] // norm.groups, count_rows(x)
    wanted = zip((x, gate, weight, bias), (*needs, needs[2]), strict=True)
    gradients = tuple(empty_rows(one) if need and one is not None else None for one, need in wanted)
    rows, strides = zip(*(read_as_rows(one, width) for one in (x, dy, gate, dtotal)), strict=True)
    inputs = *rows, dense_if_given(weight), dense_if_given(bias), stats
    (_launch_held if width <= _WIDEST_HELD else _launch_wide)(norm, width, tokens, inputs, strides, y, gradients)
    return gradients


def _launch_held(
    norm: Norm, width: int, tokens: int, inputs: Tensors, strides: tuple[int, ...], y: Tensor | None, gradients: Tensors
) -> None:
    x, (dweight, dbias) = inputs[0], gradients[2:]
    device, streams = x.get_device(), sum(one is not None for one in inputs[:4])
    sums = (dweight is not None) + (dbias is not None)
    per_thread, warps, resident, stages = _held_settings(device, block_for(width), x.element_size(), streams, sums)
    tile = cut(width, per_thread, warps, _WIDEST_HELD)
    tile_bytes = tile.rows * tile.head * x.element_size() * streams
    stages = min(stages, 1 + (shared_bytes(device) - _SCRATCH_BYTES) // tile_bytes)  # later tiles wait in shared memory
    programs = spread(tokens, norm.groups, tile.rows, resident * multiprocessors(device) or 2**31)
    count = programs * tile.rows // norm.groups if norm.groups > 1 else programs
    strip = min(block_for(width), max(16, block_for(width * norm.groups) // 64), 256)
    strips = 0
    if sums and tokens <= _FEW_TOKENS:
        count, strips = 0, -(-width // strip) * norm.groups
    shares = empty_shares(x, (dweight, count), (dbias, count))
    recompute, overlap = width <= _WIDEST_RECOMPUTED, can_start_early(device)
    held_kernel(
        programs + strips,
        tile.warps,
        (*inputs, y, *gradients, shares),
        (tokens, programs, count, *strides),
        (float(norm.eps), float(norm.offset)),
        (norm.kind, norm.activation, width, norm.groups, *tile[1:], stages, strip, recompute, overlap),
        1,
        min(255, 2048 // (resident * tile.warps) // 8 * 8) if 0 < resident * tile.warps <= 64 else None,
    )
    if shares is not None and count:
        add_shares(shares, (dweight, count), (dbias, count))


def _launch_wide(
    norm: Norm, width: int, tokens: int, inputs: Tensors, strides: tuple[int, ...], y: Tensor | None, gradients: Tensors
) -> None:
    (x, dy, gate, _, weight, bias, stats), (dx, dgate, dweight, dbias) = inputs, gradients
    row_warps, row_block, warps, block, resident = _wide_settings(x.get_device(), x.element_size())
    floats, constants = (float(norm.offset),), (norm.kind, norm.activation, width, norm.groups)
    projections = None if dx is None else torch.empty_like(stats)
    if projections is not None:
        tensors = x, dy, gate, weight, bias, stats, projections
        row_kernel(tokens * norm.groups, row_warps, tensors, strides[:3], floats, (*constants, row_block))
    blocks = -(-width // block) * norm.groups
    count = spread(tokens, 1, 1, resident * multiprocessors(x.get_device()) // blocks)
    shares = empty_shares(x, (dweight, count), (dbias, count))
    written = y, dx, dgate, shares
    column_kernel(
        count * blocks, warps, (*inputs, projections, *written), (tokens, count, *strides), floats, (*constants, block)
    )
    if shares is not None:
        add_shares(shares, (dweight, count), (dbias, count))
