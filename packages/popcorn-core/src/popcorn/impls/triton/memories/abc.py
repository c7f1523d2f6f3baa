# mypy: allow-untyped-defs, allow-incomplete-defs
"""ABC as gated slot attention. With u_t = s_t − z_(t−1), a token writes σ(u_t) and keeps σ(−u_t) of the slot.

The two shares add up to 1 whatever the rounding of z, and their gradients vanish where one token dominates. Both are
float32, since their gradients cancel in that of s.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from popcorn._ops._common import default_scale
from popcorn._ops._sequences import Result
from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, dense_if_given
from popcorn.impls.triton.memories.gsa import gsa
from popcorn.impls.triton.memories.steps import EMPTY_LOG, is_step, step_slots
from popcorn.impls.triton.scans.walk import entering, launch_walk, leave, load, locate, shares, walk, walk_affine
from popcorn.plugin import dense, differentiable


@triton.jit
def _load(tensors, token, at, inside):
    return tl.where(inside, tl.maximum(load(tensors[0] + at, inside), EMPTY_LOG), EMPTY_LOG)


@triton.jit
def _join(tensors, state, total):
    """A state is (m, d), with z = m + log d."""
    old, new, m = shares(state[0], total[0])
    return m, old * state[1] + new * total[1]


@triton.jit
def _step(tensors, state, s, at, inside, kept):
    old, new, m = shares(state[0], s)
    old, new = old * state[1], tl.where(inside, new, 0.0)
    tl.store(tensors[1] + at, new / (old + new), kept)
    odds = new / old
    small = odds * (odds * (odds * (0.25 * odds - 1 / 3) + 0.5) - 1)  # −log(1 + odds), where 1 + odds would round
    tl.store(tensors[2] + at, tl.where(odds < 0.03, small, -libdevice.fast_logf(1 + odds)), kept)
    return m, old + new


@Launcher
@triton.jit(do_not_specialize=["seq", "parts", "totalling"])
def _shares_kernel(
    S, Writes, G, First, Last, Offsets, Totals, seq, parts, totalling,
    WIDTH: tl.constexpr, RUN: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    place, zero = locate(Offsets, seq, parts, WIDTH, COLS), tl.zeros((COLS,), tl.float32)
    empty = zero + EMPTY_LOG, zero
    first = empty if First is None else (entering(First, place, WIDTH), zero + 1)
    m, d = walk(
        _load, _step, _join, False, (S, Writes, G), place, empty, first, Totals, parts, totalling, WIDTH, RUN, STAGES
    )
    leave(Last, m + tl.log(d), place, parts, totalling, WIDTH)


@triton.jit
def _load_saved(tensors, token, at, inside):
    Writes, G, DWrites, DG, _ = tensors
    written, decay = load(Writes + at, inside), tl.exp(load(G + at, inside))
    return written, decay, written * (decay * load(DWrites + at, inside) - load(DG + at, inside))


@triton.jit
def _step_back(tensors, state, loaded, at, inside, kept):
    """The state is the gradient of z, and `du` that of u."""
    written, decay, du = loaded
    tl.store(tensors[4] + at, du + written * state[1], kept)
    return decay * state[0], decay * state[1] - du


@Launcher
@triton.jit(do_not_specialize=["seq", "parts", "totalling"])
def _gradient_kernel(
    Writes, G, DWrites, DG, DS, DLast, DFirst, Offsets, Totals, seq, parts, totalling,
    WIDTH: tl.constexpr, RUN: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    place, tensors = locate(Offsets, seq, parts, WIDTH, COLS), (Writes, G, DWrites, DG, DS)
    walk_affine(
        _load_saved, _step_back, True, tensors, place, DLast, DFirst, Totals, parts, totalling, WIDTH, RUN, STAGES
    )


def _fwd(
    needs: Needs, s: Tensor, first: Tensor | None, offsets: Tensor | None, output_final_state: bool
) -> tuple[Tensors, Tensors]:
    s, first, offsets = dense(s), dense_if_given(first), dense_if_given(offsets)
    (writes, g), last = (torch.empty_like(s, dtype=torch.float32) for _ in range(2)), None
    if output_final_state:
        last = g.new_empty((len(s) if offsets is None else len(offsets) - 1, *s.shape[2:]))
    launch_walk(_shares_kernel, (s, writes, g, first, last), offsets)
    return (writes, g) if last is None else (writes, g, last), (s, writes, g, first, offsets)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (s, writes, g, first, offsets), (d_writes, dg, *d_last) = saved, map(dense, grads)
    ds, d_first = torch.empty_like(s), None if first is None else torch.empty_like(first)
    launch_walk(_gradient_kernel, (writes, g, d_writes, dg, ds, d_last[0] if d_last else None, d_first), offsets)
    return ds, d_first


_shares = differentiable(_fwd, _bwd)


def abc(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    first_z = means = None
    if initial_state is not None:
        if is_step(cu_seqlens, q, k, v, s, initial_state):
            return step_slots(
                q, k, v, s, None, initial_state, float(default_scale(softmax_scale, q)), output_final_state
            )
        count, z, means = initial_state.float().split([1, 1, k.shape[3] + v.shape[3]], -1)
        first_z = z.where(count > 0.5, EMPTY_LOG.value)[..., 0]
    writes, g, *last_z = _shares(s, first_z, cu_seqlens, output_final_state)
    result = gsa(q, k, v, writes, g, softmax_scale, means, output_final_state, cu_seqlens)
    if not output_final_state:
        return result
    if initial_state is None:
        count = z = torch.zeros_like(last_z[0][..., None])
    count = count + (s.shape[1] if cu_seqlens is None else cu_seqlens.diff()[:, None, None, None])
    return result[0], torch.cat([count, last_z[0][..., None].where(count > 0.5, z), result[1]], -1)
