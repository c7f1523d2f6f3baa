"""Native sparse attention, branch by branch, in blocks of queries."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import default_scale, wide
from popcorn._ops._diagnostics import without_gradient
from popcorn._ops.sparse_attention import best_blocks, block_means, unfinished
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._blocks import Block, blockwise
from popcorn.impls.chunked._products import operand_dtype, product
from popcorn.impls.chunked._softmax import attend, hide, queries_per_block, stack_heads
from popcorn.impls.chunked.attention import attn

_ALL = slice(None)


def _query_blocks(q: Tensor, keys: int, first: int = 0) -> list[slice]:
    batch, seq, heads, _ = q.shape
    step = queries_per_block(batch * heads, keys, q.device)
    return [slice(start, min(seq, start + step)) for start in range(first, seq, step)]


def _positions(rows: slice, device: torch.device) -> Tensor:
    return torch.arange(rows.start, rows.stop, device=device)


def _compressed(q: Tensor, k: Tensor, v: Tensor, block_size: int, scale: float) -> Tensor:
    """The wide output, with the log-sum-exp as one more channel."""
    dtype = operand_dtype(q)

    def compute(rows: slice, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = product(q.transpose(1, 2), k.mT, dtype, scale)
        hide(scores, unfinished(_positions(rows, q.device), k.shape[2], block_size))
        return torch.cat([attend(scores, v, dtype), scores.detach().logsumexp(-1).mT[..., None]], -1)

    blocks = []
    for rows in _query_blocks(q, k.shape[1], first=block_size - 1 if k.shape[1] else q.shape[1]):
        keys = (_ALL, _ALL, slice(rows.stop // block_size))
        blocks.append(Block(partial(compute, rows), (_ALL, rows), ((_ALL, rows), keys, keys)))
    shape, working = (*q.shape[:3], v.shape[3] + 1), torch.promote_types(q.dtype, torch.float32)
    return blockwise(blocks, shape, working, q, stack_heads(k, dtype), stack_heads(v, dtype))


@CHUNKED.implements("nsa_compression")
def nsa_compression(
    q: Tensor, k: Tensor, v: Tensor, block_size: int = 64, softmax_scale: float | None = None
) -> tuple[Tensor, Tensor]:
    y, lse = _compressed(q, k, v, block_size, default_scale(softmax_scale, q)).split([v.shape[3], 1], -1)
    y = y.to(q.dtype).contiguous()
    return y, without_gradient(lse[..., 0].float(), y)


def _selected(q: Tensor, k: Tensor, v: Tensor, means: Tensor, count: int, size: int, scale: float) -> Tensor:
    (batch, seq, heads, dim), kv_heads, dtype = q.shape, k.shape[2], operand_dtype(q)
    group = heads // kv_heads
    parts = [
        best_blocks(q[:, rows], means, _positions(rows, q.device), count, size, scale)
        for rows in _query_blocks(q, means.shape[1])
    ]
    best = torch.cat(parts, 1).transpose(1, 2)

    def masked(rows: slice, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        kept = best.new_zeros(batch, kv_heads, q.shape[1], means.shape[1], dtype=torch.bool)
        kept = kept.scatter_(-1, best[:, :, rows], True)[..., : k.shape[2] // size].repeat_interleave(size, -1)
        later = torch.arange(k.shape[2], device=q.device) > _positions(rows, q.device)[:, None]
        scores = product(q.transpose(1, 2), k.mT, dtype, scale)
        hide(scores.unflatten(1, (kv_heads, group)), (later | ~kept)[:, :, None])
        return attend(scores, v, dtype)

    def gathered(rows: slice, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each query's own keys, with the heads of its group as the rows of a small attention."""
        chosen, held = best[:, :, rows], k.shape[2] // size
        key_positions = (chosen[..., None] * size + torch.arange(size, device=q.device)).flatten(3)
        lanes = torch.arange(batch * kv_heads, device=q.device).view(batch, kv_heads, 1, 1)
        index = (lanes * held + chosen.clamp_max(held - 1)).flatten()
        shape = (batch, kv_heads * q.shape[1], count * size, dim)
        # Widened first, because the gradients of all the copies are summed in the source's dtype.
        k, v = (wide(x).reshape(-1, size * dim).index_select(0, index).view(shape) for x in (k, v))
        scores = product(q.unflatten(2, (kv_heads, group)).transpose(1, 2).flatten(1, 2), k.mT, dtype, scale)
        hide(scores, (key_positions > _positions(rows, q.device)[:, None]).flatten(1, 2)[:, :, None])
        return attend(scores, v, dtype).unflatten(2, (kv_heads, q.shape[1])).permute(0, 3, 2, 1, 4).flatten(2, 3)

    # Up to this many keys, scoring all of them moves less memory than copying the chosen ones for each query.
    dense_keys = count * size * max(1, dim // max(1, group))
    blocks = []
    for rows in _query_blocks(q, min(seq, 2 * dense_keys)):
        keys = (_ALL, _ALL, slice(rows.stop + -rows.stop % size))
        compute = masked if rows.stop <= dense_keys else gathered
        blocks.append(Block(partial(compute, rows), (_ALL, rows), ((_ALL, rows), keys, keys)))
    filled = (F.pad(stack_heads(x, dtype), (0, 0, 0, -seq % size)) for x in (k, v))
    return blockwise(blocks, q.shape, means.dtype, q, *filled)


@CHUNKED.implements("nsa")
def nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor,
    g_swa: Tensor,
    block_count: int = 16,
    block_size: int = 64,
    window_size: int = 0,
    softmax_scale: float | None = None,
) -> Tensor:
    scale, means = default_scale(softmax_scale, q), block_means(k, block_size)
    y = g_cmp[..., None] * _compressed(q, means, block_means(v, block_size), block_size, scale)[..., :-1]
    if q.shape[1] <= block_count * block_size:
        y = y.addcmul(g_slc[..., None], attn(q, k, v, True, scale))
    else:
        y = y.addcmul(g_slc[..., None], _selected(q, k, v, means, block_count, block_size, scale))
    if window_size:
        y = y.addcmul(g_swa[..., None], attn(q, k, v, True, scale, window=window_size))
    return y.to(q.dtype).contiguous()
