"""The delta rules with a gate for each channel, a chunk at a time: KDA, and Oja's rule as its transpose."""

from collections.abc import Sequence

import torch
from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._carry import carry
from popcorn.impls.chunked._channel_decay import channel_scores, channel_sums, own_scores
from popcorn.impls.chunked._chunks import Chunks, add_product, spread_heads
from popcorn.impls.chunked._delta import run_memory, single_tokens, solve_writes, write_weights


def _mix_kda(
    chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> Sequence[Tensor]:
    q, k = spread_heads(q, v.shape[1]), spread_heads(k, v.shape[1])
    if chunks.size == 1:
        return single_tokens(chunks, state, q, k, v, g, beta)
    decay = g.exp()
    ([scores], [overlaps]), (queries, reads), [writes], across = channel_scores([q * decay, k * decay], [k], decay)
    u, starts, state = solve_writes(chunks, state, write_weights(overlaps, beta), v, reads, writes, across)
    return add_product(queries @ starts, scores + own_scores(q, k), u), state


@CHUNKED.implements("kda")
def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    tokens = [q, k, v, g, beta[..., None]]
    o, state = run_memory(_mix_kda, tokens, default_scale(softmax_scale, q), initial_state, cu_seqlens)
    return (o, state) if output_final_state else o


def _oja_token(S: Tensor, q: Tensor, k: Tensor, v: Tensor, gv: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    S = S * gv.exp()
    S = torch.addcmul(S, (beta * torch.baddbmm(k, v, S.mT, alpha=-1)).mT, v)
    return S, torch.bmm(q, S)


def _mix_oja(
    chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, gv: Tensor, beta: Tensor
) -> Sequence[Tensor]:
    """Sᵀ is KDA's state with v as the key and k as the value, but q reads it from the other side."""
    q, k = spread_heads(q, v.shape[1]), spread_heads(k, v.shape[1])
    if chunks.size == 1:
        return carry(chunks, _oja_token, state, q, k, v, gv, beta)
    decay = gv.exp()
    [[overlaps]], [reads], [writes], across = channel_scores([v * decay], [v], decay)
    u, starts, state = solve_writes(chunks, state.mT, write_weights(overlaps, beta), k, reads, writes, across)
    scores = q @ u.mT
    earlier = channel_sums(scores, v, decay, q @ starts.mT)
    return torch.addcmul(decay * earlier, scores.diagonal(0, -2, -1)[..., None], v), state.mT


@CHUNKED.implements("gated_oja_rule")
def gated_oja_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gv: Tensor,
    beta: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    tokens = [q, k, v, gv, beta[..., None]]
    o, state = run_memory(_mix_oja, tokens, default_scale(softmax_scale, q), initial_state, cu_seqlens)
    return (o, state) if output_final_state else o
