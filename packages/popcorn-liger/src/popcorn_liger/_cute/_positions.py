"""Rotary position embeddings."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_liger._backend import LIGER
from popcorn_liger._cute._dsl import CUTE, import_dsl
from popcorn_liger._positions import TABLES_LIKE_DATA, tokens_first_copy


def _rope_fwd(needs: Sequence[bool], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    from liger_kernel.ops.cutedsl.ops.rope import rope_forward

    if cos.shape != sin.shape:
        cos, sin = (table.expand(len(q), -1, -1) for table in (cos, sin))
    with device_of(q):
        q, k, cos, sin = rope_forward(tokens_first_copy(q), tokens_first_copy(k), dense(cos), dense(sin))
    return (q, k), (cos, sin)


def _rope_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.cutedsl.ops.rope import rope_backward

    return rope_backward(*map(tokens_first_copy, grads), *saved)


_rope = differentiable(_rope_fwd, _rope_bwd)


@LIGER.implements(
    "rope",
    *CUTE,
    TABLES_LIKE_DATA,
    # For other sizes Liger has a kernel whose launcher keeps the tables alive in a cache.
    Rule(
        "copies heads with TMA, so needs head_dim of at most 256 and halves of a multiple of 16 bytes",
        lambda head_dim, dtype: head_dim <= 256 and head_dim * dtype.itemsize % 32 == 0,
    ),
    Rule(
        "needs fewer than 2³¹ heads in all",
        lambda batch, seq, q_heads, kv_heads: batch * seq * (q_heads + kv_heads) < 2**31,
    ),
    form="cute",
)
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    import_dsl()
    return _rope(q, k, cos.detach(), sin.detach())
