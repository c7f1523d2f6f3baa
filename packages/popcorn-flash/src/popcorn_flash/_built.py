"""FlashAttention 2 and 3, which users compile themselves. Each is a backend, so that records carry its version."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import Backend, Rule
from popcorn_flash._common import BATCH, DTYPES, LIMITS, RECORDS, SEQUENCES, aligned, boundaries

_ONE_HEAD_SIZE = Rule("needs value_dim equal to head_dim", lambda head_dim, value_dim: head_dim == value_dim)
_HOW_TO_BUILD = "needs FlashAttention 3; build the hopper folder of https://github.com/Dao-AILab/flash-attention"
# FlashAttention 3 is not on PyPI, so no message may suggest `pip install` for it.
_HAS_3 = importlib.util.find_spec("flash_attn_3") is not None

FLASH2 = Backend(
    "flash2",
    library="flash-attn>=2.7,<3",
    devices=("cuda",),
    dtypes=DTYPES,
    limits=[
        Rule("needs an NVIDIA GPU from Ampere on", lambda arch: arch.startswith("sm_") and int(arch[3:]) >= 80),
        *LIMITS,
        _ONE_HEAD_SIZE,
    ],
    records=RECORDS,
    api=1,
)
FLASH3 = Backend(
    "flash3",
    library="flash-attn-3>=3.0.0b1,<4" if _HAS_3 else None,
    devices=("cuda",),
    dtypes=DTYPES,
    limits=[Rule("needs a Hopper GPU", lambda arch: arch == "sm_90"), *LIMITS, _ONE_HEAD_SIZE],
    records=RECORDS,
    unavailable=lambda device: None if _HAS_3 else _HOW_TO_BUILD,
    api=1,
)


def _call(
    function: Callable[..., Any],
    tensors: tuple[Tensor, ...],
    packing: tuple[Any, ...],
    causal: bool,
    softmax_scale: float | None,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    reach = -1 if window is None else window - 1
    y = function(
        *map(aligned, tensors),
        *packing,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=(reach, reach),  # `causal` overrides the second
        softcap=float(softcap or 0),
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    y = y if isinstance(y, Tensor) else y[0]  # early builds of version 3 return the log-sum-exp too
    if y.requires_grad:  # the backward checks its upstream gradient's last stride, but not its alignment
        y.register_hook(lambda grad: grad if grad is None else aligned(grad))
    return y


def _add(backend: Backend, module: str, dense_limits: list[Rule], packed_limits: list[Rule]) -> None:
    @backend.implements("attn", *dense_limits)
    def attn(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool,
        softmax_scale: float | None,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        function = importlib.import_module(module).flash_attn_func
        return _call(function, (q, k, v), (), causal, softmax_scale, window, softcap)

    @backend.implements("attn_varlen", *packed_limits)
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
    ) -> Tensor:
        # The token totals serve as maximum lengths, which avoids a wait for the device. max_q is at least 2, as with 1
        # the kernel assumes that no sequence is empty.
        packing = *boundaries(cu_seqlens, cu_seqlens_k), max(2, len(q)), len(k)
        function = importlib.import_module(module).flash_attn_varlen_func
        return _call(function, (q, k, v), packing, causal, softmax_scale, window, softcap)


_SHORT_KEYS = "drops a window that is as long as the keys, so needs no more queries than keys with one"
_add(
    FLASH2,
    "flash_attn",
    [BATCH, Rule(_SHORT_KEYS, lambda window, seq, kv_seq: window is None or seq <= kv_seq)],
    [SEQUENCES, Rule(_SHORT_KEYS, lambda window, total, kv_total: window is None or total <= kv_total)],
)
_add(FLASH3, "flash_attn_interface", [BATCH], [SEQUENCES])
