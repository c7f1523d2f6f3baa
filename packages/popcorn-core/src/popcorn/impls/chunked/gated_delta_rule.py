"""The delta rule with one gate for each token and head, a chunk at a time."""

from collections.abc import Sequence

from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._carry import first_state
from popcorn.impls.chunked._chunks import Chunks, add_product, chunkwise, spread_heads
from popcorn.impls.chunked._decay import decay_across, decay_from_start, decay_to_end, pair_decays
from popcorn.impls.chunked._delta import single_tokens, solve_writes, write_weights


def mix_gated(
    chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> Sequence[Tensor]:
    heads = v.shape[1]
    if chunks.size == 1:
        return single_tokens(chunks, state, spread_heads(q, heads), spread_heads(k, heads), v, g, beta)
    q, k, scores, overlaps = (spread_heads(x, heads) for x in (q, k, q @ k.mT, k @ k.mT))
    pairs, from_start = pair_decays(g), decay_from_start(g)
    weights = write_weights(overlaps * pairs, beta)
    u, starts, state = solve_writes(chunks, state, weights, v, k * from_start, k * decay_to_end(g), decay_across(g))
    return add_product((q * from_start) @ starts, scores * pairs, u), state


@CHUNKED.implements("gated_delta_rule")
def gated_delta_rule(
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
    state = first_state(initial_state, v, cu_seqlens, v.shape[2], k.shape[3], v.shape[3])
    o, state = chunkwise(mix_gated, state, [q, k, v, g[..., None], beta[..., None]], cu_seqlens)
    o = (default_scale(softmax_scale, q) * o).to(q.dtype)
    return (o, state) if output_final_state else o
