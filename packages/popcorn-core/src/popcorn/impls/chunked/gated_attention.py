"""Attention with gates or reflections between each key and query, in blocks of queries.

Wall and PaTH attention are cut into chunks. Within a chunk the scores are found directly. Between chunks, a key is
carried to the end of its own chunk, a query to the start of its own, and whole chunks lie in between.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import default_scale, share_heads, wide
from popcorn._ops.gated_attention import gate_sums
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._blocks import Block, blockwise
from popcorn.impls.chunked._channel_decay import channel_scores
from popcorn.impls.chunked._chunks import without_autocast
from popcorn.impls.chunked._decay import decay_to_end
from popcorn.impls.chunked._products import operand_dtype, product
from popcorn.impls.chunked._softmax import Band, attend, bands, hide_outside, queries_per_block, stack_heads

_ALL = slice(None)


def _gate_bias(g: Tensor, queries: int) -> Tensor:
    """The last rows of `gate_sums(g)`. Sums are split where those rows start, so that nothing cancels."""
    earlier, own = g[..., :-queries], g[..., -queries:]
    since_key = F.pad(earlier, (0, 1))[..., 1:].flip(-1).cumsum(-1).flip(-1)
    return torch.cat([own.cumsum(-1)[..., None] + since_key[..., None, :], gate_sums(own)], -1)


@CHUNKED.implements("forgetting_attn")
def forgetting_attn(q: Tensor, k: Tensor, v: Tensor, g: Tensor, softmax_scale: float | None = None) -> Tensor:
    batch, seq, heads, _ = q.shape
    dtype, scale = operand_dtype(q), default_scale(softmax_scale, q)

    def compute(band: Band, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
        scores = product(q.transpose(1, 2), k.mT, dtype, scale)
        scores = scores + _gate_bias(g.to(scores.dtype), q.shape[1])
        hide_outside(scores, band)
        return attend(scores, v, dtype)

    blocks = []
    for band in bands(seq, seq, True, None, batch * heads, q.device):
        queries, keys = (_ALL, band.queries), (_ALL, _ALL, slice(band.queries.stop))
        blocks.append(Block(partial(compute, band), queries, (queries, keys, keys, keys)))
    return blockwise(blocks, q.shape, q.dtype, q, stack_heads(k, dtype), stack_heads(v, dtype), g.mT.contiguous())


class _Carried(NamedTuple):
    """Each is [batch, heads, chunks, ...]. The scale is in `local` and `queries`."""

    local: Tensor  # the scores within each chunk
    queries: Tensor
    keys: Tensor
    crossings: Tensor  # what each whole chunk does to a key


def _chunk_size(q: Tensor) -> int:
    """A power of two. Work within a chunk grows faster than its size, and every chunk carries all earlier keys."""
    batch, seq, heads, _ = q.shape
    most = min(256, max(128, queries_per_block(batch * heads, seq, q.device)), max(1, 2 * seq - 1))
    return 1 << most.bit_length() - 1


def _split(x: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """[batch, seq, heads, dim] as [batch, heads, chunks, size, dim], filled up with zeros."""
    chunks = -(-x.shape[1] // size)
    return F.pad(x.transpose(1, 2).to(dtype), (0, 0, 0, chunks * size - x.shape[1])).unflatten(2, (chunks, size))


def _attend_across(
    carried: _Carried,
    carry: Callable[[Tensor, Tensor], Tensor],
    dtype: torch.dtype,
    v: Tensor,
    g: Tensor | None,
    sinks: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """`carry(keys, crossings)` takes the keys of each chunk through all the later ones that it is given."""
    (batch, heads, _, size, _), seq = carried.local.shape, v.shape[1]

    def compute(
        band: Band,
        scores: Tensor,
        q: Tensor,
        k: Tensor,
        crossings: Tensor,
        v: Tensor,
        g: Tensor | None,
        sinks: Tensor | None,
    ) -> Tensor:
        if k.shape[2]:
            scores = torch.cat([product(q, carry(k, crossings).flatten(2, 3).mT, dtype), scores], -1)
        else:
            scores = scores.clone()  # hiding writes in place
        if g is not None:
            scores = scores + _gate_bias(g.to(scores.dtype), q.shape[2])
        hide_outside(scores, band)
        return attend(scores, v, dtype, sinks)

    blocks, behind = [], seq if window is None else window - 1
    for chunk, start in enumerate(range(0, seq, size)):
        stop, first = min(seq, start + size), max(0, start - behind) // size
        offset = start - first * size
        band = Band(slice(start, stop), slice(first * size, stop), offset - behind, offset)
        rows = slice(stop - start)
        own, earlier, keys = (_ALL, _ALL, chunk, rows), (_ALL, _ALL, slice(first, chunk)), (_ALL, _ALL, band.keys)
        reads = ((*own, rows), own, earlier, earlier, keys, keys, ...)
        blocks.append(Block(partial(compute, band), (_ALL, band.queries), reads))
    gates = None if g is None else g.mT.contiguous()
    return blockwise(blocks, (batch, seq, heads, v.shape[3]), v.dtype, *carried, stack_heads(v, dtype), gates, sinks)


def _fade(keys: Tensor, log_decays: Tensor) -> Tensor:
    return keys * decay_to_end(log_decays)[..., None, :]


@CHUNKED.implements("wall_attn")
def wall_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    g_scalar: Tensor | None = None,
    sink_bias: Tensor | None = None,
    softmax_scale: float | None = None,
    window_size: int | None = None,
) -> Tensor:
    dtype, size, queries = operand_dtype(q), _chunk_size(q), wide(q) * default_scale(softmax_scale, q)
    with without_autocast(q.device):
        queries, keys, g = (_split(x, size, queries.dtype) for x in (queries, share_heads(k, q.shape[2]), g))
        decays = g.exp()
        found = channel_scores([queries * decays], [keys], decays)
        local = found.scores[0][0] + (queries * keys).sum(-1).diag_embed()
    carried = _Carried(local, found.reads[0], found.writes[0], g.sum(-2))
    return _attend_across(carried, _fade, dtype, v, g_scalar, sink_bias, window_size)


def _suffix_products(matrices: Tensor) -> Tensor:
    """M_n · M_(n+1) ⋯ M_last for each n along axis 2, in linear work and logarithmically many steps."""
    count = matrices.shape[2]
    if count <= 1:
        return matrices
    if count % 2:
        first, rest = matrices.split([1, count - 1], 2)
        rest = _suffix_products(rest)
        return torch.cat([first @ rest[:, :, :1], rest], 2)
    even, odd = matrices.unflatten(2, (count // 2, 2)).unbind(3)
    from_even = _suffix_products(even @ odd)
    return torch.stack([from_even, _times_next(odd, from_even)], 3).flatten(2, 3)


def _times_next(x: Tensor, matrices: Tensor) -> Tensor:
    """x_n · M_(n+1) along axis 2. The last has no next one, and stays as it is."""
    leading, last = x.split([x.shape[2] - 1, 1], 2)
    return torch.cat([leading @ matrices[:, :, 1:], last], 2)


def _reflect(keys: Tensor, crossings: Tensor) -> Tensor:
    return _times_next(keys, _suffix_products(crossings))


@CHUNKED.implements("path_attn")
def path_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    g: Tensor | None = None,
    softmax_scale: float | None = None,
) -> Tensor:
    dtype, size, scale = operand_dtype(q), _chunk_size(q), default_scale(softmax_scale, q)
    (heads, dim), kv_heads, queries = q.shape[2:], k.shape[2], wide(q) * scale
    with without_autocast(q.device):
        queries, keys, w, beta = (_split(x, size, queries.dtype) for x in (queries, k, w, beta[..., None]))
        # Token t takes a_t · w_t off a vector x, where a_t = β_t ⟨w_t, x − Σ_(r < t) a_r w_r⟩. One triangular
        # solve gives a for the chunk's own keys, and as a linear map of any x that comes from before the chunk.
        weighted = beta * w
        given = torch.cat([(weighted @ keys.mT).tril(-1), weighted], -1)
        taken = torch.linalg.solve_triangular(weighted @ w.mT, given, upper=False, unitriangular=True)
        of_keys, of_earlier = taken.split([size, dim], -1)
        groups = queries.unflatten(1, (kv_heads, heads // kv_heads))
        along = torch.einsum("bhgcid,bhctd->bhgcit", groups, w).tril()
        local = torch.einsum("bhgcid,bhcjd->bhgcij", groups, keys) - torch.einsum(
            "bhgcit,bhctj->bhgcij", along, of_keys
        )
        groups = groups - torch.einsum("bhgcit,bhctd->bhgcid", along, of_earlier)
        crossings = torch.eye(dim, dtype=w.dtype, device=w.device) - of_earlier.mT @ w
        carried = _Carried(local.flatten(1, 2), groups.flatten(1, 2), keys - of_keys.mT @ w, crossings)
    return _attend_across(carried, _reflect, dtype, v, None if g is None else scale * wide(g))
