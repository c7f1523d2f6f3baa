"""The delta rule, plain and gated: "chunk" for training and prefill, "recurrent" for decoding."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from popcorn_fla._backend import FLA, HALF_PRECISION, NO_BACKWARD, at_most, even, on_grid_axis
from popcorn_fla._launch import Function, packing
from popcorn_fla._recurrence import CHUNK, Result, for_each_head, recurrence

KEYS_IN_REGISTERS = at_most(256, "key_dim")
CHUNK_LIMITS = (KEYS_IN_REGISTERS, even("key_dim", "value_dim"), on_grid_axis("batch", "v_heads"))


def _gated_chunk_fwd(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **call: Any) -> Any:
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd

    decay, o, inverse, last, *_ = chunk_gated_delta_rule_fwd(q, k, v, g, beta, chunk_size=CHUNK, **call)
    return o, last, (q, k, v, decay, beta, inverse)


def _gated_chunk_bwd(*saved: Tensor, **call: Any) -> Any:
    from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd

    dq, dk, dv, dbeta, dg, dstate, *_ = chunk_gated_delta_rule_bwd(*saved, chunk_size=CHUNK, **call)
    return dq, dk, dv, dg, dbeta, dstate


def _gated_recurrent_fwd(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **call: Any) -> Any:
    from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd

    return *fused_recurrent_gated_delta_rule_fwd(q, k, v, g, beta=beta, **call), ()


def with_gates(run: Function) -> Function:
    """The adapter of an op that has the parameters of `gated_delta_rule`."""

    def adapter(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        softmax_scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        return run((q, k, v, g, beta), softmax_scale, initial_state, output_final_state, cu_seqlens)

    return adapter


_gated_chunk = recurrence(_gated_chunk_fwd, _gated_chunk_bwd, CHUNK)
_gated_recurrent = recurrence(_gated_recurrent_fwd)

FLA.add("gated_delta_rule", with_gates(_gated_chunk), *CHUNK_LIMITS, form="chunk")
FLA.add("gated_delta_rule", with_gates(_gated_recurrent), KEYS_IN_REGISTERS, NO_BACKWARD, form="recurrent")


def _chunk_fwd(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, **call: Any) -> Any:
    from fla.ops.delta_rule.chunk import chunk_delta_rule_fwd

    o, inverse, last = chunk_delta_rule_fwd(q, k, v, beta, **call)
    return o, last, (q, k, v, beta, inverse)


def _chunk_bwd(*saved: Tensor, **call: Any) -> Any:
    from fla.ops.delta_rule.chunk import chunk_delta_rule_bwd

    return chunk_delta_rule_bwd(*saved, **call)


def _recurrent_fwd(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, **call: Any) -> Any:
    from fla.ops.delta_rule.fused_recurrent import fused_recurrent_delta_rule_fwd

    o, errors, last = fused_recurrent_delta_rule_fwd(q, k, v, beta, **call)
    return o, last, (q, k, errors, beta)


def _recurrent_bwd(*saved: Tensor, initial_state: Tensor | None, **call: Any) -> Any:
    from fla.ops.delta_rule.fused_recurrent import fused_recurrent_delta_rule_bwd

    # FLA returns the state's gradient only if the state requires one, which a saved copy doesn't.
    state = initial_state if initial_state is None else initial_state.detach().requires_grad_()
    return fused_recurrent_delta_rule_bwd(*saved, initial_state=state, **call)


def _delta_rule(run: Function) -> Function:
    def delta_rule(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        beta: Tensor,
        softmax_scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        tokens = for_each_head(v.shape[2], q, k, v, beta)
        return run(tokens, softmax_scale, initial_state, output_final_state, cu_seqlens)

    return delta_rule


FLA.add(
    "delta_rule", _delta_rule(recurrence(_chunk_fwd, _chunk_bwd, CHUNK)), HALF_PRECISION, *CHUNK_LIMITS, form="chunk"
)
FLA.add("delta_rule", _delta_rule(recurrence(_recurrent_fwd, _recurrent_bwd)), KEYS_IN_REGISTERS, form="recurrent")


def _product_fwd(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **call: Any) -> Any:
    from fla.ops.gated_delta_product.chunk_fwd import chunk_gated_delta_product_fwd

    writes, offsets = k.shape[1] // q.shape[1], call["cu_seqlens"]
    chunks = packing(offsets if offsets is None else offsets * writes, CHUNK)["chunk_indices"]
    _, decay, o, inverse, last, _ = chunk_gated_delta_product_fwd(
        q, k, v, g, beta, num_householder=writes, chunk_indices_dp=chunks, **call
    )
    return o, last, (chunks, q, k, v, decay, beta, inverse)


def _product_bwd(chunks: Tensor | None, q: Tensor, k: Tensor, *saved: Tensor, chunk_indices: Any, **call: Any) -> Any:
    from fla.ops.gated_delta_product.chunk_bwd import chunk_gated_delta_product_bwd

    dq, dk, dv, dbeta, dg, dstate = chunk_gated_delta_product_bwd(
        q, k, *saved, num_householder=k.shape[1] // q.shape[1], chunk_indices_dp=chunks, **call
    )
    return dq, dk, dv, dg, dbeta, dstate


_product = recurrence(_product_fwd, _product_bwd, CHUNK)


@FLA.implements("gated_delta_product", HALF_PRECISION, *CHUNK_LIMITS, form="chunk")
def gated_delta_product_chunk(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    num_householder: int,
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Result:
    tokens = for_each_head(v.shape[2], q, k, v, g, beta)
    return _product(tokens, softmax_scale, initial_state, output_final_state, cu_seqlens)


@FLA.implements("gated_delta_product", KEYS_IN_REGISTERS, NO_BACKWARD, form="recurrent")
def gated_delta_product_recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    num_householder: int,
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Result:
    """Each write is a token of the gated delta rule. The first one decays, and the last one is read."""
    n = num_householder
    q, g = q.repeat_interleave(n, 1), F.pad(g[:, :, None], (0, 0, 0, n - 1)).flatten(1, 2)
    offsets = cu_seqlens if cu_seqlens is None else cu_seqlens * n
    result = _gated_recurrent((q, k, v, g, beta), softmax_scale, initial_state, output_final_state, offsets)
    o = (result[0] if output_final_state else result)[:, n - 1 :: n].contiguous()
    return (o, result[1]) if output_final_state else o
