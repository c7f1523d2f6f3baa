"""Log-linear attention a chunk at a time: scores within a chunk, and one memory for each level above it."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn._ops.log_linear_attention import across_calls, level, pairwise_sums
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._chunks import without_autocast
from popcorn.impls.chunked._decay import decay_across, decay_from_start, decay_to_end

_CHUNK = 64


def _pick(x: Tensor, index: Tensor) -> Tensor:
    """x[b, index[b]] for x [batch, entries, ...] and index [batch or 1, count]."""
    rows = index + x.shape[1] * torch.arange(len(x), device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _add_earlier_chunks(
    o: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, first: Tensor, continued: bool
) -> Tensor:
    """Tokens are [batch, chunks, heads, size, dim], and `first` is the number of the first chunk in its sequence.

    In each round, the chunks in the later half of an aligned block read the memory of its earlier half, which has
    one level for all of them. They then take it into their own memory, so that the blocks double.
    """
    reads, memories, across = q * decay_from_start(g), (k * decay_to_end(g)).mT @ v, decay_across(g)
    own, rounds = torch.arange(q.shape[1], device=q.device), (q.shape[1] - 1).bit_length()
    number, since = first[:, None] + own, torch.ones_like(across)  # the decay from a block's start to each chunk's
    # One block of 2^rounds holds all the chunks, unless the call began within it. That leaves a border of any level.
    for bit in range(rounds + continued):
        source = own - number % 2**bit - 1
        linked = ((source >= 0) & ((number >> bit) % 2 == 1) if bit < rounds else source >= 0)[..., None, None, None]
        source = source.clamp_min(0)
        levels = level(number * _CHUNK, (first[:, None] + source) * _CHUNK, scales.shape[-1])
        weights = scales.gather(-1, levels[..., None, None, None].expand(*scales.shape[:-1], 1))
        memory = _pick(memories, source)
        o = torch.addcmul(o, weights * (since * linked), reads @ memory)
        memories = torch.addcmul(memories, since * across * linked, memory)
        since = since * _pick(since * across, source).where(linked, 1)
    return o


def _chunked_sums(q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, start: Tensor, continued: bool) -> Tensor:
    """`pairwise_sums`. Chunks begin at multiples of their size, so a continued sequence begins within its first."""
    seq = q.shape[2]
    if seq <= _CHUNK:
        return pairwise_sums(q, k, v, g, scales, start)
    count, skipped = -(-seq // _CHUNK) + continued, start[:, None] % _CHUNK
    slots = torch.arange(count * _CHUNK, device=q.device)

    def split(x: Tensor) -> Tensor:
        x = x.transpose(1, 2)
        if len(slots) > seq:
            x = F.pad(x, (0, 0, 0, 0, 0, len(slots) - seq))
        if continued:
            x = _pick(x, (slots - skipped) % len(slots))
        return x.unflatten(1, (count, _CHUNK)).transpose(2, 3).contiguous()

    q, k, v, g, scales = map(split, (q, k, v, g[..., None], scales))
    o = pairwise_sums(q, k, v, g[..., 0], scales, start.new_zeros(1))
    o = _add_earlier_chunks(o, q, k, v, g, scales, start // _CHUNK, continued).transpose(2, 3).flatten(1, 2)
    return (_pick(o, slots[:seq] + skipped) if continued else o[:, :seq]).transpose(1, 2)


@CHUNKED.implements("log_linear_attn")
def log_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    level_scales: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    within = partial(_chunked_sums, continued=initial_state is not None)
    with without_autocast(q.device):
        return across_calls(within, [q, k, v, g, level_scales], initial_state, output_final_state, cu_seqlens)
