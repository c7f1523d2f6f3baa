"""Dense attention in blocks of queries, with every option of `attn`."""

from functools import partial

import torch
from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._blocks import Block, blockwise
from popcorn.impls.chunked._products import operand_dtype
from popcorn.impls.chunked._softmax import Band, attend, bands, capped_scores, hide, hide_outside, stack_heads


@CHUNKED.implements("attn")
def attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    softmax_scale: float | None = None,
    mask: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    (batch, seq, heads, _), kv_seq = q.shape, k.shape[1]
    dtype, scale = operand_dtype(q), default_scale(softmax_scale, q)
    blind = mask is not None or seq > kv_seq

    def compute(band: Band, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
        scores = capped_scores(q.transpose(1, 2), k, dtype, scale, softcap)
        if mask is not None and mask.dtype == torch.bool:
            hide(scores, ~mask)
        elif mask is not None:
            scores = (scores + mask).to(scores.dtype)
        hide_outside(scores, band)
        return attend(scores, v, dtype, sinks, blind)

    mask = None if mask is None else torch.atleast_2d(mask)
    blocks = []
    for band in bands(seq, kv_seq, causal, window, batch * heads, q.device):
        queries, keys = (slice(None), band.queries), (..., band.keys, slice(None))
        mask_rows = band.queries if mask is not None and mask.shape[-2] > 1 else slice(None)
        blocks.append(Block(partial(compute, band), queries, (queries, keys, keys, (..., mask_rows, band.keys), ...)))
    shape = (batch, seq, heads, v.shape[-1])
    return blockwise(blocks, shape, q.dtype, q, stack_heads(k, dtype), stack_heads(v, dtype), mask, sinks)
