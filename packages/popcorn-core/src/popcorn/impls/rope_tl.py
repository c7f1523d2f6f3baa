# mypy: allow-untyped-defs, allow-incomplete-defs
"""`rope` in Triton: queries and keys in one launch, read in whatever order their heads and positions lie."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, block_for
from popcorn.plugin import dense, differentiable


@triton.jit
def _turn(
    X, Y, x_batch, x_head, x_pos, batch, head, pos, col, valid, seq, cos1, cos2, sin1, sin2,
    HEADS: tl.constexpr, HALF: tl.constexpr, POSITIONS_FIRST: tl.constexpr,
):  # fmt: skip
    inside = valid & (head < HEADS)
    source = X + batch * x_batch + head * x_head + pos * x_pos + col
    first = tl.load(source, inside).to(tl.float32)
    second = tl.load(source + HALF, inside).to(tl.float32)
    vector = (batch * seq + pos) * HEADS + head if POSITIONS_FIRST else (batch * HEADS + head) * seq + pos
    target = Y + vector * (2 * HALF) + col
    tl.store(target, first * cos1 - second * sin1, inside)
    tl.store(target + HALF, second * cos2 + first * sin2, inside)


@Launcher
@triton.jit(do_not_specialize=["seq"])
def _kernel(
    Q, K, Cos, Sin, QOut, KOut, seq, cos_batch, sin_batch, q_batch, q_head, q_pos, k_batch, k_head, k_pos,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, BACKWARD: tl.constexpr,
    POSITIONS_FIRST: tl.constexpr, HEADS: tl.constexpr, POSITIONS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    Q_GROUPS: tl.constexpr = (Q_HEADS + HEADS - 1) // HEADS
    GROUPS: tl.constexpr = Q_GROUPS + (K_HEADS + HEADS - 1) // HEADS
    group, span = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS
    spans = tl.cdiv(seq, POSITIONS)
    batch = (span // spans).to(tl.int64)
    pos = (span % spans).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)[None, :, None]
    col = tl.arange(0, BLOCK)[None, None, :]
    valid = (pos < seq) & (col < HALF)
    cos, sin = Cos + batch * cos_batch + pos * (2 * HALF) + col, Sin + batch * sin_batch + pos * (2 * HALF) + col
    cos1, cos2 = tl.load(cos, valid).to(tl.float32), tl.load(cos + HALF, valid).to(tl.float32)
    sin1, sin2 = tl.load(sin, valid).to(tl.float32), tl.load(sin + HALF, valid).to(tl.float32)
    if BACKWARD:  # the transposed rotation
        sin1, sin2 = -sin2, -sin1
    head = tl.arange(0, HEADS)[:, None, None].to(tl.int64)
    if group < Q_GROUPS:
        _turn(
            Q, QOut, q_batch, q_head, q_pos, batch, head + group * HEADS, pos, col, valid, seq,
            cos1, cos2, sin1, sin2, Q_HEADS, HALF, POSITIONS_FIRST,
        )  # fmt: skip
    else:
        _turn(
            K, KOut, k_batch, k_head, k_pos, batch, head + (group - Q_GROUPS) * HEADS, pos, col, valid, seq,
            cos1, cos2, sin1, sin2, K_HEADS, HALF, POSITIONS_FIRST,
        )  # fmt: skip


@functools.cache
def _tiling(half: int) -> tuple[int, int, int, int]:
    """Warps, heads, positions and block. From a sweep in bfloat16 on an H100."""
    block = block_for(half)
    return 4, 8, max(1, 256 // block), block


def _readable(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 and not x.data_ptr() & 15 else dense(x)


def _launch(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, backward: bool) -> Tensors:
    q, k = _readable(q), _readable(k)
    (batch, q_heads, seq, width), k_heads = q.shape, k.shape[1]
    q_strides, table = q.stride(), seq * width
    # Models make q by transposing [batch, seq, heads, dim]. Keeping that order spares attention a copy.
    positions_first = q_strides[2] > q_strides[1] and not q.is_contiguous()
    q_out, k_out = (
        x.new_empty_strided(x.shape, (n * table, width, n * width, 1), dtype=dtype)
        if positions_first
        else x.new_empty(x.shape, dtype=dtype)
        for x, n in ((q, q_heads), (k, k_heads))
    )
    warps, heads, positions, block = _tiling(width // 2)
    groups = -(-q_heads // heads) - (-k_heads // heads)
    _kernel(
        batch * -(-seq // positions) * groups * (width > 0),
        warps,
        (q, k, cos, sin, q_out, k_out),
        (seq, table * (cos.numel() > table), table * (sin.numel() > table), *q_strides[:3], *k.stride()[:3]),
        (),
        (q_heads, k_heads, width // 2, backward, positions_first, heads, positions, block),
    )
    return q_out, k_out


def _fwd(needs: Needs, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> tuple[Tensors, Tensors]:
    cos, sin = dense(cos), dense(sin)
    if not dtype == cos.dtype == sin.dtype:
        dtype = torch.promote_types(dtype, torch.promote_types(cos.dtype, sin.dtype))
    return _launch(q, k, cos, sin, dtype, False), (cos, sin)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    return _launch(grads[0], grads[1], saved[0], saved[1], constants[4], True)


_apply = differentiable(_fwd, _bwd)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _apply(q, k, cos, sin, q.dtype)
