"""The attention ops that FlexAttention can express."""

from typing import Any

import torch
from torch import Tensor

from popcorn._autograd import as_tuple
from popcorn._lengths import Lengths
from popcorn._ops._common import default_scale
from popcorn._ops._diagnostics import without_gradient
from popcorn._ops.attention import paired_segments
from popcorn.impls._inductor import _unavailable
from popcorn.impls._records import RECORDS
from popcorn.impls.flex._kernel import Form, attend, attend_to_views
from popcorn.impls.flex._reach import bands, finished_blocks, neighbourhoods, padded_rows
from popcorn.plugin import Backend, Rule

FLEX = Backend(
    "flex",
    devices=("cuda",),
    limits=[
        Rule("takes no empty input", lambda empty: not empty),
        Rule("needs head_dim from 16 to 256", lambda head_dim: 16 <= head_dim <= 256),
    ],
    records=RECORDS,
    slow_start=True,
    unavailable=_unavailable,
)

_VALUES = Rule("needs value_dim from 16 to 256", lambda value_dim: 16 <= value_dim <= 256)
_GRID = Rule("needs at most 65535 batch entries and heads", lambda batch, q_heads: max(batch, q_heads) <= 65535)
_BEYOND_SDPA = Rule(
    "is for a window, a softcap, sinks or the log-sum-exp, and leaves the rest to aten",
    lambda window, softcap, sinks, return_lse: return_lse or (window, softcap, sinks) != (None, None, None),
)


def _form(q: Tensor, softmax_scale: float | None, softcap: float | None = None) -> Form:
    return Form(float(default_scale(softmax_scale, q)), None if softcap is None else float(softcap))


@FLEX.implements(
    "attn",
    _BEYOND_SDPA,
    _VALUES,
    _GRID,
    Rule("gives an additive mask no gradient", lambda grad, mask: not grad or mask in (None, torch.bool)),
    Rule("takes no float64 mask", lambda mask: mask != torch.float64),
)
def attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    softmax_scale: float | None,
    mask: Tensor | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool = False,
) -> Any:
    reach = bands((0, q.shape[1]), (0, k.shape[1]), causal, window, q.device)
    mask = mask if mask is None else mask.detach()[(None,) * (4 - mask.ndim)]
    return attend(_form(q, softmax_scale, softcap), reach, q, k, v, mask=mask, sinks=sinks, trains_lse=return_lse)


@FLEX.implements(
    "attn",
    Rule(
        "is for starts and ends, and leaves the rest to flex",
        lambda kv_starts, kv_ends, q_starts, q_ends: any((kv_starts, kv_ends, q_starts, q_ends)),
    ),
    _VALUES,
    Rule("needs at most 65535 heads", lambda q_heads: q_heads <= 65535),
    Rule(
        "lists pairs of blocks, so takes up to 2²⁰ tokens", lambda batch, seq, kv_seq: batch * max(seq, kv_seq) <= 2**20
    ),
    form="padded",
)
def padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    softmax_scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    kv_starts: Tensor | None,
    kv_ends: Tensor | None,
    q_starts: Tensor | None,
    q_ends: Tensor | None,
    return_lse: bool,
) -> Any:
    lengths = Lengths(kv_starts, kv_ends, q_starts, q_ends)
    reach = padded_rows(*lengths.reach(q, k, causal, window), k.shape[1])
    as_one_row = (x.flatten(0, 1)[None] for x in lengths.zeroed(q, k, v))
    result = attend(_form(q, softmax_scale, softcap), reach, *as_one_row, sinks=sinks, trains_lse=return_lse)
    results = tuple(x.squeeze(0).unflatten(0, q.shape[:2]) for x in as_tuple(result))
    return results if return_lse else results[0]


@FLEX.implements("attn_varlen", _BEYOND_SDPA, _VALUES)
def attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    causal: bool,
    softmax_scale: float | None,
    cu_seqlens_k: Tensor | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    return_lse: bool = False,
) -> Any:
    sides = zip(*paired_segments(q, k, cu_seqlens, cu_seqlens_k), strict=True)
    queries, keys = ((0, *(span.stop for span in spans)) for spans in sides)
    reach = bands(queries, keys, causal, window, q.device)
    result = attend(
        _form(q, softmax_scale, softcap), reach, q[None], k[None], v[None], sinks=sinks, trains_lse=return_lse
    )
    return tuple(x.squeeze(0) for x in result) if return_lse else result.squeeze(0)


@FLEX.implements(
    "neighborhood_attn",
    Rule("needs at most 65535 heads in a batch", lambda batch, heads: batch * heads <= 65535),
)
def neighborhood_attn(
    q: Tensor, k: Tensor, v: Tensor, kernel_size: int, dilation: int, softmax_scale: float | None
) -> Tensor:
    reach = neighbourhoods(q.shape[2], kernel_size // 2 * dilation, dilation > 1, q.device)
    single_heads = (x.flatten(0, 1)[:, :, None] for x in (q, k, v))  # so that none has to be transposed
    return attend_to_views(_form(q, softmax_scale)._replace(dilation=dilation), reach, *single_heads).view(q.shape)


@FLEX.implements(
    "forgetting_attn",
    _GRID,
    Rule("subtracts running sums of the gates, which is too coarse for float32", lambda dtype: dtype.itemsize == 2),
    Rule(
        "sums the gates' gradient with atomics, so has no deterministic backward",
        lambda grad, deterministic: not (grad and deterministic),
    ),
)
def forgetting_attn(q: Tensor, k: Tensor, v: Tensor, g: Tensor, softmax_scale: float | None) -> Tensor:
    offsets = (0, q.shape[1])
    reach = bands(offsets, offsets, True, None, q.device)
    return attend(_form(q, softmax_scale), reach, q, k, v, sums=g.float().cumsum(1))


@FLEX.implements("nsa_compression", _VALUES, _GRID)
def nsa_compression(
    q: Tensor, k: Tensor, v: Tensor, block_size: int, softmax_scale: float | None
) -> tuple[Tensor, Tensor]:
    reach = finished_blocks(q.shape[1], k.shape[1], block_size, q.device)
    y, lse = attend(_form(q, softmax_scale)._replace(returns_lse=True), reach, q, k, v)
    return y, without_gradient(lse.nan_to_num(torch.nan, torch.inf, 0.0), y)
