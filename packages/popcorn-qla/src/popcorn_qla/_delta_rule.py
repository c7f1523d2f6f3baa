"""Delta rules.

FlashQLA's own entry point splits long sequences, and starts each piece from only the tokens before it whose decay is
above e⁻¹⁰. That drops a large early value or state, so these adapters never split.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_qla._backend import QLA
from popcorn_qla._library import library

_CHUNK = "ops.gated_delta_rule.chunk"
_LIMITS = (
    Rule("needs key_dim and value_dim of 128", lambda key_dim, value_dim: key_dim == value_dim == 128),
    Rule("needs fewer than 2³¹ elements", lambda batch, seq, v_heads: batch * seq * v_heads * 128 < 2**31),
    Rule("needs at most 128 v_heads, to fit a chunk of every gate in shared memory", lambda v_heads: v_heads <= 128),
    Rule(
        "needs v_heads of 1 or even, or its sum of gates doesn't compile",
        lambda v_heads: v_heads == 1 or v_heads % 2 == 0,
    ),
    Rule(
        "needs batch of at most 65535 to sum the gradients of shared heads",
        lambda grad, batch, heads, v_heads: not grad or heads == v_heads or batch <= 65535,
    ),
)


def _forward(needs: Sequence[bool], *arguments: Any) -> Any:
    *tensors, context = arguments
    q, k, v, g, beta, state = (x if x is None else dense(x) for x in tensors)
    with device_of(q):
        decays, inverse, o, _, last, _ = library(_CHUNK).chunk_gated_delta_rule_fwd(
            q, k, v, g, beta, initial_state=state, output_final_state=state is not None, cp_context=context
        )
    return o if state is None else (o, last), (q, k, v, decays, beta, inverse, state)


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    *tokens, state = saved
    dq, dk, dv, dbeta, dg, dstate = library(_CHUNK).chunk_gated_delta_rule_bwd(
        *tokens, *map(dense, grads), initial_state=state, cp_context=constants[-1]
    )
    return dq, dk, dv, dg, dbeta, dstate


_scan = differentiable(_forward, _backward)


def _offsets(bounds: Sequence[int], device: torch.device) -> Tensor:
    """A new tensor with its own tables of chunks. FlashQLA would cache those by the identity of the caller's tensor."""
    on_host = torch.tensor(bounds, dtype=torch.int32, device="cpu")
    return library("utils.index").prepare_varlen_metadata(on_host.to(device, non_blocking=True), on_host)


@QLA.implements("gated_delta_rule", *_LIMITS)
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
    offsets, filled, sequences = None, None, len(v)
    if cu_seqlens is not None:
        # FlashQLA's tables number only the sequences that have tokens, so the empty ones are taken out.
        bounds = cu_seqlens.tolist()
        offsets, sequences = _offsets(sorted(set(bounds)), v.device), len(bounds) - 1
        if len(offsets) < len(bounds):
            filled = torch.tensor([i for i in range(sequences) if bounds[i] < bounds[i + 1]], device=v.device)
    tokens, context = (q, k, v, g.float(), beta.float()), library(_CHUNK).FlashQLACPContext(cu_seqlens=offsets)
    # Each variant takes half a minute to compile. So a call has both states or neither, and always the default scale.
    if initial_state is None and not output_final_state:
        o = _scan(*tokens, None, context)
    else:
        shape = sequences, v.shape[2], k.shape[3], v.shape[3]
        first = v.new_zeros(shape, dtype=torch.float32) if initial_state is None else initial_state.float()
        o, last = _scan(*tokens, first if filled is None else first[filled], context)
        last = last if filled is None else first.contiguous().index_copy(0, filled, last)
    if softmax_scale is not None and softmax_scale != (default := q.shape[3] ** -0.5):
        o = o * (softmax_scale / default)
    return (o, last) if output_final_state else o


@QLA.implements("delta_rule", *_LIMITS)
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
