"""What all three generations ask of a call."""

from pathlib import Path

import torch
from torch import Tensor

from popcorn.plugin import Rule, dense

RECORDS = Path(__file__).parent / "records"
DTYPES = (torch.bfloat16, torch.float16)
LIMITS = (
    Rule("takes no empty input", lambda empty: not empty),
    Rule(
        "needs head sizes divisible by 8, up to 256",
        lambda head_dim, value_dim: head_dim % 8 == value_dim % 8 == 0 and max(head_dim, value_dim) <= 256,
    ),
    Rule(
        "scales the scores after taking their maximum, so needs a positive softmax_scale",
        lambda softmax_scale: softmax_scale is None or softmax_scale > 0,
    ),
    Rule("needs at most 65535 heads", lambda q_heads: q_heads <= 65535),
)
BATCH = Rule("needs at most 65535 batch entries", lambda batch: batch <= 65535)
SEQUENCES = Rule("needs at most 65535 sequences", lambda boundaries: boundaries <= 65536)


def aligned(x: Tensor) -> Tensor:
    """x if each head starts on a 16-byte boundary, otherwise a copy. A KV cache in either layout stays in place."""
    *outer, inner = x.stride()
    if inner == 1 and not x.data_ptr() % 16 and all(stride and not stride % 8 for stride in outer):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def boundaries(cu_seqlens: Tensor, cu_seqlens_k: Tensor | None) -> tuple[Tensor, Tensor]:
    queries = dense(cu_seqlens.int())
    return queries, queries if cu_seqlens_k is None else dense(cu_seqlens_k.int())
