"""The delta rules without a gate or with a scalar one, a chunk at a time."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import default_scale, packed_lengths
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._carry import carry, first_state
from popcorn.impls.chunked._chunks import Chunks, add_product, chunkwise, spread_heads
from popcorn.impls.chunked._decay import decay_across, decay_from_start, decay_to_end, pair_decays
from popcorn.impls.chunked._delta import run_memory, solve_writes, write_weights
from popcorn.impls.chunked.gated_delta_rule import mix_gated


def _mix_ungated(chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> Sequence[Tensor]:
    if chunks.size == 1:
        return mix_gated(chunks, state, q, k, v, torch.zeros_like(beta), beta)
    q, k, scores, overlaps = (spread_heads(x, v.shape[1]) for x in (q, k, (q @ k.mT).tril(), k @ k.mT))
    no_decay = v.new_ones(*v.shape[:2], 1, 1)
    u, starts, state = solve_writes(chunks, state, write_weights(overlaps, beta), v, k, k, no_decay)
    return add_product(q @ starts, scores, u), state


@CHUNKED.implements("delta_rule")
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    tokens = [q, k, v, beta[..., None]]
    o, state = run_memory(_mix_ungated, tokens, default_scale(softmax_scale, q), initial_state, cu_seqlens)
    return (o, state) if output_final_state else o


@CHUNKED.implements("gated_delta_product")
def gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    num_householder: int = 1,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    n = num_householder
    if cu_seqlens is not None:
        packed_lengths(cu_seqlens, q.shape[1])  # so that an error counts tokens, not writes
    # Each write becomes a token of its own: the first takes the decay, and only the last one's output is kept.
    state = first_state(initial_state, v, cu_seqlens, v.shape[2], k.shape[3], v.shape[3])
    queries, gates = F.pad(q[:, :, None], (0, 0, 0, 0, n - 1, 0)), F.pad(g[:, :, None], (0, 0, 0, n - 1))
    tokens = [queries.flatten(1, 2), k, v, gates.flatten(1, 2)[..., None], beta[..., None]]
    o, state = chunkwise(mix_gated, state, tokens, None if cu_seqlens is None else n * cu_seqlens)
    o = (default_scale(softmax_scale, q) * o[:, n - 1 :: n]).to(q.dtype)
    return (o, state) if output_final_state else o


def _comba_token(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, p: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    S = torch.addcmul(g.exp() * S, k.mT, beta * torch.baddbmm(v, p, S, alpha=-1))
    return S, torch.bmm(q, S)


def _mix_comba(
    chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, p: Tensor, g: Tensor, beta: Tensor
) -> Sequence[Tensor]:
    q, k, p = (spread_heads(x, v.shape[1]) for x in (q, k, p))
    if chunks.size == 1:
        return carry(chunks, _comba_token, state, q, k, v, p, g, beta)
    pairs, from_start = pair_decays(g), decay_from_start(g)
    # p reads before its own token's decay, so it sees the decays of the row above.
    weights = write_weights((p @ k.mT) * F.pad(pairs, (0, 0, 1, -1)), beta)
    reads = p * F.pad(from_start, (0, 0, 1, -1), value=1)
    u, starts, state = solve_writes(chunks, state, weights, v, reads, k * decay_to_end(g), decay_across(g))
    return add_product((q * from_start) @ starts, (q @ k.mT) * pairs, u), state


@CHUNKED.implements("comba")
def comba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor,
    g: Tensor,
    beta: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    tokens = [q, k, v, p, g[..., None], beta[..., None]]
    o, state = run_memory(_mix_comba, tokens, default_scale(softmax_scale, q), initial_state, cu_seqlens)
    return (o, state) if output_final_state else o
