"""Attention for one new token in a padded batch, which the flash kernel has no mask for."""

from torch import Tensor

from popcorn.impls.aten._attention import _CUDA, _MASK_DTYPE, efficient
from popcorn.impls.aten._backend import ATEN
from popcorn.plugin import Rule


@ATEN.implements(
    "attn",
    *_CUDA,
    _MASK_DTYPE,
    Rule("is for one query with a mask", lambda seq, mask: seq == 1 and mask is not None),
    Rule("is for heads that share keys", lambda q_heads, kv_heads: q_heads > kv_heads),
    form="decoding",
)
def decoding(q: Tensor, k: Tensor, v: Tensor, causal: bool, softmax_scale: float | None, mask: Tensor) -> Tensor:
    """Heads that share keys become the queries of one head, so the cache is read once and never copied.

    The last query sees every key, so `causal` changes nothing.
    """
    batch, kv_seq, kv_heads, width = k.shape
    if mask.ndim > 2 and mask.shape[-3] > 1:
        mask = mask.reshape(-1, kv_heads, mask.shape[-3] // kv_heads, kv_seq)
    y = efficient(q.reshape(batch, kv_heads, -1, width).transpose(1, 2), k, v, False, softmax_scale, mask, None)
    return y.transpose(1, 2).reshape(batch, 1, -1, v.shape[3])
