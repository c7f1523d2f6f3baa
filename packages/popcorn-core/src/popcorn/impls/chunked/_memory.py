"""The algebra of a memory without feedback: S ← decay ⊙ S + k vᵀ, read by q.

Within a chunk, queries meet keys in a causal matrix of scores. Only the state crosses from one chunk to the next.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from popcorn.impls.chunked._carry import carry, carry_decayed
from popcorn.impls.chunked._chunks import Chunks, add_product, is_launch_bound, spread_heads
from popcorn.impls.chunked._decay import decay_across, decay_from_start, decay_to_end, pair_decays
from popcorn.impls.chunked._split_decay import SplitDecay


def mix_undecayed(chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """No gate."""

    def step(S: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return torch.baddbmm(S, k.mT, v), torch.baddbmm(q @ S, (q @ k.mT).tril(), v)

    # On a CPU, one chunk at a time keeps the state in the cache.
    if len(chunks.rounds) == 1 or not is_launch_bound(state):
        return carry(chunks, step, state, q, k, v)
    starts, state = carry(chunks, lambda S, write: (S + write, S), state, k.mT @ v)
    return add_product(q @ starts, (q @ k.mT).tril(), v), state


def _single_tokens(
    chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, read_first: bool = False
) -> Sequence[Tensor]:
    """Decoding: chunks of one token have no scores."""

    def step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
        after = torch.addcmul(decay.mT * S, k.mT, v)
        return after, torch.bmm(q, S if read_first else after)

    return carry(chunks, step, state, q, k, v, g.exp())


def mix_head_gates(chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Sequence[Tensor]:
    """One gate for each token and head. Queries and keys may have fewer heads than values."""
    heads = v.shape[1]
    if chunks.size == 1:
        return _single_tokens(chunks, state, spread_heads(q, heads), spread_heads(k, heads), v, g)
    q, k, scores = (spread_heads(x, heads) for x in (q, k, q @ k.mT))
    starts, state = carry_decayed(chunks, state, decay_across(g), k.mT @ (v * decay_to_end(g)))
    return add_product((q * decay_from_start(g)) @ starts, scores * pair_decays(g), v), state


def mix_channel_gates(
    chunks: Chunks, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, read_first: bool = False
) -> Sequence[Tensor]:
    """One gate for each key channel. With `read_first`, a token reads the state before its own decay and write."""
    if chunks.size == 1:
        return _single_tokens(chunks, state, q, k, v, g, read_first)
    decay = SplitDecay.of(g, read_first)
    reads, writes = q * decay.fall, k * decay.rise
    scores = (reads @ writes.mT).tril(-int(read_first)).to(v.dtype)
    starts, state = carry_decayed(chunks, state, decay.across, decay.to_end(writes).mT @ v)
    return add_product(decay.from_start(reads) @ starts, scores, v), state
