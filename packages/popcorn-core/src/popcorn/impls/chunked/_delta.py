"""The algebra that the delta rules share.

Token t writes u_t = β_t (v_t − what it reads), and it reads the chunk's first state S and the writes before it.
So the rows u_t solve a triangular system, U = T (V − R S), in which only S depends on earlier chunks.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from popcorn.impls.chunked._carry import carry, carry_linear, first_state
from popcorn.impls.chunked._chunks import Chunks, add_product, chunkwise, is_launch_bound


def write_weights(overlaps: Tensor, beta: Tensor) -> Tensor:
    """T = (I + Diag(β) L)⁻¹ Diag(β), where L is `overlaps` below the diagonal and β is [..., size, 1]."""
    return torch.linalg.solve_triangular(
        beta * overlaps, torch.diag_embed(beta.squeeze(-1)), upper=False, unitriangular=True
    )


def _chunk_step(
    S: Tensor,
    weights: Tensor,
    values: Tensor,
    reads: Tensor,
    writes: Tensor,
    across: Tensor,
    also: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    u = torch.bmm(weights, torch.baddbmm(values, reads, S, alpha=-1))
    kept = across * S if also is None else torch.addcmul(also, across, S)
    return torch.baddbmm(kept, writes.mT, u), u, S


def solve_writes(
    chunks: Chunks,
    state: Tensor,
    weights: Tensor,
    values: Tensor,
    reads: Tensor,
    writes: Tensor,
    across: Tensor,
    also: Tensor | None = None,
) -> list[Tensor]:
    """U = weights (values − reads S), then S ← across ⊙ S + writesᵀ U + also, in each chunk.

    Returns U, the state before each chunk, and the last state.
    """
    if len(chunks.rounds) == 1 or not is_launch_bound(state):
        extra = [] if also is None else [also]
        return carry(chunks, _chunk_step, state, weights, values, reads, writes, across, *extra)
    # Forming each chunk's transition costs more arithmetic, but leaves one product in the sequential loop.
    weighted = writes.mT @ weights
    identity = torch.eye(state.shape[-2], dtype=state.dtype, device=state.device)
    transitions = add_product(across * identity, weighted, reads, -1)
    added = weighted @ values if also is None else add_product(also, weighted, values)
    starts, state = carry_linear(chunks, state, transitions, added)
    return [weights @ add_product(values, reads, starts, -1), starts, state]


def _token_step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    S = decay.mT * S
    S = torch.addcmul(S, k.mT, beta * torch.baddbmm(v, k, S, alpha=-1))
    return S, torch.bmm(q, S)


def single_tokens(
    chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> list[Tensor]:
    """Decoding: with chunks of one token there is no system to solve. The gate has one channel or all."""
    return carry(chunks, _token_step, state, q, k, v, g.exp(), beta)


def run_memory(
    mix: Callable[..., Sequence[Tensor]],
    tokens: Sequence[Tensor],
    scale: float,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`chunkwise` over a key_dim × value_dim state, with scaled outputs. Tokens start with q, k, v."""
    _, k, v, *_ = tokens
    state = first_state(initial_state, v, cu_seqlens, v.shape[2], k.shape[3], v.shape[3])
    o, state = chunkwise(mix, state, tokens, cu_seqlens)
    return (scale * o).to(v.dtype), state
