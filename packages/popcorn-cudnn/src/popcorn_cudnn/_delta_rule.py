"""Delta rules. The operator takes packed tokens, and states of [value_dim, key_dim]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_cudnn._backend import CUDNN, DATA_CENTRE
from popcorn_cudnn._library import operator

_MODULE = "linear_attention.ops.gdn"
_GRID = "needs at most 65535 pairs of a sequence and a head"
_LIMITS = (
    DATA_CENTRE,
    Rule("takes bfloat16", lambda dtype: dtype == torch.bfloat16),
    Rule("needs key_dim and value_dim of 128", lambda key_dim, value_dim: key_dim == value_dim == 128),
    Rule("needs fewer than 2³¹ elements", lambda batch, seq, v_heads: batch * seq * v_heads * 128 < 2**31),
    Rule(_GRID, lambda batch, v_heads: batch * v_heads <= 65535),
    Rule(_GRID, lambda boundaries, v_heads: (boundaries - 1) * v_heads <= 65535),
)


def _forward(needs: Sequence[bool], *arguments: Any) -> Any:
    *tensors, scale, final = arguments
    *tokens, state = (x if x is None else dense(x) for x in tensors)
    with device_of(tokens[0]):
        o, last, *_ = operator(_MODULE, "gated_delta_net_fwd")(*tokens, scale, state, final)
    return (o, last) if final else o, (*tokens, state)


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    (*tokens, state), (scale, final) = saved, constants[-2:]
    dq, dk, dv, dg, dbeta, dstate, *_ = operator(_MODULE, "gated_delta_net_bwd")(
        dense(grads[0]), *tokens, scale, state, dense(grads[1]) if final else None
    )
    return dq, dk, dv, dg, dbeta, None, None if state is None else dstate


_scan = differentiable(_forward, _backward)


@CUDNN.implements("gated_delta_rule", *_LIMITS)
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    batch, seq, heads, _ = v.shape
    if heads != q.shape[2]:  # the Hopper kernels share no heads
        q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    if cu_seqlens is None:
        cu_seqlens = torch.arange(0, (batch + 1) * seq, seq, dtype=torch.int32, device=v.device)
    tokens = (x.flatten(0, 1) for x in (q, k, v, g.float(), beta.float()))
    state = initial_state if initial_state is None else initial_state.float().mT
    scale = q.shape[3] ** -0.5 if softmax_scale is None else float(softmax_scale)
    result = _scan(*tokens, cu_seqlens.int(), state, scale, bool(output_final_state))
    return (result[0].view(v.shape), result[1].mT.contiguous()) if output_final_state else result.view(v.shape)


@CUDNN.implements("delta_rule", *_LIMITS)
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    no_decay = torch.zeros_like(beta, dtype=torch.float32)
    return gated_delta_rule(q, k, v, no_decay, beta, softmax_scale, initial_state, output_final_state, cu_seqlens)
