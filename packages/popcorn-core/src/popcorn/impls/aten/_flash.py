"""The flash kernel with a backward pass of our own, which gives it sinks and takes less of the host's time.

A sink only adds to softmax's denominator. The kernel's backward pass finds its weights from the log-sum-exp and the
result, so with the sink folded into both of those, its gradients are exact.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn import _compat
from popcorn._ops._common import packed_lengths
from popcorn._runtime.offsets import is_on_host
from popcorn.impls.aten._attention import _CUDA, _HALF, _ONE_HEAD_SIZE, _aligned
from popcorn.impls.aten._backend import ATEN, without_autocast
from popcorn.impls.aten._other_attention import _FLASH_HEAD, _PACKED
from popcorn.plugin import Rule, dense, differentiable

_FLASH = (_HALF, _ONE_HEAD_SIZE, _FLASH_HEAD)
_SINKS = Rule("is for sinks, and leaves the rest to aten:flash", lambda sinks: sinks is not None)


def _options(most_keys: int, causal: bool, scale: float | None, window: int | None) -> dict[str, Any]:
    reach = None if window is None or window >= most_keys else window - 1
    right = 0 if causal and reach is not None else reach
    return {"scale": scale, "window_size_left": reach, "window_size_right": right}


def _readable(x: Tensor) -> Tensor:
    if x.is_contiguous():
        return dense(x)
    return _aligned(x) if x.ndim == 4 else _aligned(x[None])[0]


def _fwd(
    needs: Sequence[bool],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    queries: Tensor | None,
    keys: Tensor | None,
    most_queries: int,
    most_keys: int,
    causal: bool,
    scale: float | None,
    window: int | None,
) -> Any:
    """Packed tensors come with the offsets of their `queries` and `keys`. The log-sum-exp is [..., heads, tokens]."""
    q, k, v = map(_readable, (q, k, v))
    options = _options(most_keys, causal, scale, window)
    with without_autocast():
        y, lse, seed, offset, _ = _compat.flash_attention_forward.default(
            q, k, v, queries, keys, most_queries, most_keys, 0.0, causal, False, **options
        )
        if sinks is not None:
            sinks = sinks.float()[:, None]
            y.mul_((lse - sinks).sigmoid_().mT[..., None])
            lse = torch.logaddexp(lse, sinks).contiguous()
    return y, (q, k, v, y, lse, sinks, queries, keys, seed, offset)


def _bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Any], *constants: Any) -> Any:
    (q, k, v, y, lse, sinks, queries, keys, seed, offset), dy = saved, dense(grads[0])
    most_queries, most_keys, causal, scale, window = constants[6:]
    options = _options(most_keys, causal, scale, window)
    with without_autocast():
        found = _compat.flash_attention_backward.default(
            dy, q, k, v, y, lse, queries, keys, most_queries, most_keys, 0.0, causal, seed, offset, **options
        )
        if not needs[3]:
            return found
        terms = (dy * y).sum(-1, dtype=torch.float32) * (sinks - lse).exp_().mT
        return *found, -terms.flatten(0, -2).sum(0)


_attend = differentiable(_fwd, _bwd)


@ATEN.implements(
    "attn",
    _SINKS,
    *_CUDA,
    *_FLASH,
    Rule("needs no more queries than keys with a window", lambda window, seq, kv_seq: not window or seq <= kv_seq),
    form="flash_sinks",
)
def with_sinks(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, softmax_scale: float | None, window: int | None, sinks: Tensor | None
) -> Tensor:
    return _attend(q, k, v, sinks, None, None, q.shape[1], k.shape[1], causal, softmax_scale, window)


def _longest(offsets: Tensor, total: int, name: str, wait: bool) -> int:
    """The longest sequence's length, or `total` as its bound if the host would have to wait for that and may not."""
    if is_on_host(offsets) or (wait and not torch.cuda.is_current_stream_capturing()):
        return max(packed_lengths(offsets, total, f"attn_varlen: {name}"))
    return total


def _packed(
    wait: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    causal: bool,
    softmax_scale: float | None,
    cu_seqlens_k: Tensor | None,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    queries = keys = cu_seqlens.int().contiguous()
    most_queries = most_keys = _longest(cu_seqlens, len(q), "cu_seqlens", wait)
    if cu_seqlens_k is not None:
        keys, most_keys = cu_seqlens_k.int().contiguous(), _longest(cu_seqlens_k, len(k), "cu_seqlens_k", wait)
    # Both maximum lengths are raised. With max_q = 1 the kernel assumes that no sequence is empty. It also ignores a
    # window of max_k or more, which is wrong where there are more queries than keys.
    most_queries, most_keys = max(most_queries, 2), max(most_queries, most_keys)
    return _attend(q, k, v, sinks, queries, keys, most_queries, most_keys, causal, softmax_scale, window)


packed = functools.partial(_packed, True)
# Bounds the lengths by the totals, so it never waits for the device. Blocks past a sequence's end return at once.
packed_without_waiting = functools.partial(_packed, False)

_FEW = Rule(
    "launches blocks for every token in each sequence, so takes at most 64", lambda boundaries: boundaries <= 65
)
ATEN.add("attn_varlen", packed, _SINKS, *_PACKED, *_FLASH, form="flash_sinks")
ATEN.add("attn_varlen", packed_without_waiting, _FEW, *_PACKED, *_FLASH, form="flash_async")
