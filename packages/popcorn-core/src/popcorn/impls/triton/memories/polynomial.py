# mypy: allow-untyped-defs, allow-incomplete-defs
"""Based and ReBased: the polynomial itself within a span of tokens, and moments from one span to the next.

With normalization, Stats is [heads, 2, tokens]: one over each token's denominator, then −⟨o, its gradient⟩.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn._ops._sequences import Result
from popcorn._ops.polynomial_attention import BASED_EPS
from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, block_for, count_slots, dense_if_given
from popcorn.impls.triton.memories.moments import VALUES_AT, describe, moments_kernel, picked, picker, sums_tile
from popcorn.impls.triton.memories.prefix import accumulate, padded
from popcorn.impls.triton.memories.steps import is_step, step_moments
from popcorn.impls.triton.recurrences.tiles import find_chunk, load_tile, product, store_tile
from popcorn.plugin import dense, differentiable

_INTEGERS = ["seq", "sequences", "span", "tokens", "features", "each_way"]


@triton.jit
def _weight(score, TAYLOR: tl.constexpr):
    return (0.5 * score + 1) * score + 1 if TAYLOR else score * score


@triton.jit
def _own_chunk(program, Offsets, seq, sequences, span, HEADS: tl.constexpr, CHUNK: tl.constexpr):
    """The span's first token and length, the tokens in it before this chunk, the head, and the index of the moments."""
    chunks, head = tl.cdiv(span, CHUNK), program % HEADS
    slot = program // HEADS // chunks
    start, count = find_chunk(Offsets, slot, seq, sequences, span)
    return start, count, program // HEADS % chunks * CHUNK, head.to(tl.int64), slot.to(tl.int64) * HEADS + head


@Launcher
@triton.jit(do_not_specialize=_INTEGERS[:5])
def _forward_kernel(
    Q, K, V, Offsets, Moments, Out, Stats, seq, sequences, span, tokens, features, scale, eps,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, FEATURES: tl.constexpr, WIDTH: tl.constexpr,
    TAYLOR: tl.constexpr, NORMALIZE: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """`features` is 0 if there are no moments to read."""
    start, count, before, head, place = _own_chunk(tl.program_id(0), Offsets, seq, sequences, span, HEADS, CHUNK)
    if before >= count:
        return
    token, key, value = tl.arange(0, CHUNK), tl.arange(0, KEYS)[None, :], tl.arange(0, VALUES)[None, :]
    row, own = token[:, None], (start + before) * HEADS + head
    q = load_tile(Q, own, count - before, row, key, HEADS, KEY_DIM)
    sums, totals = tl.zeros((CHUNK, VALUES), tl.float32), tl.zeros((CHUNK,), tl.float32)
    unit = tl.full((CHUNK,), 1e-30, tl.float32)
    for done in range(0, before + 1, CHUNK):
        k = load_tile(K, (start + done) * HEADS + head, count - done, row, key, HEADS, KEY_DIM)
        v = load_tile(V, (start + done) * HEADS + head, count - done, row, value, HEADS, VALUE_DIM)
        weights = tl.where(token[None, :] - row <= before - done, _weight(scale * product(q, tl.trans(k)), TAYLOR), 0.0)
        if q.dtype == tl.float16:  # which lacks the range for squares, so they are in units of a row's largest
            largest = tl.maximum(unit, tl.max(weights, 1))
            sums, totals = sums * (unit / largest)[:, None], totals * (unit / largest)
            weights, unit = weights * (1 / largest)[:, None], largest
        rounded = weights.to(q.dtype)
        totals += tl.sum(rounded.to(tl.float32), 1)
        sums = product(rounded, v, sums)
    if q.dtype == tl.float16:
        sums, totals = sums * unit[:, None], totals * unit

    for block in range(0, features, CHUNK):
        i, j, factor = describe(block + token, KEY_DIM, FEATURES, TAYLOR)
        total_at, at, exists = sums_tile(place, block + token, value, FEATURES, VALUE_DIM, WIDTH)
        moments = tl.load(Moments + at, exists, 0.0)
        mapped = (picked(q, i, scale) * picked(q, j, scale) * factor[None, :]).to(moments.dtype)
        if NORMALIZE:
            totals += tl.sum(mapped.to(tl.float32) * tl.load(Moments + total_at, factor > 0, 0.0)[None, :], 1)
        sums = product(mapped, moments, sums)
    if NORMALIZE:
        inverse = 1 / (totals + eps)
        sums *= inverse[:, None]
        tl.store(Stats + head * 2 * tokens + start + before + token, inverse, token < count - before)
    store_tile(Out, own, count - before, row, value, HEADS, VALUE_DIM, sums)


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _overlap_kernel(
    Out, DOut, Stats, tokens, HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, VALUES: tl.constexpr
):
    start, head = (tl.program_id(0) // HEADS).to(tl.int64) * ROWS, (tl.program_id(0) % HEADS).to(tl.int64)
    token, value = tl.arange(0, ROWS), tl.arange(0, VALUES)[None, :]
    out = load_tile(Out, start * HEADS + head, tokens - start, token[:, None], value, HEADS, VALUE_DIM)
    d_out = load_tile(DOut, start * HEADS + head, tokens - start, token[:, None], value, HEADS, VALUE_DIM)
    overlap = tl.sum(out.to(tl.float32) * d_out, 1)
    tl.store(Stats + (head * 2 + 1) * tokens + start + token, -overlap, token < tokens - start)


@triton.jit
def _gradients(
    X, Y, OtherX, OtherY, Stats, Offsets, Moments, DX, DV, program, seq, sequences, span, tokens, features, scale,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, FEATURES: tl.constexpr, WIDTH: tl.constexpr,
    TAYLOR: tl.constexpr, NORMALIZE: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """For a chunk of queries, (X, Y) is q and the gradient of o, and the other pair is k and v. With DV it is the
    other way round, and the moments are the later spans' gradients."""
    OF_KEYS: tl.constexpr = DV is not None
    start, count, before, head, place = _own_chunk(program, Offsets, seq, sequences, span, HEADS, CHUNK)
    if before < count:
        token, key, value = tl.arange(0, CHUNK), tl.arange(0, KEYS)[None, :], tl.arange(0, VALUES)[None, :]
        row, col, own = token[:, None], token[None, :], (start + before) * HEADS + head
        x = load_tile(X, own, count - before, row, key, HEADS, KEY_DIM)
        y = load_tile(Y, own, count - before, row, value, HEADS, VALUE_DIM)
        if NORMALIZE:
            Inverse = Stats + head * 2 * tokens + start
            if not OF_KEYS:
                inverse = tl.load(Inverse + before + row, row < count - before, 0.0)
                overlap = tl.load(Inverse + tokens + before + row, row < count - before, 0.0)
        dx, dv = tl.zeros((CHUNK, KEYS), tl.float32), tl.zeros((CHUNK, VALUES), tl.float32)
        for done in range(before if OF_KEYS else 0, count if OF_KEYS else before + 1, CHUNK):
            other_x = load_tile(OtherX, (start + done) * HEADS + head, count - done, row, key, HEADS, KEY_DIM)
            other_y = load_tile(OtherY, (start + done) * HEADS + head, count - done, row, value, HEADS, VALUE_DIM)
            scores, d_weights = scale * product(x, tl.trans(other_x)), product(y, tl.trans(other_y))
            causal = col - row >= before - done if OF_KEYS else col - row <= before - done
            if not NORMALIZE:
                share = tl.where(causal, 1.0, 0.0)
            elif OF_KEYS:
                share = tl.where(causal, tl.load(Inverse + done + token, token < count - done, 0.0)[None, :], 0.0)
                d_weights += tl.load(Inverse + tokens + done + token, token < count - done, 0.0)[None, :]
            else:
                share, d_weights = tl.where(causal, inverse, 0.0), d_weights + overlap
            if OF_KEYS:
                dv = product((_weight(scores, TAYLOR) * share).to(x.dtype), other_y, dv)
            dx = product((d_weights * share * (scores + 1 if TAYLOR else 2 * scores)).to(x.dtype), other_x, dx)
        if OF_KEYS:
            dx *= scale

        for block in range(0, features, CHUNK):
            i, j, factor = describe(block + token, KEY_DIM, FEATURES, TAYLOR)
            total_at, at, exists = sums_tile(place, block + token, value, FEATURES, VALUE_DIM, WIDTH)
            moments = tl.load(Moments + at, exists, 0.0)
            left, right = picked(x, i, 1.0 if OF_KEYS else scale), picked(x, j, 1.0 if OF_KEYS else scale)
            d_mapped = product(y.to(moments.dtype), tl.trans(moments))
            if NORMALIZE:
                totals = tl.load(Moments + total_at, factor > 0, 0.0).to(tl.float32)[None, :]
                d_mapped = d_mapped + totals if OF_KEYS else (d_mapped + overlap * totals) * inverse
            d_mapped *= factor[None, :]
            if OF_KEYS:
                dv = product((left * right * factor[None, :]).to(moments.dtype), moments, dv)
            dx = product((d_mapped * right).to(moments.dtype), picker(i, KEYS, moments.dtype), dx)
            dx = product((d_mapped * left).to(moments.dtype), picker(j, KEYS, moments.dtype), dx)
        store_tile(DX, own, count - before, row, key, HEADS, KEY_DIM, dx if OF_KEYS else dx * scale)
        if OF_KEYS:
            store_tile(DV, own, count - before, row, value, HEADS, VALUE_DIM, dv)


@Launcher
@triton.jit(do_not_specialize=_INTEGERS)
def _backward_kernel(
    Q, K, V, DOut, Stats, Offsets, Moments, DMoments, DQ, DK, DV,
    seq, sequences, span, tokens, features, each_way, scale,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, FEATURES: tl.constexpr, WIDTH: tl.constexpr,
    TAYLOR: tl.constexpr, NORMALIZE: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) < each_way:
        _gradients(
            K, V, Q, DOut, Stats, Offsets, DMoments, DK, DV, tl.program_id(0), seq, sequences, span, tokens, features,
            scale, HEADS, KEY_DIM, VALUE_DIM, FEATURES, WIDTH, TAYLOR, NORMALIZE, CHUNK, KEYS, VALUES,
        )  # fmt: skip
    else:
        _gradients(
            Q, DOut, K, V, Stats, Offsets, Moments, DQ, None, 2 * each_way - 1 - tl.program_id(0), seq, sequences, span,
            tokens, features, scale, HEADS, KEY_DIM, VALUE_DIM, FEATURES, WIDTH, TAYLOR, NORMALIZE, CHUNK, KEYS, VALUES,
        )  # fmt: skip


class _Plan(NamedTuple):
    integers: tuple[int, int, int, int]  # seq, sequences, span, tokens
    constants: tuple[int, ...]
    moments: tuple[int, int, int, int]  # their shape, with no slots if a call needs none
    features: int  # to read
    programs: int
    tiles: int  # of features
    warps: int
    skip: int


def _plan(q: Tensor, v: Tensor, offsets: Tensor | None, taylor: bool, normalize: bool, has_state: bool) -> _Plan:
    (batch, seq, heads, key_dim), value_dim = q.shape, v.shape[3]
    # The float32 moments of float16 would crowd shared memory in wide heads.
    chunk = 64 if q.dtype == torch.bfloat16 or (q.dtype == torch.float16 and key_dim <= 16 and value_dim <= 128) else 32
    features, width = (key_dim + taylor) * (key_dim + taylor + 1) // 2, VALUES_AT.value + padded(value_dim)
    span = max(256, block_for(features))
    span = span if seq > 4 * span else max(seq, 1)  # on an H100, moments cost more than they save up to there
    sequences, slots = count_slots(q, offsets, span)
    carried, values = has_state or seq > span, max(chunk, block_for(value_dim))
    return _Plan(
        (seq, sequences, span, batch * seq),
        (
            heads,
            key_dim,
            value_dim,
            features,
            width,
            taylor,
            normalize,
            chunk,
            max(16, block_for(key_dim)),
            values,
        ),
        (slots * carried, heads, features, width),
        features * carried,
        slots * -(-span // chunk) * heads,
        -(-features // chunk),
        4 if values <= 128 else 8,
        VALUES_AT.value - normalize,
    )


def _moments(
    plan: _Plan, x: Tensor, y: Tensor, stats: Tensor | None, offsets: Tensor | None, entering: Tensor | None,
    leaving: Tensor | None, scale: float, reverse: bool,
) -> Tensor:  # fmt: skip
    """What enters each span. float16 lacks the range for sums of squares."""
    dtype = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32
    sums = x.new_empty(plan.moments, dtype=dtype)
    if plan.features:
        seq, sequences, span, _ = plan.integers
        programs, tensors = len(sums) * x.shape[2] * plan.tiles, (x, y, stats, offsets, sums)
        moments_kernel(programs, plan.warps, tensors, plan.integers, (scale,), plan.constants)
        accumulate(sums, None, offsets, entering, leaving, sequences, seq, span, reverse, plan.skip)
    return sums


def _fwd(
    needs: Needs, q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, offsets: Tensor | None, scale: float,
    eps: float, taylor: bool, normalize: bool, output_final_state: bool,
) -> tuple[Result, Tensors]:  # fmt: skip
    q, k, v, first, offsets = dense(q), dense(k), dense(v), dense_if_given(first), dense_if_given(offsets)
    plan = _plan(q, v, offsets, taylor, normalize, output_final_state or first is not None)
    (_, sequences, _, tokens), (_, heads, features, _) = plan.integers, plan.moments
    out, last = torch.empty_like(v), None
    if output_final_state:
        last = v.new_empty((sequences, heads, features, normalize + v.shape[3]), dtype=torch.float32)
    stats = v.new_empty((heads, 2, tokens), dtype=torch.float32) if normalize else None
    moments = _moments(plan, k, v, None, offsets, first, last, 1.0, False)
    tensors, integers = (q, k, v, offsets, moments, out, stats), (*plan.integers, plan.features)
    _forward_kernel(plan.programs, plan.warps, tensors, integers, (scale, eps), plan.constants)
    return out if last is None else (out, last), (q, k, v, first, offsets, moments, out if normalize else None, stats)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *given: Any) -> Tensors:
    q, k, v, first, offsets, moments, out, stats = saved
    scale, _, taylor, normalize, output_final_state = given[-5:]
    d_out, d_last = dense(grads[0]), dense(grads[1]) if output_final_state else None
    plan = _plan(q, v, offsets, taylor, normalize, output_final_state or first is not None)
    if normalize:
        tokens, heads, values = plan.integers[3], q.shape[2], plan.constants[-1]
        _overlap_kernel(
            -(-tokens // 32) * heads, 4, (out, d_out, stats), (tokens,), (), (heads, v.shape[3], 32, values)
        )
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    d_first = None if first is None else torch.empty_like(first)
    d_moments = _moments(plan, q, d_out, stats, offsets, d_last, d_first, scale, True)
    tensors = q, k, v, d_out, stats, offsets, moments, d_moments, dq, dk, dv
    integers = *plan.integers, plan.features, plan.programs
    _backward_kernel(2 * plan.programs, plan.warps, tensors, integers, (scale,), plan.constants)
    return dq, dk, dv, d_first


_spans = differentiable(_fwd, _bwd)


def _apply(q: Tensor, k: Tensor, v: Tensor, first: Tensor | None, offsets: Tensor | None, *options: Any) -> Result:
    if first is not None and is_step(offsets, q, k, v, first):
        return step_moments(q, k, v, first, *options)
    return _spans(q, k, v, first, offsets, *options)


def based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    use_norm: bool = True,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    scale = float(default_scale(softmax_scale, q))
    return _apply(q, k, v, initial_state, cu_seqlens, scale, BASED_EPS, True, use_norm, output_final_state)


def rebased(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: float = 1e-5,
    use_scale: bool = True,
    use_normalize: bool = True,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    scale = default_scale(None if use_scale else 1.0, q)
    return _apply(q, k, v, initial_state, cu_seqlens, scale, float(eps), False, use_normalize, output_final_state)
