"""The loop of the test-time learners, with its derivative written out.

    x = keys · S        e = offset + slope ⊙ N(x)        u = G(e)        S ← kept · S + writesᵀ u

G is the Jacobian of N at x, which layer norm's backward pass applies in one operation. Blocks are small, so the
time goes by the number of operations, and autograd would need several times as many for the derivative of G.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.impls.chunked._chunks import Chunks, without_autocast
from popcorn.plugin import differentiable

_RESIDUALS_OF_A_ROUND = 7


class _Norm(NamedTuple):
    x: Tensor
    normed: Tensor
    mean: Tensor
    inverse_sd: Tensor


def _jacobian(e: Tensor, at: _Norm, gain: float | None = None) -> Tensor:
    """G(e). G is symmetric, so this is its own backward pass. A `gain` replaces the 1 / sd(x) that multiplies e."""
    if gain is None:
        backward = torch.ops.aten.native_layer_norm_backward.default
        return backward(e, at.x, e.shape[2:], at.mean, at.inverse_sd, None, None, (True, False, False))[0]
    # Correcting the result above would lose three digits in a first block, where sd(x) is √eps.
    cancelled = torch.addcmul(e.sum(2, keepdim=True), at.normed, _dot(e, at.normed))
    return (gain * e).addcmul_(cancelled, at.inverse_sd, value=-1 / e.shape[2])


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(2, keepdim=True)


def _back_through_error(
    du: Tensor, e: Tensor, u: Tensor, slope: Tensor, at: _Norm, gain: float | None
) -> tuple[Tensor, Tensor]:
    """The gradients of e and of x, which reaches u through e, through G's own N(x), and through 1 / sd(x)."""
    de, scaled, minus_mean = _jacobian(du, at, gain), at.normed * at.inverse_sd, -1 / e.shape[2]
    d_normed = (slope * de).addcmul_(du, _dot(e, scaled), value=minus_mean)
    d_normed.addcmul_(e, _dot(du, scaled), value=minus_mean)
    over_sd = u if gain is None else u.sub(e, alpha=gain)
    dx = _jacobian(d_normed, at).addcmul_(scaled, _dot(du, over_sd), value=minus_mean)
    # dx sums to zero. With a gain, the state has a large mean, which would magnify what rounding leaves of that sum.
    return de, dx if gain is None else dx.add_(dx.sum(2, keepdim=True), alpha=minus_mean)


def _rounds(sizes: list[int], by_state: Sequence[Tensor], *by_chunk: Tensor | None) -> list[Any]:
    """For each round, the rows of the sequences that are still running, then the round's own rows of the others."""
    running = {size: [x[:size] for x in by_state] for size in set(sizes)}
    pieces = (repeat(None) if x is None else x.split(sizes) for x in by_chunk)
    return list(zip(map(running.get, sizes), *pieces, strict=False))


def _halves(S: Tensor) -> Tensor:
    return S.unflatten(1, (2, S.shape[1] // 2)).flatten(2)


def _fwd(
    needs: Sequence[bool],
    state: Tensor,
    slope: Tensor,
    offset: Tensor,
    keys: Tensor,
    reads: Tensor,
    writes: Tensor,
    kept: Tensor | None,
    sizes: list[int],
    eps: float,
    gain: float | None,
) -> tuple[tuple[Tensor, ...], Sequence[Tensor | None]]:
    state, recalled = state.clone(memory_format=torch.contiguous_format), offset.new_empty(offset.shape)
    updates, residuals, by_state = [], [slope, keys, reads, writes, kept], (state, state[:, : keys.shape[2]], slope)
    for (S, probed, scale), o, k, q, w, mix, y in _rounds(
        sizes, by_state, offset, keys, reads, writes.mT, kept, recalled
    ):
        start, x = S.clone(), torch.bmm(k, probed)
        torch.bmm(q, S, out=y)
        at = _Norm(x, *torch.native_layer_norm(x, x.shape[2:], None, None, eps))
        e = torch.addcmul(o, scale, at.normed)
        updates.append(u := _jacobian(e, at, gain))
        if mix is not None:
            torch.bmm(mix, _halves(start), out=_halves(S))
        S.baddbmm_(w, u)
        if any(needs):
            residuals += [start, e, u, *at]
    return (torch.cat(updates), recalled, state), residuals


def _bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Any], *constants: Any) -> list[Tensor | None]:
    (slope, keys, reads, writes, kept, *residuals), (sizes, _, gain) = saved, constants[-3:]
    d_updates, d_recalled, d_state = (
        grads[0],
        grads[1].contiguous(),
        grads[2].clone(memory_format=torch.contiguous_format),
    )
    d_slope, d_offsets = slope.new_zeros(len(slope), *d_updates.shape[1:]), []
    found = [None if x is None else x.new_empty(x.shape) for x in (keys, reads, writes, kept)]
    by_state = (d_state, d_state[:, : keys.shape[2]], slope, d_slope)
    rounds = _rounds(sizes, by_state, keys.mT, reads.mT, writes, kept, d_updates, d_recalled, *found)
    with without_autocast(d_state.device):
        for (dS, d_probed, scale, d_scale), k, q, w, mix, du, dy, dk, dq, dw, d_mix in reversed(rounds):
            start, e, u, *norm = residuals[-_RESIDUALS_OF_A_ROUND:]
            del residuals[-_RESIDUALS_OF_A_ROUND:]
            at = _Norm(*norm)
            de, dx = _back_through_error(torch.baddbmm(du, w, dS), e, u, scale, at, gain)
            d_offsets.append(de)
            d_scale.addcmul_(de, at.normed)
            torch.bmm(dx, start[:, : keys.shape[2]].mT, out=dk)
            torch.bmm(dy, start.mT, out=dq)
            torch.bmm(u, dS.mT, out=dw)
            if mix is not None:
                d_halves = _halves(dS)
                torch.bmm(d_halves, _halves(start).mT, out=d_mix)
                d_halves.copy_(torch.bmm(mix.mT, d_halves))
            dS.baddbmm_(q, dy)
            d_probed.baddbmm_(k, dx)
    return [d_state, d_slope.sum(1, keepdim=True), torch.cat(d_offsets[::-1]), *found]


_steps = differentiable(_fwd, _bwd)


def inner_steps(
    chunks: Chunks,
    state: Tensor,
    slope: Tensor,
    offset: Tensor,
    keys: Tensor,
    reads: Tensor,
    writes: Tensor,
    eps: float,
    kept: Tensor | None = None,
    gain: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each chunk's u, `reads` · S for the state that the chunk starts from, and the last states.

    `state` is [states, heads, rows, width], and `slope` is [heads, 1, width]. The others are [chunks, heads, ...].
    Keys meet the first rows of S. `kept` is a 2 × 2 matrix that mixes the upper and the lower half of S.
    """
    states, heads = state.shape[:2]
    tensors = (state, slope.expand(states, -1, -1, -1), offset, keys, reads, writes, kept)
    sizes = [count * heads for count in chunks.rounds]
    u, recalled, last = _steps(*(None if x is None else x.flatten(0, 1) for x in tensors), sizes, eps, gain)
    return u.view(offset.shape), recalled.view(offset.shape), last.view(state.shape)
