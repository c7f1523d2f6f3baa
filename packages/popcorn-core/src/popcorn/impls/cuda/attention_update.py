"""`attn_update` in one launch."""

from typing import Any

from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn._runtime.launch import can_start_early
from popcorn.impls._layout import dense_if_given, empty_rows, multiprocessors
from popcorn.impls.cuda.common.kernel import PACK, kernel
from popcorn.plugin import dense

_attend = kernel("attention_update.cu", "attend_and_update", "P" * 12 + "q" * 6 + "i" * 5 + "f" * 4)

_WARPS, _MOST_RANKS = 8, 8


def attn_update(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, counts: Tensor, cos: Tensor | None,
    sin: Tensor | None, q_norm_weight: Tensor | None, k_norm_weight: Tensor | None, eps: float, offset: float,
    softmax_scale: float | None, softcap: float | None, sinks: Tensor | None, prefetch: bool,
) -> Tensor:  # fmt: skip
    (batch, size, kv_heads, width), device, y = k_cache.shape, q.get_device(), empty_rows(q)
    q, k, v = (x if x.stride(2) == 1 else dense(x) for x in (q, k, v))
    given = k_cache, v_cache, counts, q_norm_weight, k_norm_weight
    settled: list[Any] = [*map(dense_if_given, given)]
    keys, values, counts, *gains = settled
    prefetch = prefetch and all(own is x for own, x in zip(settled, given, strict=True))  # a copy is still under way
    group, steps = q.shape[1] // kv_heads, 2 if width == 64 else 1
    most = min(_MOST_RANKS, multiprocessors(device) // (batch * kv_heads), -(-size // (16 * steps * _WARPS)))
    ranks = 1 << max(most.bit_length() - 1, 0)
    packs = 1 + (group + 2) * width // 8 + (_WARPS + ranks - 1) * group * (width // 4 + 1)
    variant = q.dtype, None if sinks is None else sinks.dtype, width, group, steps, _WARPS, softcap is not None
    integers = counts.itemsize == 8, size, kv_heads, 0 if cos is None else cos.shape[1], prefetch
    floats = eps, offset, default_scale(softmax_scale, q) / (softcap or 1), softcap or 0
    _attend(device, variant, 32 * _WARPS, packs * PACK, ranks, can_start_early(device))(
        batch * kv_heads * ranks,
        (y, keys, values, counts, q, k, v, dense_if_given(cos), dense_if_given(sin), *gains, dense_if_given(sinks)),
        (*q.stride()[:2], *k.stride()[:2], *v.stride()[:2], *integers, *floats),
    )
    for cache, own in ((k_cache, keys), (v_cache, values)):
        if own is not cache:
            cache.detach().copy_(own.detach())
    return y
