"""The kernels behind `scaled_dot_product_attention`, for packed sequences and for neighbourhoods."""

from torch import Tensor

from popcorn import _compat
from popcorn._ops.attention import paired_segments
from popcorn.impls.aten._attention import (
    _HALF,
    _NVIDIA,
    _ONE_HEAD_SIZE,
    _SCALE,
    _VECTORS,
    _align_upstream,
    _aligned,
    _wants_gradient,
    flash,
)
from popcorn.impls.aten._backend import ATEN, without_autocast
from popcorn.plugin import Rule

_FLASH_HEAD = Rule("needs head_dim of at most 256", lambda head_dim: head_dim <= 256)
_PACKED = (
    _NVIDIA,
    _VECTORS,
    _SCALE,
    Rule("needs at most 65535 sequences and heads", lambda boundaries, q_heads: max(boundaries - 1, q_heads) <= 65535),
    Rule("needs fewer than 2³¹ tokens", lambda total, kv_total: max(total, kv_total) < 2**31),
)


def _packing(q: Tensor, k: Tensor, cu_seqlens: Tensor, cu_seqlens_k: Tensor | None) -> tuple[Tensor, Tensor, int, int]:
    """Both offsets as the kernels take them, and the most queries and keys in a sequence. It waits for the device."""
    lengths = [(a.stop - a.start, b.stop - b.start) for a, b in paired_segments(q, k, cu_seqlens, cu_seqlens_k)]
    queries = cu_seqlens.int().contiguous()
    keys = queries if cu_seqlens_k is None else cu_seqlens_k.int().contiguous()
    return queries, keys, max(n for n, _ in lengths), max(n for _, n in lengths)


@ATEN.implements("attn_varlen", *_PACKED, _HALF, _ONE_HEAD_SIZE, _FLASH_HEAD, form="flash")
def packed_flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    causal: bool,
    softmax_scale: float | None,
    cu_seqlens_k: Tensor | None,
    window: int | None,
) -> Tensor:
    queries, keys, most_queries, most_keys = _packing(q, k, cu_seqlens, cu_seqlens_k)
    # Both maximum lengths are raised. With max_q = 1 the kernel assumes that no sequence is empty. It also ignores a
    # window of max_k or more, which is wrong where there are more queries than keys.
    most_queries, most_keys = max(most_queries, 2), max(most_queries, most_keys)
    reach = None if window is None or window >= most_keys else window - 1
    with without_autocast():
        y = _compat.flash_attention_forward.default(
            *(_aligned(x[None]).squeeze(0) for x in (q, k, v)),
            cum_seq_q=queries,
            cum_seq_k=keys,
            max_q=most_queries,
            max_k=most_keys,
            dropout_p=0.0,
            is_causal=causal,
            return_debug_mask=False,
            scale=softmax_scale,
            window_size_left=reach,
            window_size_right=0 if causal and reach is not None else reach,
        )[0]
    return _align_upstream(y[None]).squeeze(0)


@ATEN.implements("attn_varlen", *_PACKED, form="efficient")
def packed_efficient(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, causal: bool, softmax_scale: float | None
) -> Tensor:
    if (copies := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
    with without_autocast():
        y = _compat.efficient_attention_forward.default(
            *(_aligned(x[None]) for x in (q, k, v)),
            None,
            *_packing(q, k, cu_seqlens, None),
            dropout_p=0.0,
            custom_mask_type=int(causal),
            compute_log_sumexp=_wants_gradient(q, k, v),
            scale=softmax_scale,
        )[0]
    return _align_upstream(y).squeeze(0)


@ATEN.implements(
    "neighborhood_attn",
    _NVIDIA,
    _HALF,
    _SCALE,
    _FLASH_HEAD,
    Rule("needs head_dim divisible by 8", lambda head_dim: head_dim % 8 == 0),
    Rule("needs at most 65535 batch entries and heads", lambda batch, heads: max(batch, heads) <= 65535),
    form="flash",
)
def neighborhood_flash(q: Tensor, k: Tensor, v: Tensor, kernel_size: int, softmax_scale: float | None) -> Tensor:
    tokens_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    y = flash(*tokens_first, causal=False, softmax_scale=softmax_scale, window=kernel_size // 2 + 1)
    return y.transpose(1, 2).contiguous()
