# mypy: allow-untyped-defs, allow-incomplete-defs
"""RWKV-4's weighted mean, with sums n and d in units of e^m.

Backward, the state has the gradient of n, and e, that of d at a fixed mean n / d. So each term has a factor v − mean,
which the forward pass saves, and nothing has to cancel. The outputs don't depend on m; what reaches the last m
(`peak`) goes to the key that set it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, dense_if_given
from popcorn.impls.triton.scans.walk import is_last, launch_walk, load, locate, plan_tokens, shares, walk
from popcorn.plugin import dense, differentiable


@triton.jit
def _load_state(State, place, WIDTH: tl.constexpr):
    Own, inside = State + place[0] * (3 * WIDTH) + place[2], place[2] < WIDTH
    return load(Own, inside), load(Own + WIDTH, inside), load(Own + 2 * WIDTH, inside)


@triton.jit
def _store_state(State, n, d, m, place, inside, WIDTH: tl.constexpr):
    Own = State + place[0] * (3 * WIDTH) + place[2]
    tl.store(Own, n, inside)
    tl.store(Own + WIDTH, d, inside)
    tl.store(Own + 2 * WIDTH, m, inside)


@triton.jit
def _mean(n, d):
    return tl.where(d > 0, n / d, 0.0)


@triton.jit
def _load(tensors, token, at, inside):
    return tl.load(tensors[0] + at, inside, 0.0), tl.load(tensors[1] + at, inside, 0.0)


@triton.jit
def _join(tensors, state, total):
    kept, written, m = shares(state[3] - total[0], total[3])
    return state[0] + total[0], kept * state[1] + written * total[1], kept * state[2] + written * total[2], m


@triton.jit
def _step(tensors, state, loaded, at, inside, kept):
    _, _, Out, Peaks, Sums, Gaps, rate, bonus, saving = tensors
    _, n, d, m = state
    k, v = loaded[0].to(tl.float32), loaded[1].to(tl.float32)
    past, present, _ = shares(m, bonus + k)
    tl.store(Out + at, (past * n + present * v) / (past * d + present), kept)
    tl.store(Peaks + at, m, kept & saving)
    tl.store(Sums + at, d, kept & saving)
    tl.store(Gaps + at, v - _mean(n, d), kept & saving)
    return _join(tensors, state, (tl.where(inside, rate, 0.0), v, inside.to(tl.float32), tl.where(inside, k, m)))


@Launcher
@triton.jit(do_not_specialize=["seq", "parts", "totalling"])
def _forward_kernel(
    K, V, W, U, First, Out, Last, WideLast, Peaks, Sums, Gaps, Offsets, Totals, seq, parts, totalling,
    WIDTH: tl.constexpr, RUN: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    place = locate(Offsets, seq, parts, WIDTH, COLS)
    col, zero = place[2], tl.zeros((COLS,), tl.float32)
    rate, bonus = tl.exp(load(W + col, col < WIDTH)), load(U + col, col < WIDTH)
    if Peaks is None:
        tensors = K, V, Out, Out, Out, Out, rate, bonus, tl.zeros((COLS,), tl.int1)
    else:
        tensors = K, V, Out, Peaks, Sums, Gaps, rate, bonus, tl.full((COLS,), 1, tl.int1)
    empty, first = (zero, zero, zero, zero - 3e38), (zero,) + _load_state(First, place, WIDTH)  # noqa: RUF005
    _, n, d, m = walk(
        _load, _step, _join, False, tensors, place, empty, first, Totals, parts, totalling, WIDTH, RUN, STAGES
    )
    _store_state(Last, n, d, m, place, is_last(place, parts, totalling, WIDTH), WIDTH)
    if WideLast is not None:
        _store_state(WideLast, n, d, m, place, is_last(place, parts, totalling, WIDTH), WIDTH)


@triton.jit
def _load_saved(tensors, token, at, inside):
    DOut, K, Peaks, Sums, Gaps, _, _, _, _ = tensors
    return (
        load(DOut + at, inside),
        load(K + at, inside),
        load(Peaks + at, inside),
        load(Sums + at, inside),
        load(Gaps + at, inside),
    )


@triton.jit
def _join_gradients(tensors, state, total):
    """A state starts with what a part does to the rest: a decay, dn's share in e, and whether `peak` passes."""
    _, _, _, dn, e, peak, d_rate, d_bonus = state
    e = total[0] * e + total[1] * dn + total[4]
    return state[0], state[1], state[2], total[0] * dn + total[3], e, peak * total[2], d_rate, d_bonus


@triton.jit
def _step_back(tensors, state, loaded, at, inside, kept):
    _, _, _, _, _, DK, DV, rate, bonus = tensors
    decay, coupling, passes, dn, e, peak, d_rate, d_bonus = state
    d_out, k, m, d, gap = loaded
    past, present, _ = shares(m, bonus + k)
    inverse = tl.where(inside, 1 / (past * d + present), 0.0)
    past, present = past * inverse, present * inverse
    stays, written, _ = shares(m - rate, k)
    stays, written, passed = tl.where(inside, stays, 1.0), tl.where(inside, written, 0.0), ~inside | (m - rate >= k)
    moved = tl.where(inside, written * gap / (stays * d + written), 0.0)  # how far this token moved the mean
    by_read, e_kept = d_out * past * present * gap, stays * (e - dn * moved)
    tl.store(DV + at, written * dn + present * d_out, kept)
    tl.store(DK + at, written * e + (stays * dn * moved + by_read) * d + tl.where(passed, 0.0, peak), kept)
    peak = tl.where(passed, peak, 0.0)
    return (
        stays * decay,
        stays * (coupling - decay * moved),
        tl.where(passed, passes, 0.0),
        stays * dn + past * d_out,
        e_kept - by_read,
        peak,
        d_rate - e_kept * d - tl.where(inside, peak, 0.0),
        d_bonus + by_read * d,
    )


@Launcher
@triton.jit(do_not_specialize=["seq", "parts", "totalling"])
def _backward_kernel(
    DOut, K, W, U, First, Last, Peaks, Sums, Gaps, DLast, DK, DV, DFirst, Shares,
    Offsets, Totals, seq, parts, totalling,
    WIDTH: tl.constexpr, RUN: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Shares gets each part's share of the gradients of w and u."""
    place = locate(Offsets, seq, parts, WIDTH, COLS)
    col, zero = place[2], tl.zeros((COLS,), tl.float32)
    rate, bonus = tl.exp(load(W + col, col < WIDTH)), load(U + col, col < WIDTH)
    n, d, _ = _load_state(Last, place, WIDTH)
    dn, dd, dm = _load_state(DLast, place, WIDTH)
    empty = zero + 1, zero, zero + 1, zero, zero, zero, zero, zero
    last = zero, zero, zero, dn, dn * _mean(n, d) + dd, dm - dn * n - dd * d, zero, zero
    _, _, _, dn, e, peak, d_rate, d_bonus = walk(
        _load_saved, _step_back, _join_gradients, True, (DOut, K, Peaks, Sums, Gaps, DK, DV, rate, bonus), place,
        empty, last, Totals, parts, totalling, WIDTH, (RUN + 1) // 2, STAGES,
    )  # fmt: skip
    n, d, _ = _load_state(First, place, WIDTH)
    dd = e - dn * _mean(n, d)
    _store_state(DFirst, dn, dd, e * d + peak, place, is_last(place, parts, totalling, WIDTH), WIDTH)
    Own = Shares + (place[0] * parts + place[1]) * (2 * WIDTH) + col
    tl.store(Own, d_rate * rate, col < WIDTH)
    tl.store(Own + WIDTH, d_bonus, col < WIDTH)


def _fwd(
    needs: Needs, w: Tensor, u: Tensor, k: Tensor, v: Tensor, first: Tensor, offsets: Tensor | None
) -> tuple[Tensors, Tensors]:
    (w, u, k, v, first), offsets = map(dense, (w, u, k, v, first)), dense_if_given(offsets)
    out, last = torch.empty_like(v), k.new_empty(first.shape)
    saved: Tensors = (None,) * 4
    if any(needs):
        saved = *(torch.empty_like(x, dtype=torch.float32) for x in (first, k, k)), torch.empty_like(v)
    launch_walk(_forward_kernel, (k, v, w, u, first, out, last, *saved), offsets, plan_tokens(k, offsets, 4))
    return (out, last), (k, w, u, first, *saved, offsets)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (k, w, u, first), offsets = saved[:4], saved[-1]
    plan, found = plan_tokens(k, offsets, 8), [torch.empty_like(x) for x in (k, k, first)]
    parts = k.new_empty((len(first) * plan.parts, 2, len(w)), dtype=torch.float32)
    launch_walk(_backward_kernel, (dense(grads[0]), *saved[:-1], dense(grads[1]), *found, parts), offsets, plan)
    return parts[:, 0].sum(0).to(w.dtype), parts[:, 1].sum(0).to(u.dtype), *found


_apply = differentiable(_fwd, _bwd)


def rwkv4(
    w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor, cu_seqlens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _apply(w, u, k, v, state, cu_seqlens)
