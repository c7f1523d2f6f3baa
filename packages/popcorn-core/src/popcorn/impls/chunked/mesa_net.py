"""MesaNet, a chunk at a time: its statistics are gated linear attention, and its systems are solved together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._carry import carry, carry_decayed, first_state
from popcorn.impls.chunked._chunks import Chunks, add_product, chunkwise
from popcorn.impls.chunked._decay import decay_across, decay_from_start, decay_to_end, pair_decays
from popcorn.impls.chunked._ridge import Systems, solve_ridge


def _token_step(
    S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, ridge: Tensor
) -> tuple[Tensor, Tensor]:
    S = torch.addcmul(g.exp() * S, (beta * k).mT, torch.cat([k, v], -1))
    A, B = S.chunk(2, -1)
    return S, torch.bmm(torch.linalg.solve_ex(A + torch.diag_embed(ridge[:, 0]), q.mT)[0].mT, B)


@CHUNKED.implements("mesa_net")
def mesa_net(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    lamb: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    def mix(
        chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
    ) -> Sequence[Tensor]:
        ridge = lamb.to(state.dtype)[:, None].expand(q.shape[0], -1, -1, -1)
        if chunks.size == 1:
            return carry(chunks, _token_step, state, q, k, v, g, beta, ridge)
        writes = (k * (beta * decay_to_end(g))).mT @ torch.cat([k, v], -1)
        starts, state = carry_decayed(chunks, state, decay_across(g), writes)
        A, B = starts.chunk(2, -1)
        from_start, weights = decay_from_start(g), pair_decays(g) * beta.mT
        systems = Systems(*(x.flatten(0, 1) for x in (A, from_start, weights, k, ridge)))
        x = solve_ridge(systems, q.flatten(0, 1)).view(q.shape)
        return add_product((x * from_start) @ B, (x @ k.mT) * weights, v), state

    heads, width = q.shape[2:]
    state = first_state(initial_state, q, cu_seqlens, heads, width, 2 * width)
    o, state = chunkwise(mix, state, [q, k, v, g[..., None], beta[..., None]], cu_seqlens)
    return (o.to(q.dtype), state) if output_final_state else o.to(q.dtype)
