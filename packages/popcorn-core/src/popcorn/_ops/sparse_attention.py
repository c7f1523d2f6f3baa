"""Sparse attention: each query reads its neighbours, summaries of blocks, or a few chosen blocks."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import MODERATE, RATE, UNIT, Scale, default_scale, positive, wide
from popcorn._ops._diagnostics import without_gradient
from popcorn._ops._shapes import Shape, sequences
from popcorn._ops.attention import GROUPED_HEADS, KEYS, QUERIES, attend, attn, distances, heads_first
from popcorn.spec import Float, MixedFloat, Rule, Size, Tries, Values
from popcorn.spec._contract import declare

BlockSize = Annotated[int, Size(64)]
BranchGates = MixedFloat[Tensor, "batch seq q_heads", RATE]


@declare(
    requires=[*map(positive, ("head_dim", "kernel_size", "dilation"))],
    shapes=sequences(
        {"heads": 4, "head_dim": 32, "kernel_size": 7},
        {"heads": 16, "head_dim": 64, "kernel_size": 63},
        lengths=[(1, 1), (2, 64), (8, 256), (4, 1024), (1, 4096)],
    ),
    flops=lambda batch, heads, seq, head_dim, kernel_size: 4 * batch * heads * seq * min(seq, kernel_size) * head_dim,
)
def neighborhood_attn(
    q: Float[Tensor, "batch heads seq head_dim", QUERIES],
    k: Float[Tensor, "batch heads seq head_dim", KEYS],
    v: Float[Tensor, "batch heads seq head_dim", MODERATE],
    kernel_size: Annotated[int, Size(7)] = 7,
    dilation: Annotated[int, Tries(2, 5, apart=(1,))] = 1,
    softmax_scale: Scale = None,
) -> Float[Tensor, "batch heads seq head_dim"]:
    """Attention to the neighbours on both sides, with heads before positions.

        y_i = Σ_j softmax_j(c · ⟨q_i, k_j⟩) · v_j        over j = i + m · dilation with |m| ≤ ⌊kernel_size / 2⌋

    c is `softmax_scale`, or 1 / √head_dim. Near the ends the window is cut off, where the paper moves it
    inward. An even `kernel_size` acts as the next odd one. The result has q's dtype.

    Source: Neighborhood Attention Transformer, https://arxiv.org/abs/2204.07143
    """
    apart = distances(q.shape[2], q.shape[2], q.device).abs()
    near = (apart % dilation == 0) & (apart // dilation <= kernel_size // 2)
    scores = wide(wide(q) @ wide(k).mT) * default_scale(softmax_scale, q)
    return attend(scores.masked_fill(~near, -torch.inf), wide(v)).to(q.dtype)


def unfinished(positions: Tensor, blocks: int, block_size: int) -> Tensor:
    """[positions, blocks], true where the block ends after the position."""
    return torch.arange(blocks, device=positions.device) >= (positions[:, None] + 1) // block_size


_NSA_MODELS: list[Shape] = [
    {"q_heads": 16, "kv_heads": 1, "head_dim": 64},
    {"q_heads": 32, "kv_heads": 2, "head_dim": 128},
]


@declare(
    requires=[GROUPED_HEADS, *map(positive, ("head_dim", "block_size"))],
    twins={"value_dim": "head_dim"},
    shapes=[
        {**model, "batch": batch, "seq": seq, "kv_seq": seq // 64}
        for model in _NSA_MODELS
        for batch, seq in [(1, 128), (2, 512), (4, 2048), (1, 16384)]
    ],
    flops=lambda batch, q_heads, seq, kv_seq, head_dim, value_dim: (
        2 * batch * q_heads * seq * kv_seq * (head_dim + value_dim)
    ),
    needed={"flops": lambda: 1 / 2},  # causal
)
def nsa_compression(
    q: Float[Tensor, "batch seq q_heads head_dim", MODERATE],
    k: Float[Tensor, "batch kv_seq kv_heads head_dim", Values("", UNIT.draw, MODERATE.hazards)],
    v: Float[Tensor, "batch kv_seq kv_heads value_dim", MODERATE],
    block_size: BlockSize = 64,
    softmax_scale: Scale = None,
) -> tuple[Tensor, Tensor]:
    """Attention to one key and value for each finished block of tokens: the first branch of `nsa`.

        z_in = c · ⟨q_i, k_n⟩        over the blocks n with (n + 1) · block_size ≤ i + 1
        y_i = Σ_n softmax_n(z_in) · v_n        lse_i = ln Σ_n e^(z_in)

    c is `softmax_scale`, or 1 / √head_dim. `k` and `v` are pooled already, so kv_seq is usually
    ⌈seq / block_size⌉. Returns (y, lse): y is [batch, seq, q_heads, value_dim] in q's dtype, and lse is
    [batch, seq, q_heads], always float32, and passes no gradient. Both are 0 until the first block ends.

    Source: Native Sparse Attention, https://arxiv.org/abs/2502.11089
    """
    queries, keys, values = (heads_first(x, q.shape[2]) for x in (q, k, v))
    hidden = unfinished(torch.arange(q.shape[1], device=q.device), k.shape[1], block_size)
    scores = (wide(queries @ keys.mT) * default_scale(softmax_scale, q)).masked_fill(hidden, -torch.inf)
    y = attend(scores, values).transpose(1, 2).to(q.dtype).contiguous()
    lse = scores.logsumexp(-1).masked_fill(hidden.all(-1), 0).mT.float().contiguous()
    return y, without_gradient(lse, y)


def block_means(x: Tensor, block_size: int) -> Tensor:
    """[batch, seq, ...] as wide [batch, blocks, ...]. The last block is filled with zeros, and is never read if so."""
    blocks = max(1, -(-x.shape[1] // block_size))
    filled = F.pad(wide(x), (0, 0, 0, 0, 0, blocks * block_size - x.shape[1]))
    return filled.unflatten(1, (blocks, block_size)).mean(2)


def best_blocks(q: Tensor, means: Tensor, positions: Tensor, count: int, block_size: int, scale: float) -> Tensor:
    """The blocks that the queries at `positions` keep, as [batch, positions, kv_heads, count].

    A query with fewer candidates than `count` also gets blocks from its future, which causality hides.
    """
    blocks, kv_heads = means.shape[1:3]
    # Rounding must not decide a choice, so this ignores autocast.
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        groups = wide(q).unflatten(2, (kv_heads, q.shape[2] // kv_heads))
        z = scale * torch.einsum("bihgd,bnhd->bhgin", groups, means)
        merit = z.masked_fill(unfinished(positions, blocks, block_size), -torch.inf).softmax(-1).sum(2)
    index, own = torch.arange(blocks, device=q.device), positions[:, None] // block_size
    merit = merit.masked_fill((index == 0) | (index >= own - 1), torch.inf).masked_fill(index > own, -1)
    return merit.topk(count).indices.transpose(1, 2)


# Two right kernels may break a near tie differently, so the drawn inputs have none: the means of the key blocks
# are evenly spaced along (1, …, 1), and the queries of a group lean the same way along it.
def _ranked_keys(z: Tensor, rng: torch.Generator, block_size: int) -> Tensor:
    means = block_means(z, block_size)
    ranks = torch.rand((*means.shape[:3], 1), generator=rng, device=z.device).argsort(1)
    levels = (2 * ranks + 1) / means.shape[1] - 1
    return z + (levels - means).repeat_interleave(block_size, 1)[:, : z.shape[1]]


def _leaning_queries(z: Tensor, kv_heads: int) -> Tensor:
    groups = z.unflatten(2, (kv_heads, z.shape[2] // kv_heads))
    lean = groups.mean(-1, keepdim=True)
    side = torch.where(lean[:, :, :, :1] < 0, -1, 1)
    return (groups - lean + side * (z.shape[3] ** -0.5 + lean.abs())).flatten(2, 3)


RANKED_KEYS = Values("", _ranked_keys, {"large": lambda z, rng, block_size: 3 * _ranked_keys(z, rng, block_size)})
LEANING_QUERIES = Values("", _leaning_queries, {"large": lambda z, kv_heads: 3 * _leaning_queries(z, kv_heads)})


@declare(
    requires=[
        GROUPED_HEADS,
        *map(positive, ("head_dim", "block_count", "block_size")),
        Rule("window_size must not be negative", lambda window_size: window_size >= 0),
        Rule(
            "block_count must be at least 3 where blocks are dropped",
            lambda block_count, block_size, seq: block_count >= 3 or seq <= block_count * block_size,
        ),
    ],
    shapes=[
        {**shape, "block_count": 16, "block_size": 64}
        for shape in sequences(*_NSA_MODELS, lengths=[(1, 1), (1, 128), (2, 256), (2, 2048), (1, 4096)])
    ],
    # The edge cases get small blocks: at the usual size they are so short that every block would be selected.
    options=[{"window_size": 512, "block_count": 5, "block_size": 16}, {"block_count": 5, "block_size": 16}],
    flops=lambda batch, q_heads, seq, head_dim, block_count, block_size, window_size: (
        4 * batch * q_heads * seq * head_dim * (seq / block_size + min(seq, block_count * block_size + window_size))
    ),
    needed={"flops": lambda: 1 / 2},  # causal
)
def nsa(
    q: Float[Tensor, "batch seq q_heads head_dim", LEANING_QUERIES],
    k: Float[Tensor, "batch seq kv_heads head_dim", RANKED_KEYS],
    v: Float[Tensor, "batch seq kv_heads head_dim", MODERATE],
    g_cmp: BranchGates,
    g_slc: BranchGates,
    g_swa: BranchGates,
    block_count: Annotated[int, Size(16)] = 16,
    block_size: BlockSize = 64,
    window_size: Annotated[int, Tries(40, 3, apart=(0,))] = 0,
    softmax_scale: Scale = None,
) -> Float[Tensor, "batch seq q_heads head_dim"]:
    """Native sparse attention: a gated sum of causal attention to block means, to chosen blocks and to a window.

        y = g_cmp · nsa_compression(q, block means of k, block means of v)
          + g_slc · attn(q, k, v over the kept blocks) + g_swa · attn(q, k, v over the last window_size tokens)

    The query heads of a group keep the same `block_count` blocks: the first, their own, the one before it, and
    those with the most probability in the first branch, summed over the group. The choice has no gradient, and
    two right implementations may break a near tie differently. With `window_size` 0 the last term is absent
    and `g_swa` is not read. A block has `block_size` tokens, every branch uses `softmax_scale`, and the gates are
    used as they are. The result has the shape and dtype of q.

    Source: Native Sparse Attention, https://arxiv.org/abs/2502.11089, where the compression is learned and each
    branch has keys and values of its own
    """
    queries, keys, values = wide(q), wide(k), wide(v)
    scale, positions = default_scale(softmax_scale, q), torch.arange(q.shape[1], device=q.device)
    means = block_means(k, block_size)
    best = best_blocks(q, means, positions, min(block_count, means.shape[1]), block_size, scale)
    kept = best.new_zeros(*best.shape[:3], means.shape[1], dtype=torch.bool).scatter(-1, best, True)
    chosen = kept[..., positions // block_size].transpose(1, 2).repeat_interleave(q.shape[2] // k.shape[2], 1)

    y = g_cmp[..., None] * nsa_compression(queries, means, block_means(v, block_size), block_size, scale)[0]
    y = y + g_slc[..., None] * attn(queries, keys, values, True, scale, chosen)  # type: ignore[operator]
    if window_size:
        y = y + g_swa[..., None] * attn(queries, keys, values, True, scale, window=window_size)  # type: ignore[operator]
    return y.to(q.dtype).contiguous()
