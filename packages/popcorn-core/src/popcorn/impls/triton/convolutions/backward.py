# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"
"""The filter's gradients. What went into the activation is worked out again from x."""

from typing import Any

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, as_rows, dense_if_given, empty_rows
from popcorn.impls.triton.common.activation_functions import silu
from popcorn.impls.triton.common.tiles import Sums, aligned, count_shares, put_share, strip, unit_of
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
from popcorn.plugin import dense


@Launcher
@triton.jit(do_not_specialize=["sequences", "seq", "span", "width", "x_stride", "dy_stride", "total"])
def _backward_kernel(
    DY, DFinal, X, Weight, Bias, State, Offsets, DX, DState, DWeight, DBias, Shares,
    sequences, seq, span, width, x_stride, dy_stride, total,
    TAPS: tl.constexpr, SILU: tl.constexpr, UNIT: tl.constexpr, COLS: tl.constexpr,
    STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """z is the filter's output. Token t's dz completes the gradient of token t − (TAPS − 1), so a program walks that
    far past the end of its piece."""
    col, exists, share, shares = strip(width, UNIT, COLS)
    taps = load_taps(Weight, col, exists, TAPS)
    bias = 0.0 if Bias is None else tl.load(Bias + col, exists, 0.0).to(tl.float32)
    zero = tl.zeros((COLS,), tl.float32)
    dtaps, dbias = _repeated(zero, TAPS), zero
    lowest, beyond = own_sequences(Offsets, share, span, sequences, seq)
    for n in range(lowest, beyond):
        first, length, start, end = own_piece(Offsets, n, share, span, seq)
        reach = tl.minimum(end + (TAPS - 1), length)
        history, dz_history = (), _repeated(zero, TAPS - 1)
        if X is not None:
            history = load_history(X, State, n, first, start, x_stride, width, col, exists, TAPS, UNIT)
        for t in tl.range(start, end + (TAPS - 1), STEP, num_stages=STAGES):
            window, dzs = history, dz_history
            if X is not None:
                window += load_tokens(X, first, t, reach, x_stride, col, exists, STEP, UNIT)
            dys = load_tokens(DY, first, t, reach, dy_stride, col, exists, STEP, UNIT)
            if DX is not None:
                target = token_at(DX, first, t - (TAPS - 1), width, UNIT) + col
            for i in tl.static_range(STEP):
                dz = dys[i].to(tl.float32)
                if SILU:
                    dz *= silu(filtered(bias, taps, window, i, 1, TAPS))[1]
                dzs += (dz,)
                if DWeight is not None:
                    own = tl.where(i < end - t, dz, 0.0)
                    dtaps, dbias = _accumulate(dtaps, own, window, i, TAPS), dbias + own
                done = t + i - (TAPS - 1)
                is_token, is_state = (done >= start) & (done < end), (done < 0) & (start == 0)
                dx = 0.0
                if DFinal is not None:
                    source = token_at(DFinal, n * (TAPS - 1), t + i - length, width, UNIT)
                    dx = tl.load(source + col, exists & (t + i >= length) & (done < length), 0.0).to(tl.float32)
                dx = filtered(dx, taps, dzs, i + TAPS - 1, -1, TAPS)
                if DX is not None:
                    tl.store(target, dx, exists & is_token)
                    target += aligned(width, UNIT)
                if DState is not None:
                    tl.store(token_at(DState, n * (TAPS - 1), t + i, width, UNIT) + col, dx, exists & is_state)
            dz_history = latest(dzs, STEP, TAPS)
            if X is not None:
                history = latest(window, STEP, TAPS)
    if DWeight is not None:
        for i in tl.static_range(TAPS):
            put_share(DWeight, Shares, share, shares, total, 0, col * TAPS + i, dtaps[i], exists)
    if DBias is not None:
        put_share(DBias, Shares, share, shares, total, width * TAPS, col, dbias, exists)


@triton.jit
def _repeated(x, TIMES: tl.constexpr):
    copies = ()
    for _ in tl.static_range(TIMES):
        copies += (x,)
    return copies


@triton.jit
def _accumulate(dtaps, dz, window, AT: tl.constexpr, TAPS: tl.constexpr):
    sums = ()
    for i in tl.static_range(TAPS):
        sums += (dtaps[i] + dz * window[AT + i].to(tl.float32),)
    return sums


@tunable
def _backward_tiling(itemsize: int, weighted: bool) -> list[tuple[int, int, int, int, int]]:
    """Warps, channels for each thread, tokens for each step, warps for each multiprocessor, and stages.

    With 0 warps for each multiprocessor, each program takes one step, which suits only calls without weights.
    """
    shifts = [(4, 8, 8, 0, 1), (2, 8, 8, 0, 1), (8, 8, 8, 0, 1), (4, 4, 8, 0, 1), (4, 8, 4, 0, 1)]
    return [(4, 4, 4, 16, 3), *([] if weighted else shifts)]


def backward(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (x, weight, bias, state, offsets), (activate, final_state) = saved, constants[5:]
    (dy, dy_stride), dfinal = as_rows(grads[0]), dense(grads[1]) if final_state else None
    (sequences, seq, places), width, device = count_sequences(dy, offsets), dy.shape[-1], dy.get_device()
    taps = 2 if weight is None else weight.shape[1]
    x, x_stride = (None, 0) if x is None else as_rows(x)
    warps, channels, step, resident, stages = _backward_tiling(device, dy.element_size(), weight is not None)
    warps, cols = strip_for(width, warps, channels)
    strips = -(-width // cols)
    effort = places - sequences + 8 * (sequences - 1)  # in tokens; each new sequence waits for memory again
    shares = count_shares(device, effort, strips, effort // 16, resident // warps) if resident else max(1, places)
    # With the tokens past its end, a span is a whole number of steps.
    span = -(-(max(1, -(-places // shares)) + taps - 1) // step) * step - (taps - 1)
    shares = max(1, -(-places // span))
    dx = empty_rows(dy) if needs[0] else None
    dstate = dy.new_empty(state_shape(sequences, weight, width)) if needs[3] else None
    sums = Sums([weight, bias], needs[1] or needs[2], shares)
    _backward_kernel(
        shares * strips,
        warps,
        (dy, dfinal, x, *map(dense_if_given, (weight, bias, state, offsets)), dx, dstate, *sums.grads, sums.buffer),
        (sequences, seq, span, width, x_stride, dy_stride, sums.total),
        (),
        (taps, activate, unit_of(width, x_stride, dy_stride), cols, step, stages),
    )
    return dx, *sums.finish(), dstate
