"""Causal softmax attention."""

from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import Rule
from popcorn_fla._backend import FLA, NO_BACKWARD, at_most, on_grid_axis
from popcorn_fla._launch import Needs, Tensors, launcher, scale_of

_CAUSAL = Rule("is causal only", lambda causal: causal)
_HEADS_IN_REGISTERS = at_most(256, "head_dim", "value_dim")


def _attn_fwd(
    needs: Needs,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    sinks: Tensor | None,
    offsets: Tensor | None,
    scale: float,
    window: int | None,
) -> Any:
    from fla.ops.attn.parallel import parallel_attn_fwd
    from fla.ops.utils import chunk_global_cumsum
    from fla.ops.utils.constant import RCP_LN2

    offsets = offsets if offsets is None else offsets.clone()  # see `packing`
    # The kernels work in base 2.
    decay = g if g is None else chunk_global_cumsum(g, cu_seqlens=offsets, scale=RCP_LN2)
    sinks = sinks if sinks is None else sinks.float() * RCP_LN2
    y, lse = parallel_attn_fwd(q, k, v, decay, sinks, scale, window, offsets)
    return y, (q, k, v, y, decay, lse, sinks, offsets)


def _attn_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.ops.attn.parallel import parallel_attn_bwd
    from fla.ops.utils import chunk_global_cumsum

    (*residuals, sinks, offsets), (*_, scale, window) = saved, constants
    dq, dk, dv, ddecay, dsinks = parallel_attn_bwd(*residuals, grads[0], sinks, scale, window, cu_seqlens=offsets)
    dg = ddecay if ddecay is None else chunk_global_cumsum(ddecay, reverse=True, cu_seqlens=offsets)
    return dq, dk, dv, dg, dsinks


_attn = launcher(_attn_fwd, _attn_bwd)


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None = None) -> Tensor:
    return _attn(q, k, v, None, None, None, scale, window)


@FLA.implements(
    "attn",
    _CAUSAL,
    Rule("needs as many queries as keys", lambda seq, kv_seq: seq == kv_seq),
    _HEADS_IN_REGISTERS,
    on_grid_axis("batch", "q_heads"),
)
def attn(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, softmax_scale: float | None, window: int | None, sinks: Tensor | None
) -> Tensor:
    return _attn(q, k, v, None, sinks, None, scale_of(softmax_scale, q), window)


@FLA.implements("attn_varlen", _CAUSAL, _HEADS_IN_REGISTERS, on_grid_axis("q_heads"))
def attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    causal: bool,
    softmax_scale: float | None,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    return _attn(q[None], k[None], v[None], None, sinks, cu_seqlens, scale_of(softmax_scale, q), window).squeeze(0)


@FLA.implements("forgetting_attn", at_most(256, "head_dim"), on_grid_axis("batch", "q_heads"))
def forgetting_attn(q: Tensor, k: Tensor, v: Tensor, g: Tensor, softmax_scale: float | None) -> Tensor:
    return _attn(q, k, v, g, None, None, scale_of(softmax_scale, q), None)


def _decode_fwd(needs: Needs, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scale: float, window: Any) -> Any:
    from fla.ops.attn.decoding import attn_decoding_one_step

    batch, kv_seq = k.shape[:2]
    offsets = torch.arange(0, batch * kv_seq + 1, kv_seq, device=q.device)
    packed = (x.flatten(0, 1)[None] for x in (q, k, v))
    y = attn_decoding_one_step(*packed, scale=scale, cu_seqlens=offsets, window_size=window, sink_bias=sinks)
    return y.view(batch, 1, *y.shape[2:]), ()


_decode = launcher(_decode_fwd)


@FLA.implements(
    "attn",
    Rule("takes one query for each sequence", lambda seq: seq == 1),
    _HEADS_IN_REGISTERS,
    NO_BACKWARD,
    form="decode",
)
def attn_decode(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, softmax_scale: float | None, window: int | None, sinks: Tensor | None
) -> Tensor:
    """The one query is level with the last key, so `causal` hides nothing."""
    return _decode(q, k, v, sinks, scale_of(softmax_scale, q), window)
