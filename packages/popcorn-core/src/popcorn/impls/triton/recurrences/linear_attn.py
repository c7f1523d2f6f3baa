# mypy: allow-untyped-defs, allow-incomplete-defs
"""Linear attention. Its denominator is the output for one more column of values, which holds ones."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn._ops.linear_attention import LINEAR_EPS
from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, block_for, cast, empty_rows
from popcorn.impls.triton.recurrences import passes
from popcorn.impls.triton.recurrences.tiles import load_tile, store_tile
from popcorn.plugin import dense, differentiable

_FRONT = 8  # columns before the values, of which the last has the ones; fewer would misalign the rows


@triton.jit
def _rows(count, ROWS: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * ROWS
    return first, count - first, tl.arange(0, ROWS)[:, None]


@Launcher
@triton.jit(do_not_specialize=["count"])
def _with_ones_kernel(
    V, Padded, count, WIDTH: tl.constexpr, FRONT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    first, rows, row = _rows(count, ROWS)
    front = tl.arange(0, FRONT)[None, :]
    tl.store(Padded + (first + row) * (FRONT + WIDTH) + front, tl.where(front == FRONT - 1, 1.0, 0.0), row < rows)
    for block in range(0, WIDTH, COLS):
        col = block + tl.arange(0, COLS)[None, :]
        v = load_tile(V, first, rows, row, col, 1, WIDTH)
        tl.store(Padded + (first + row) * (FRONT + WIDTH) + FRONT + col, v, (row < rows) & (col < WIDTH))


@Launcher
@triton.jit(do_not_specialize=["count"])
def _divide_kernel(
    Sums, Out, DSums, count, eps, WIDTH: tl.constexpr, FRONT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):  # fmt: skip
    """Fills Out, or with DSums reads it as the gradient of the output."""
    first, rows, row = _rows(count, ROWS)
    at = (first + row) * (FRONT + WIDTH) + FRONT
    inverse = 1 / (tl.load(Sums + at - 1, row < rows, 1.0).to(tl.float32) + eps)
    d_total = tl.zeros_like(inverse)
    for block in range(0, WIDTH, COLS):
        col = block + tl.arange(0, COLS)[None, :]
        inside = (row < rows) & (col < WIDTH)
        out = tl.load(Sums + at + col, inside, 0.0) * inverse
        if DSums is None:
            store_tile(Out, first, rows, row, col, 1, WIDTH, out)
        else:
            d_sums = (load_tile(Out, first, rows, row, col, 1, WIDTH) * inverse).to(DSums.dtype.element_ty)
            tl.store(DSums + at + col, d_sums, inside)
            d_total -= tl.sum(d_sums * out, 1)[:, None]
    if DSums is not None:
        front = tl.arange(0, FRONT)[None, :]
        tl.store(DSums + at - FRONT + front, tl.where(front == FRONT - 1, d_total, 0.0), row < rows)


def _by_rows(kernel: Launcher, tensors: Tensors, floats: tuple[float, ...], like: Tensor, front: int) -> None:
    count, width = like.shape[:3].numel(), like.shape[3]
    cols = min(block_for(width), 256)
    kernel(-(-count * cols // 2048), 4, tensors, (count,), floats, (width, front, 2048 // cols, cols))


def _padded(state: Tensor | None, front: int) -> Tensor | None:
    if state is None or front == 1:
        return state
    padded = state.new_zeros((*state.shape[:3], front - 1 + state.shape[3]))
    padded[..., front - 1 :].copy_(state)
    return padded


def _columns(x: Tensor, start: int, dtype: torch.dtype) -> Tensor:
    return x if not start else x.new_empty((*x.shape[:3], x.shape[3] - start), dtype=dtype).copy_(x[..., start:])


def _fwd(
    needs: Needs, q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, offsets: Tensor | None,
    softmax_scale: float | None, output_final_state: bool,
) -> tuple[Result, Tensors]:  # fmt: skip
    # The denominator grows with the position, past the range of float16.
    dtype = torch.float32 if q.dtype == torch.float16 else q.dtype
    front = 1 if q.shape[1] == 1 and not any(needs) else _FRONT  # a decoding step takes the state as it is
    values, out = v.new_empty((*v.shape[:3], front + v.shape[3]), dtype=dtype), empty_rows(v)
    _by_rows(_with_ones_kernel, (dense(v), values), (), v, front)
    given = cast(q, dtype), cast(k, dtype), values, None, None, _padded(first, front), offsets
    result, saved = passes.forward(needs, *given, softmax_scale, output_final_state)
    sums = result[0] if output_final_state else result
    _by_rows(_divide_kernel, (sums, out, None), (LINEAR_EPS,), v, front)
    return (out, _columns(result[1], front - 1, torch.float32)) if output_final_state else out, (sums, *saved)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    sums, d_out, dtype = saved[0], dense(grads[0]), grads[0].dtype
    d_sums, d_last = torch.empty_like(sums), _padded(grads[1], _FRONT) if len(grads) > 1 else None
    _by_rows(_divide_kernel, (sums, d_out, d_sums), (LINEAR_EPS,), d_out, _FRONT)
    dq, dk, dv, _, _, d_first = passes.backward(d_sums, d_last, saved[1:], constants[5], False)[:6]
    d_first = None if d_first is None else _columns(d_first, _FRONT - 1, d_first.dtype)
    return cast(dq, dtype), cast(dk, dtype), _columns(dv, _FRONT, dtype), d_first


_normalized = differentiable(_fwd, _bwd)


def linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    normalize: bool = True,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    if normalize:
        return _normalized(q, k, v, initial_state, cu_seqlens, softmax_scale, output_final_state)
    return passes.recurrence(q, k, v, None, None, initial_state, cu_seqlens, softmax_scale, output_final_state)
