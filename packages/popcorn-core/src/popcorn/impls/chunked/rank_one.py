"""Recurrences with a rank-one term in the transition, a chunk at a time.

Each token makes two writes: v along k, which is known in advance, and u = Sᵀa along b, which the delta rules'
triangular system gives.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._carry import carry
from popcorn.impls.chunked._channel_decay import Decayed, channel_scores, own_scores
from popcorn.impls.chunked._chunks import Chunks, add_product, spread_heads
from popcorn.impls.chunked._delta import run_memory, solve_writes, write_weights


def _token_step(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, decay: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    kept = S if decay is None else decay.mT * S
    S = torch.baddbmm(kept, torch.cat([k, b], 1).mT, torch.cat([v, torch.bmm(a, S)], 1))
    return S, torch.bmm(q, S)


def _two_writes(chunks: Chunks, state: Tensor, v: Tensor, decayed: Decayed) -> tuple[Tensor, Tensor]:
    """`decayed` has the reads q and a, and the writes k and b. Its scores for q include the diagonal."""
    ((qk, qb), (ak, ab)), (q, a), (k, b), across = decayed
    # With β = −1 the solve gives −(I − ab)⁻¹, whose sign turns the subtracted read into an added one.
    weights = write_weights(ab, -torch.ones_like(ab[..., :1]))
    u, starts, state = solve_writes(chunks, state, weights, -ak @ v, a, b, across, also=k.mT @ v)
    return add_product(add_product(q @ starts, qk, v), qb, u), state


def _mix_iplr(chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Sequence[Tensor]:
    q, k, a, b = (spread_heads(x, v.shape[1]) for x in (q, k, a, b))
    if chunks.size == 1:
        return carry(chunks, _token_step, state, q, k, v, a, b)
    scores = [[(q @ k.mT).tril(), (q @ b.mT).tril()], [(a @ k.mT).tril(-1), a @ b.mT]]
    return _two_writes(chunks, state, v, Decayed(scores, [q, a], [k, b], v.new_ones(*v.shape[:2], 1, 1)))


@CHUNKED.implements("iplr_delta_rule")
def iplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state: Tensor,
    softmax_scale: float | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    o, state = run_memory(_mix_iplr, [q, k, v, a, b], default_scale(softmax_scale, q), initial_state, cu_seqlens)
    return o, state.float()


def _mix_rwkv7(
    chunks: Chunks, state: Tensor, r: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, w: Tensor
) -> Sequence[Tensor]:
    r, k, a, b = (spread_heads(x, v.shape[1]) for x in (r, k, a, b))
    decay = w.exp()
    if chunks.size == 1:
        return carry(chunks, _token_step, state, r, k, v, a, b, decay)
    decayed = channel_scores([r * decay, a], [k, b], decay)
    (rk, rb), by_a = decayed.scores
    by_r = [rk + own_scores(r, k), rb + own_scores(r, b)]
    return _two_writes(chunks, state, v, decayed._replace(scores=[by_r, by_a]))


@CHUNKED.implements("rwkv7")
def rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    softmax_scale: float = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    o, state = run_memory(_mix_rwkv7, [r, k, v, a, b, w], softmax_scale, initial_state, cu_seqlens)
    return (o, state) if output_final_state else o
