# mypy: allow-untyped-defs, allow-incomplete-defs
"""The filter's outputs and the final states, in one launch."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, as_rows, dense_if_given, empty_rows, multiprocessors
from popcorn.impls.triton.common.activation_functions import silu
from popcorn.impls.triton.common.tiles import aligned, strip, unit_of
from popcorn.impls.triton.convolutions.walk import (
    count_sequences,
    filtered,
    latest,
    load_history,
    load_taps,
    load_tokens,
    own_piece,
    own_sequences,
    state_shape,
    strip_for,
    token_at,
)


@Launcher
@triton.jit(do_not_specialize=["sequences", "seq", "span", "width", "x_stride"])
def _forward_kernel(
    X, Weight, Bias, State, Offsets, Y, Final, sequences, seq, span, width, x_stride,
    TAPS: tl.constexpr, SILU: tl.constexpr, UNIT: tl.constexpr, COLS: tl.constexpr,
    STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    col, exists, share, _shares = strip(width, UNIT, COLS)
    taps = load_taps(Weight, col, exists, TAPS)
    bias = 0.0 if Bias is None else tl.load(Bias + col, exists, 0.0).to(tl.float32)
    lowest, beyond = own_sequences(Offsets, share, span, sequences, seq)
    for n in range(lowest, beyond):
        first, length, start, end = own_piece(Offsets, n, share, span, seq)
        history = load_history(X, State, n, first, start, x_stride, width, col, exists, TAPS, UNIT)
        for t in tl.range(start, end, STEP, num_stages=STAGES):
            window = history + load_tokens(X, first, t, end, x_stride, col, exists, STEP, UNIT)
            target = token_at(Y, first, t, width, UNIT) + col
            for i in tl.static_range(STEP):
                y = filtered(bias, taps, window, i, 1, TAPS)
                if SILU:
                    y = silu(y)[0]
                tl.store(target, y, exists & (i < end - t))
                target += aligned(width, UNIT)
            history = latest(window, STEP, TAPS)
        if Final is not None and start == 0:
            last = load_history(X, State, n, first, length, x_stride, width, col, exists, TAPS, UNIT)
            for i in tl.static_range(TAPS - 1):
                tl.store(token_at(Final, n * (TAPS - 1), i, width, UNIT) + col, last[i], exists)


@tunable
def _forward_tiling(itemsize: int, weighted: bool) -> list[tuple[int, int, int, int, int]]:
    """Warps, channels for each thread, tokens for each step, the longest span, and stages."""
    shifts = [(4, 8, 8, 8, 1), (2, 8, 8, 8, 1), (8, 8, 8, 8, 1), (4, 4, 8, 8, 1), (4, 8, 4, 4, 1)]
    return [(4, 4, 8, 16, 1), *([] if weighted else shifts)]


def forward(
    needs: Needs,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    state: Tensor | None,
    offsets: Tensor | None,
    activate: bool,
    final_state: bool,
) -> tuple[Any, Tensors]:
    (sequences, seq, places), width, device = count_sequences(x, offsets), x.shape[-1], x.get_device()
    taps = 2 if weight is None else weight.shape[1]
    y, final = empty_rows(x), x.new_empty(state_shape(sequences, weight, width)) if final_state else None
    x_rows, x_stride = as_rows(x)
    warps, channels, step, longest, stages = _forward_tiling(device, x.element_size(), weight is not None)
    warps, cols = strip_for(width, warps, channels)
    strips = -(-width // cols)
    # A small call is cut finer, down to one token of one sequence, to occupy the device.
    span = max(2, min(longest, places * strips // (4 * multiprocessors(device))))
    _forward_kernel(
        -(-places // span) * strips,
        warps,
        (x_rows, *map(dense_if_given, (weight, bias, state, offsets)), y, final),
        (sequences, seq, span, width, x_stride),
        (),
        (taps, activate, unit_of(width, x_stride), cols, step if x.ndim == 3 else 1, stages),
    )
    if activate or needs[1] or needs[2]:
        return (y, final) if final_state else y, (x, weight, bias, state, offsets)
    return (y, final) if final_state else y, (None, weight, bias, None, offsets)
