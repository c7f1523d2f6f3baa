# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"
"""`selective_scan` in Triton. A warp holds the states of a few channels in registers, and walks their tokens.

Training keeps the state before each chunk of tokens. The backward pass walks a chunk forward again, then back.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, block_for, dense_if_given, empty_rows
from popcorn.impls.triton.common.activation_functions import LOG2_E, log_logistic, silu
from popcorn.impls.triton.recurrences.tiles import find_sequence
from popcorn.plugin import differentiable

_CHUNK = tl.constexpr(8)  # tokens whose states fit the registers
_ENTRIES = 256  # of the state, for each warp


@triton.jit
def _read(X, at, inside):
    """Loads X as float32. Masked entries, and all of an absent X, are zero."""
    if X is None:  # noqa: SIM108
        x = tl.zeros(at.shape, tl.float32)
    else:
        x = tl.load(X + at, inside, 0.0).to(tl.float32)
    return x


@triton.jit
def _write(X, at, inside, value):
    if X is not None:
        tl.store(X + at, value, inside)


@triton.jit
def _locate(HIDDEN: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    """The program's sequence and strip; its rows of the state and its channels; their places in one state."""
    STRIPS: tl.constexpr = (HIDDEN + COLS - 1) // COLS
    sequence, strip = (tl.program_id(0) // STRIPS).to(tl.int64), tl.program_id(0) % STRIPS
    row, col = tl.arange(0, ROWS)[:, None], strip * COLS + tl.arange(0, COLS)[None, :]
    return sequence, strip, row, col, col * SIZE + row, (row < SIZE) & (col < HIDDEN)


@triton.jit
def _read_chunk(X, first, count, col, HIDDEN: tl.constexpr):
    """Loads a whole chunk up front, as the compiler cannot move a load ahead of an earlier token's store."""
    rows = ()
    for i in tl.static_range(_CHUNK):
        rows += (_read(X, (first + i) * HIDDEN + col, (i < count) & (col < HIDDEN)),)
    return rows


@triton.jit
def step_size(delta, bias, exists, SOFTPLUS: tl.constexpr):
    """The step size and its slope. A token past the end takes no step, which leaves the state as it is."""
    step, slope = delta + bias, 1.0
    if SOFTPLUS:
        step, slope = log_logistic(-step)
        step = -step
    return tl.where(exists, step, 0.0), tl.where(exists, slope, 0.0)


@Launcher
@triton.jit(do_not_specialize=["seq"])
def _forward_kernel(
    X, Delta, A, B, C, D, Z, Bias, First, Offsets, Y, Last, Kept, seq,
    SOFTPLUS: tl.constexpr, HIDDEN: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    sequence, _, row, col, entry, inside = _locate(HIDDEN, SIZE, ROWS, COLS)
    start, length, slot = find_sequence(Offsets, sequence, seq, _CHUNK)
    rates, skip, bias = _read(A, entry, inside) * LOG2_E, _read(D, col, col < HIDDEN), _read(Bias, col, col < HIDDEN)
    h = _read(First, sequence * (HIDDEN * SIZE) + entry, inside)
    for chunk in range(tl.cdiv(length, _CHUNK)):
        first, count = start + chunk * _CHUNK, length - chunk * _CHUNK
        xs, deltas = _read_chunk(X, first, count, col, HIDDEN), _read_chunk(Delta, first, count, col, HIDDEN)
        zs = _read_chunk(Z, first, count, col, HIDDEN)
        bs, cs = _read_chunk(B, first, count, row, SIZE), _read_chunk(C, first, count, row, SIZE)
        _write(Kept, (slot + chunk) * (HIDDEN * SIZE) + entry, inside, h)
        for i in tl.static_range(_CHUNK):
            step = step_size(deltas[i], bias, i < count, SOFTPLUS)[0]
            h = tl.exp2(step * rates) * h + step * xs[i] * bs[i]
            y = tl.sum(h * cs[i], 0)[None, :] + skip * xs[i]
            if Z is not None:
                y *= silu(zs[i])[0]
            tl.store(Y + (first + i) * HIDDEN + col, y, (i < count) & (col < HIDDEN))
    _write(Last, sequence * (HIDDEN * SIZE) + entry, inside, h)


@Launcher
@triton.jit(do_not_specialize=["seq", "tokens"])
def _backward_kernel(
    X, Delta, A, B, C, D, Z, Bias, Offsets, Kept, DY, DLast, DX, DDelta, DA, DB, DC, DD, DZ, DBias, DFirst, seq, tokens,
    SOFTPLUS: tl.constexpr, HIDDEN: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """DA, DD and DBias get a share from each sequence, and DB and DC one from each strip of channels."""
    sequence, strip, row, col, entry, inside = _locate(HIDDEN, SIZE, ROWS, COLS)
    start, length, slot = find_sequence(Offsets, sequence, seq, _CHUNK)
    rates, skip, bias = _read(A, entry, inside), _read(D, col, col < HIDDEN), _read(Bias, col, col < HIDDEN)
    own, chunks = sequence * (HIDDEN * SIZE) + entry, tl.cdiv(length, _CHUNK)
    dh, drates, dskip, dbias = _read(DLast, own, inside), tl.zeros_like(rates), tl.zeros_like(skip), tl.zeros_like(skip)
    for from_last in range(chunks):
        chunk = chunks - 1 - from_last
        first, count = start + chunk * _CHUNK, length - chunk * _CHUNK
        xs, deltas = _read_chunk(X, first, count, col, HIDDEN), _read_chunk(Delta, first, count, col, HIDDEN)
        zs, dys = _read_chunk(Z, first, count, col, HIDDEN), _read_chunk(DY, first, count, col, HIDDEN)
        hs = (_read(Kept, (slot + chunk) * (HIDDEN * SIZE) + entry, inside),)
        for i in tl.static_range(_CHUNK):
            step = step_size(deltas[i], bias, i < count, SOFTPLUS)[0]
            b = _read(B, (first + i) * SIZE + row, (i < count) & (row < SIZE))
            hs += (tl.exp2(step * (rates * LOG2_E)) * hs[i] + step * xs[i] * b,)
        for i in tl.static_range(_CHUNK - 1, -1, -1):
            at, live = (first + i) * HIDDEN + col, (i < count) & (col < HIDDEN)
            state_at, state_live = (first + i) * SIZE + row, (i < count) & (row < SIZE)
            b, c, dy = _read(B, state_at, state_live), _read(C, state_at, state_live), dys[i]
            step, slope = step_size(deltas[i], bias, i < count, SOFTPLUS)
            if Z is not None:
                gate, gate_slope = silu(zs[i])
                tl.store(DZ + at, dy * gate_slope * (tl.sum(hs[i + 1] * c, 0)[None, :] + skip * xs[i]), live)
                dy *= gate
            dh += c * dy
            share_at = strip.to(tl.int64) * tokens * SIZE + state_at
            tl.store(DC + share_at, tl.sum(hs[i + 1] * dy, 1)[:, None], state_live)
            tl.store(DB + share_at, tl.sum(dh * (step * xs[i]), 1)[:, None], state_live)
            dwritten = tl.sum(dh * b, 0)[None, :]
            dh *= tl.exp2(step * (rates * LOG2_E))
            dexponent = dh * hs[i]
            ddelta = (tl.sum(dexponent * rates, 0)[None, :] + dwritten * xs[i]) * slope
            tl.store(DX + at, dwritten * step + dy * skip, live)
            tl.store(DDelta + at, ddelta, live)
            drates, dskip, dbias = drates + dexponent * step, dskip + dy * xs[i], dbias + ddelta
    _write(DFirst, own, inside, dh)
    tl.store(DA + own, drates, inside)
    _write(DD, sequence * HIDDEN + col, col < HIDDEN, dskip)
    _write(DBias, sequence * HIDDEN + col, col < HIDDEN, dbias)


def _sizes(x: Tensor, A: Tensor, offsets: Tensor | None) -> tuple[int, int, tuple[int, ...]]:
    """The numbers of sequences and of strips, and the kernels' last constants."""
    (hidden, size), rows = A.shape, block_for(A.shape[1])
    cols = min(_ENTRIES // rows, 32)
    return len(x) if offsets is None else len(offsets) - 1, -(-hidden // cols), (hidden, size, rows, cols)


def _fwd(needs: Needs, *arguments: Any) -> tuple[Result, Tensors]:
    """Takes x, delta, A, B, C, D, z, the bias, the first state and the offsets, and then the two flags."""
    tensors, (softplus, output_final_state) = arguments[:10], arguments[10:]
    x, A, offsets = tensors[0], tensors[2], tensors[9]
    (batch, seq, _), (sequences, strips, constants) = x.shape, _sizes(x, A, offsets)
    slots = batch * -(-seq // _CHUNK.value) if offsets is None else seq // _CHUNK.value + sequences
    y = empty_rows(x)
    last = x.new_empty((sequences, *A.shape), dtype=torch.float32) if output_final_state else None
    kept = x.new_empty((slots, *A.shape), dtype=torch.float32) if any(needs) else None
    addressed = *map(dense_if_given, tensors), y, last, kept
    _forward_kernel(sequences * strips, 1, addressed, (seq,), (), (softplus, *constants))
    return y if last is None else (y, last), (*tensors, kept)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (x, delta, A, B, C, D, z, bias, first, offsets, kept), softplus = saved, constants[10]
    (batch, seq, _), (sequences, strips, sizes) = x.shape, _sizes(x, A, offsets)

    def room(like: Tensor | None, shares: int | None = None) -> Tensor | None:
        if like is None or shares is None:
            return like if like is None else empty_rows(like)
        return like.new_empty((shares, *like.shape), dtype=torch.float32)

    inputs = x, delta, A, B, C, D, z, bias, first
    shares = None, None, sequences, strips, strips, sequences, None, sequences, None
    found = [*map(room, inputs, shares)]
    read = map(dense_if_given, (*inputs[:8], offsets, kept, grads[0], grads[1] if len(grads) > 1 else None))
    _backward_kernel(sequences * strips, 1, (*read, *found), (seq, batch * seq), (), (softplus, *sizes))
    return tuple(
        None if part is None or not needed else part if count is None else part.sum(0).to(like.dtype)
        for like, part, count, needed in zip(inputs, found, shares, needs, strict=False)
    )


_apply = differentiable(_fwd, _bwd)


def selective_scan(
    x: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return _apply(x, delta, A, B, C, D, z, delta_bias, initial_state, cu_seqlens, delta_softplus, output_final_state)
