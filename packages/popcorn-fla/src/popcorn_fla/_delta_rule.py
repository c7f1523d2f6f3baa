"""Delta rules: "chunk" for training and prefill, "recurrent" for decoding."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_fla._backend import FLA, GRID_AXIS

_CHUNK = 64
_KEYS_IN_REGISTERS = Rule("needs key_dim of at most 256", lambda key_dim: key_dim <= 256)


def _scale(softmax_scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if softmax_scale is None else float(softmax_scale)


def _all_dense(*tensors: Tensor | None) -> list[Any]:
    return [x if x is None else dense(x) for x in tensors]


def _gated_fwd(needs: Sequence[bool], *arguments: Any) -> Any:
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd
    from fla.ops.utils.index import prepare_chunk_indices

    *tensors, offsets, scale, final = arguments
    q, k, v, g, beta, state = _all_dense(*tensors)
    chunks = None
    if offsets is not None:
        # FLA caches its chunk tables by the tensor's identity and version, which a write through .data leaves
        # as they were. A stale table would send the kernels out of bounds.
        offsets = offsets.clone()
        chunks = prepare_chunk_indices(offsets, _CHUNK)
    with device_of(q):
        decay, o, inverse, last, *_ = chunk_gated_delta_rule_fwd(
            q, k, v, g, beta, scale, state, final, cu_seqlens=offsets, chunk_indices=chunks, chunk_size=_CHUNK
        )
    return (o, last) if final else o, (q, k, v, decay, beta, inverse, state, offsets, chunks)


def _gated_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd

    *tensors, state, offsets, chunks = saved
    *_, scale, final = constants
    do, dlast = _all_dense(grads[0], grads[1] if final else None)
    dq, dk, dv, dbeta, dg, dstate, *_ = chunk_gated_delta_rule_bwd(
        *tensors, scale, state, do, dlast, cu_seqlens=offsets, chunk_indices=chunks, chunk_size=_CHUNK
    )
    return dq, dk, dv, dg, dbeta, dstate


_gated = differentiable(_gated_fwd, _gated_bwd)


@FLA.implements(
    "gated_delta_rule",
    _KEYS_IN_REGISTERS,
    Rule("needs even key_dim and value_dim", lambda key_dim, value_dim: key_dim % 2 == value_dim % 2 == 0),
    Rule(f"needs batch × v_heads of at most {GRID_AXIS}", lambda batch, v_heads: batch * v_heads <= GRID_AXIS),
    form="chunk",
)
def gated_delta_rule_chunk(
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
    return _gated(q, k, v, g, beta, initial_state, cu_seqlens, _scale(softmax_scale, q), output_final_state)


@FLA.implements(
    "gated_delta_rule", _KEYS_IN_REGISTERS, Rule("has no backward", lambda grad: not grad), form="recurrent"
)
def gated_delta_rule_recurrent(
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
    from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd

    *tokens, beta, state, offsets = _all_dense(q, k, v, g, beta, initial_state, cu_seqlens)
    with device_of(q):
        o, last = fused_recurrent_gated_delta_rule_fwd(
            *tokens,
            beta=beta,
            scale=_scale(softmax_scale, q),
            initial_state=state,
            output_final_state=output_final_state,
            cu_seqlens=offsets,
        )
    return (o, last) if output_final_state else o
