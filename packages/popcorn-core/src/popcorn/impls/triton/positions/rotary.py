# mypy: allow-untyped-defs, allow-incomplete-defs
"""Every rotary embedding: queries and keys in one launch, read in whatever order their heads and positions lie.

A program takes several heads at several positions, so that it reads each row of the tables once for all of them. The
backward pass is the transposed rotation, and needs only the tables.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, block_for
from popcorn.impls.triton.common.tiles import aligned, unit_of
from popcorn.plugin import dense, differentiable


class Form(NamedTuple):
    """The layout and precision in which one of the rotary ops differs from the others."""

    heads_axis: int  # 1 or 2; positions are on the other
    interleaved: bool  # a pair is two neighbours, rather than a channel of each half
    wide_tables: bool  # the tables have an entry for each channel, rather than for each pair
    promotes: bool  # the tables' dtype counts towards the result's
    bands: tuple[int, ...] = ()  # with three stacked tables, the pairs at which the second and the third take over


@triton.jit
def _load_pairs(X, inside, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr):
    if INTERLEAVED:
        col = tl.arange(0, 2 * BLOCK)
        both = tl.load(X + col, inside & (col < 2 * PAIRS)).to(tl.float32)
        first, second = tl.split(tl.reshape(both, (both.shape[0], both.shape[1], BLOCK, 2)))
    else:
        col = tl.arange(0, BLOCK)
        first = tl.load(X + col, inside & (col < PAIRS)).to(tl.float32)
        second = tl.load(X + PAIRS + col, inside & (col < PAIRS)).to(tl.float32)
    return first, second


@triton.jit
def _store_pairs(Y, first, second, inside, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr):
    if INTERLEAVED:
        col = tl.arange(0, 2 * BLOCK)
        both = tl.reshape(tl.join(first, second), (first.shape[0], first.shape[1], 2 * BLOCK))
        tl.store(Y + col, both, inside & (col < 2 * PAIRS))
    else:
        col = tl.arange(0, BLOCK)
        tl.store(Y + col, first, inside & (col < PAIRS))
        tl.store(Y + PAIRS + col, second, inside & (col < PAIRS))


@triton.jit
def _load_table(
    Table, rows, token, pos, seq, valid,
    PAIRS: tl.constexpr, WIDE: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The entries for each pair's two channels. The table has `rows` rows: one for each position or for each token."""
    row = tl.where(rows == seq, pos, token)
    col = tl.arange(0, BLOCK)
    if SECOND < PAIRS:
        row += ((col >= SECOND).to(tl.int64) + (col >= THIRD).to(tl.int64)) * rows
    if WIDE:
        first, second = _load_pairs(Table + row * (2 * PAIRS), valid, PAIRS, False, BLOCK)
    else:
        first = tl.load(Table + row * PAIRS + col, valid & (col < PAIRS)).to(tl.float32)
        second = first
    return first, second


@Launcher
@triton.jit(do_not_specialize=range(6, 17))
def _kernel(
    Q, K, Cos, Sin, QOut, KOut, tokens, seq, cos_rows, sin_rows, positions_first,
    q_batch, q_head, q_pos, k_batch, k_head, k_pos,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, WIDE: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, BACKWARD: tl.constexpr,
    UNIT: tl.constexpr, HEADS: tl.constexpr, POSITIONS: tl.constexpr, BLOCK: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    """Without Sin, Cos holds (cos, sin) for each pair. Channels past the pairs are copied.

    The keys' heads are counted on from the queries', so that few of either leave no lanes idle.
    """
    GROUPS: tl.constexpr = (Q_HEADS + K_HEADS + HEADS - 1) // HEADS
    first_head = tl.program_id(0) % GROUPS * HEADS
    head = first_head + tl.arange(0, HEADS)[:, None, None]
    token = (tl.program_id(0) // GROUPS).to(tokens.dtype) * POSITIONS + tl.arange(0, POSITIONS)[None, :, None]
    valid, batch, pos = token < tokens, (token // seq).to(tl.int64), (token % seq).to(tl.int64)
    token = token.to(tl.int64)

    X, Y, heads, x_batch, x_head, x_pos = Q, QOut, tl.full((), Q_HEADS, tl.int32), q_batch, q_head, q_pos
    if K is not None:
        is_key = (head if Q_HEADS % HEADS else first_head) >= Q_HEADS
        X, Y, heads = tl.where(is_key, K, Q), tl.where(is_key, KOut, QOut), tl.where(is_key, K_HEADS, Q_HEADS)
        x_batch, x_head = tl.where(is_key, k_batch, q_batch), tl.where(is_key, k_head, q_head)
        x_pos, head = tl.where(is_key, k_pos, q_pos), head - tl.where(is_key, Q_HEADS, 0)
    inside, head = valid & (head < heads), head.to(tl.int64)
    X += batch * aligned(x_batch, UNIT) + head * aligned(x_head, UNIT) + pos * aligned(x_pos, UNIT)
    Y += tl.where(positions_first != 0, token * heads + head, (batch * heads + head) * seq + pos) * WIDTH

    first, second = _load_pairs(X, inside, PAIRS, INTERLEAVED, BLOCK)
    # Each head's threads load the tables again, from L1. Sharing them would send the data through shared memory.
    token, pos = tl.broadcast_to(token, inside.shape), tl.broadcast_to(pos, inside.shape)
    if Sin is None:
        cos1, sin1 = _load_pairs(Cos + pos * (2 * PAIRS), valid, PAIRS, True, BLOCK)
        cos2, sin2 = cos1, sin1
    else:
        cos1, cos2 = _load_table(Cos, cos_rows, token, pos, seq, valid, PAIRS, WIDE, SECOND, THIRD, BLOCK)
        sin1, sin2 = _load_table(Sin, sin_rows, token, pos, seq, valid, PAIRS, WIDE, SECOND, THIRD, BLOCK)
    if BACKWARD:
        sin1, sin2 = -sin2, -sin1
    if WIDTH > 2 * PAIRS:
        col = 2 * PAIRS + tl.arange(0, REST)
        tl.store(Y + col, tl.load(X + col, inside & (col < WIDTH)), inside & (col < WIDTH))
    _store_pairs(Y, first * cos1 - second * sin1, second * cos2 + first * sin2, inside, PAIRS, INTERLEAVED, BLOCK)


@tunable
def _tiling(block: int, itemsize: int) -> list[tuple[int, int, int]]:
    """Warps, heads and positions for heads of `block` channels."""
    shapes = [(4, 8, 2048), (2, 8, 1024), (4, 4, 2048), (2, 4, 1024), (4, 16, 2048), (4, 8, 4096)]
    return [(warps, max(1, min(heads, tile // block)), max(1, tile // block // heads)) for warps, heads, tile in shapes]


def _readable(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 and not x.data_ptr() & 15 else dense(x)


def _empty(x: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
    if not transposed:
        return x.new_empty(x.shape, dtype=dtype)
    _, heads, seq, width = x.shape
    return x.new_empty_strided(x.shape, (seq * heads * width, width, heads * width, 1), dtype=dtype)


def _launch(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor | None,
    form: Form,
    dtype: torch.dtype,
    transposed: bool,
    backward: bool,
) -> Tensors:
    heads_axis, seq_axis = form.heads_axis, 3 - form.heads_axis
    q, k = _readable(q), None if k is None else _readable(k)
    outputs = _empty(q, dtype, transposed), None if k is None else _empty(k, dtype, transposed)
    q_heads, k_heads = q.shape[heads_axis], 0 if k is None else k.shape[heads_axis]
    seq, width = q.shape[seq_axis], q.shape[3]
    tokens, pairs = q.shape[0] * seq, width // 2 if form.wide_tables else cos.shape[1]
    strides = [0 if x is None else x.stride(axis) for x in (q, k) for axis in (0, heads_axis, seq_axis)]
    tables = [
        tokens if x is not None and x.numel() > seq * width * (3 if form.bands else 1) else seq for x in (cos, sin)
    ]
    warps, heads, positions = _tiling(q.get_device(), block_for(width), q.element_size())
    groups = -(-(q_heads + k_heads) // heads)
    layout = form.interleaved, form.wide_tables, *(form.bands or (pairs, pairs))
    tile = unit_of(width, *strides), heads, positions, block_for(pairs), block_for(width - 2 * pairs)
    _kernel(
        -(-tokens // positions) * groups * (width > 0),
        warps,
        (q, k, cos, sin, *outputs),
        (tokens, seq, *tables, int(transposed or heads_axis == 2), *strides),
        (),
        (q_heads, k_heads, width, pairs, *layout, backward, *tile),
    )
    return outputs


def _fwd(
    needs: Needs,
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor | None,
    form: Form,
    dtype: torch.dtype,
    transposed: bool,
) -> tuple[Tensors, Tensors]:
    cos, sin = dense(cos), None if sin is None else dense(sin)
    if form.promotes:
        dtype = torch.promote_types(dtype, torch.promote_types(cos.dtype, cos.dtype if sin is None else sin.dtype))
    return _launch(q, k, cos, sin, form, dtype, transposed, False), (cos, sin)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (cos, sin), (form, dtype, transposed) = saved, constants[4:]
    if needs[0]:
        return _launch(grads[0], grads[1] if needs[1] else None, cos, sin, form, dtype, transposed, True)
    return (None, _launch(grads[1], None, cos, sin, form, dtype, transposed, True)[0]) if needs[1] else ()


_apply = differentiable(_fwd, _bwd)


def rotate(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor | None, form: Form) -> tuple[Tensor, Any]:
    # Models make q by transposing [batch, seq, heads, dim]. Results and gradients in that order spare them a copy.
    transposed = form.heads_axis == 1 and not q.is_contiguous() and q.stride(2) > q.stride(1)
    return _apply(q, k, cos, sin, form, q.dtype, transposed)


_ROPE = Form(heads_axis=1, interleaved=False, wide_tables=True, promotes=True)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return rotate(q, k, cos, sin, _ROPE)


_LLAMA4 = Form(heads_axis=2, interleaved=True, wide_tables=False, promotes=True)


def llama4_rope(q: Tensor, k: Tensor, freqs: Tensor) -> tuple[Tensor, Tensor]:
    return rotate(q, k, freqs, None, _LLAMA4)


def qwen2vl_mrope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: list[int]) -> tuple[Tensor, Tensor]:
    time, height, _ = mrope_section
    form = Form(heads_axis=1, interleaved=False, wide_tables=True, promotes=True, bands=(time, time + height))
    return rotate(q, k, cos, sin, form)


_HALVES = Form(heads_axis=2, interleaved=False, wide_tables=False, promotes=False)
_NEIGHBOURS = _HALVES._replace(interleaved=True)


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return rotate(x, None, cos, sin, _NEIGHBOURS if interleaved else _HALVES)[0]
