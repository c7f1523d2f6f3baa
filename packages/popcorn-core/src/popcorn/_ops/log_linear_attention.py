"""Log-linear attention: a memory for each power of two of the past, weighted by the query."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import RATE, positive, wide
from popcorn._ops._recurrence import STATES, Offsets, each_sequence, outer
from popcorn._ops._sequences import (
    HEAD_RULES,
    HeadGates,
    HeadValues,
    Keys,
    Result,
    at_lengths,
    finish,
    training_and_decoding,
)
from popcorn.spec import MixedFloat, Rule, Values
from popcorn.spec._contract import declare

LEVEL_MEMORIES = Values(
    "starts with the number of tokens seen",
    lambda z: torch.cat([(100 * z[:, :1]).abs().round() % 256, z[:, 1:]], 1),  # bfloat16 counts exactly to 256
)


def level(t: Tensor, j: Tensor, levels: int) -> Tensor:
    """The number of binary digits of t XOR j, or the last level if there is none so high."""
    powers = 2 ** torch.arange(min(levels - 1, 62), device=t.device)
    return torch.bucketize((t ^ j).contiguous(), powers, right=True)


def pairwise_sums(q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, start: Tensor) -> Tensor:
    """The formula among tokens [batch, ..., seq, dim], the first of which has the position `start` [batch or 1]."""
    t = start.view(-1, *[1] * (q.ndim - 2)) + torch.arange(q.shape[-2], device=q.device)
    scores = q @ k.mT
    # Summing each span by itself keeps it exact after a very negative gate, which a difference of sums is not.
    decays = g[..., None].expand(scores.shape).tril(-1).cumsum(-2).exp()
    weights = scales.gather(-1, level(t[..., :, None], t[..., None, :], scales.shape[-1]).expand(scores.shape))
    return (weights * decays * scores).tril() @ v


def _recall(memories: Tensor, q: Tensor, g: Tensor, scales: Tensor, start: Tensor) -> Tensor:
    """What the queries read from earlier calls. Position t finds memory ℓ at level max(ℓ, level(t, start − 1))."""
    levels = scales.shape[-1]
    t = start[:, None] + torch.arange(q.shape[2], device=q.device)
    lowest = level(t, (start[:, None] - 1).clamp_min(0), levels)[:, None, :, None]
    weights = scales.gather(-1, lowest.maximum(torch.arange(levels, device=q.device)).expand_as(scales))
    return outer(weights * g.cumsum(-1).exp()[..., None], q).flatten(-2) @ memories.flatten(2, 3)


def _remember(memories: Tensor, k: Tensor, v: Tensor, g: Tensor, start: Tensor) -> Tensor:
    """The memories after these tokens, each at the level at which the last token finds it."""
    levels, seq = memories.shape[2], k.shape[2]
    every = torch.arange(levels, device=k.device)
    before, last = ((start[:, None] + n - 1).clamp_min(0) for n in (0, seq))
    moves = (every[:, None] == level(last, before, levels).maximum(every)[:, None]).to(k.dtype)
    kept = (moves[:, None] @ memories.flatten(3)).view_as(memories)
    places = level(last, start[:, None] + torch.arange(seq, device=k.device), levels)[:, None, :, None] == every
    later = F.pad(g, (0, 1))[..., 1:].flip(-1).cumsum(-1).flip(-1)
    written = outer(places * later.exp()[..., None], k).flatten(-2).mT @ v
    return g.sum(-1).exp()[..., None, None, None] * kept + written.view_as(memories)


def across_calls(
    within: Callable[..., Tensor],
    tokens: list[Tensor],
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Result:
    """The op on `tokens` (q, k, v, g, scales), given a function like `pairwise_sums` for the call's own pairs."""

    def run(state: Tensor | None, *tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        q, k, v, g, scales = (x.to(dtype).transpose(1, 2) for x in tokens)
        batch, heads, seq, key_dim = q.shape
        shape = (batch, heads, scales.shape[3], key_dim, v.shape[3])
        if state is None:
            seen, memories = q.new_zeros(1), q.new_zeros(()).expand(shape)
        else:
            seen, memories = state[:, 0].to(dtype), state[:, 1:].to(dtype).reshape(shape)
        start = seen.detach().round().long().clamp_min(0)
        o = wide(within(q, k, v, g, scales, start))
        if state is not None:
            o = o + _recall(memories, q, g, scales, start)
        if not output_final_state:
            return o.transpose(1, 2), None
        memories = _remember(memories, k, v, g, start)
        return o.transpose(1, 2), torch.cat([(seen + seq).expand(batch)[:, None], memories.flatten(1)], 1)

    dtype = torch.promote_types(tokens[0].dtype, torch.float32)
    o, state = each_sequence(run, initial_state, tokens, cu_seqlens)
    return finish(o, tokens[0], state, output_final_state)


@declare(
    requires=[
        positive("levels"),
        Rule("levels must be at most 64, as positions have 64 bits", lambda levels: levels <= 64),
        Rule(
            "levels must be at least ⌈log₂ seq⌉ + 1",
            lambda levels, seq, cu_seqlens: cu_seqlens or seq <= 2 ** (levels - 1),
        ),
        *HEAD_RULES,
    ],
    derived=STATES,
    shapes=at_lengths(
        {"heads": 4, "key_dim": 64, "value_dim": 64, "levels": 16},
        {"heads": 12, "key_dim": 128, "value_dim": 64, "levels": 16},
    ),
    options=training_and_decoding(),
    flops=lambda batch, seq, heads, key_dim, value_dim, levels: (
        batch * seq * heads * key_dim * value_dim * (4 + levels)
    ),
)
def log_linear_attn(
    q: Keys,
    k: Keys,
    v: HeadValues,
    g: HeadGates,
    level_scales: MixedFloat[Tensor, "batch seq heads levels", RATE],
    initial_state: MixedFloat[Tensor, "states 1+heads*levels*key_dim*value_dim", LEVEL_MEMORIES] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Offsets | None = None,
) -> Result:
    """Gated linear attention with one more weight for each level of a Fenwick tree over the past.

        o_t = Σ_(j≤t) λ_(t, ℓ(t, j)) · e^(g_(j+1) + … + g_t) · ⟨q_t, k_j⟩ · v_j
        ℓ(t, j) = the number of binary digits of t XOR j

    λ is `level_scales`, and scores are not scaled. Positions count from 0 in each sequence, or from the state's
    count. A sequence needs ⌈log₂ length⌉ + 1 levels. The length of a packed or continued one is not checked, as it
    lies on the device; there, higher levels use the last scale.

    Returns o with the shape and dtype of v; with `output_final_state`, (o, state). The state is float32
    [states, 1 + heads · levels · key_dim · value_dim]: the number of tokens seen, which is exact up to 2²⁴, then the
    flattened [heads, levels, key_dim, value_dim] sums of decayed k_j v_jᵀ at each level of the last token.

    Source: Log-Linear Attention, https://arxiv.org/abs/2506.04761
    """
    return across_calls(pairwise_sums, [q, k, v, g, level_scales], initial_state, output_final_state, cu_seqlens)
