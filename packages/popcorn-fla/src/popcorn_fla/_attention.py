"""Softmax attention."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_fla._backend import FLA, GRID_AXIS


def _attn_fwd(
    needs: Sequence[bool], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scale: float, window: int | None
) -> Any:
    from fla.ops.attn.parallel import parallel_attn_fwd

    q, k, v = dense(q), dense(k), dense(v)
    sinks = sinks if sinks is None else dense(sinks.float() / math.log(2))  # the kernels work in base 2
    with device_of(q):
        y, lse = parallel_attn_fwd(q, k, v, None, sinks, scale, window)
    return y, (q, k, v, y, lse, sinks)


def _attn_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    from fla.ops.attn.parallel import parallel_attn_bwd

    q, k, v, y, lse, sinks = saved
    *_, scale, window = constants
    dq, dk, dv, _, dsinks = parallel_attn_bwd(q, k, v, y, None, lse, dense(grads[0]), sinks, scale, window)
    return dq, dk, dv, dsinks


_attn = differentiable(_attn_fwd, _attn_bwd)


@FLA.implements(
    "attn",
    Rule("is causal only", lambda causal: causal),
    Rule("needs as many queries as keys", lambda seq, kv_seq: seq == kv_seq),
    Rule("needs heads of at most 256 channels", lambda head_dim, value_dim: max(head_dim, value_dim) <= 256),
    Rule(f"needs batch × q_heads of at most {GRID_AXIS}", lambda batch, q_heads: batch * q_heads <= GRID_AXIS),
)
def attn(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, softmax_scale: float | None, window: int | None, sinks: Tensor | None
) -> Tensor:
    return _attn(q, k, v, sinks, q.shape[-1] ** -0.5 if softmax_scale is None else float(softmax_scale), window)
