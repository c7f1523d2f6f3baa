"""Comba and Oja's rule."""

from typing import Any

from torch import Tensor

from popcorn_fla._backend import FLA, NO_BACKWARD, at_most, matrix_sides
from popcorn_fla._delta_rule import CHUNK_LIMITS, KEYS_IN_REGISTERS
from popcorn_fla._launch import Function
from popcorn_fla._recurrence import CHUNK, Result, for_each_head, recurrence


def _comba_chunk_fwd(q: Tensor, k: Tensor, v: Tensor, p: Tensor, g: Tensor, beta: Tensor, **call: Any) -> Any:
    from fla.ops.comba.chunk import chunk_comba_fwd

    before, after, o, inverse, last = chunk_comba_fwd(q, k, v, p, g, beta, **call)
    return o, last, (q, k, v, p, before, after, beta, inverse)


def _comba_chunk_bwd(*saved: Tensor, **call: Any) -> Any:
    from fla.ops.comba.chunk import chunk_comba_bwd

    dq, dk, dv, dp, dbeta, dg, dstate = chunk_comba_bwd(*saved, **call)
    return dq, dk, dv, dp, dg, dbeta, dstate


def _comba_recurrent_fwd(*tokens: Tensor, **call: Any) -> Any:
    from fla.ops.comba.fused_recurrent import fused_recurrent_comba_fwd

    return *fused_recurrent_comba_fwd(*tokens, **call), ()


def _comba(run: Function) -> Function:
    def comba(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        p: Tensor,
        g: Tensor,
        beta: Tensor,
        softmax_scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        return run((q, k, v, p, g, beta), softmax_scale, initial_state, output_final_state, cu_seqlens)

    return comba


FLA.add("comba", _comba(recurrence(_comba_chunk_fwd, _comba_chunk_bwd, CHUNK)), *CHUNK_LIMITS, form="chunk")
FLA.add("comba", _comba(recurrence(_comba_recurrent_fwd)), KEYS_IN_REGISTERS, NO_BACKWARD, form="recurrent")


def _oja_chunk_fwd(q: Tensor, k: Tensor, v: Tensor, gv: Tensor, beta: Tensor, **call: Any) -> Any:
    from fla.ops.gated_oja_rule.chunk import chunk_oja_fwd

    decay, o, inverse, last = chunk_oja_fwd(q, k, v, gv, beta, **call)
    return o.to(v.dtype), last, (q, k, v, decay, beta, inverse, o)


def _oja_chunk_bwd(*saved: Tensor, **call: Any) -> Any:
    from fla.ops.gated_oja_rule.chunk import chunk_oja_bwd

    dq, dk, dv, dbeta, dgv, dstate = chunk_oja_bwd(*saved, **call)
    return dq, dk, dv, dgv, dbeta, dstate


def _oja_recurrent_fwd(*tokens: Tensor, **call: Any) -> Any:
    from fla.ops.gated_oja_rule.fused_recurrent import fused_recurrent_oja_fwd

    return *fused_recurrent_oja_fwd(*tokens, **call), ()


def _oja(run: Function, shares_heads: bool) -> Function:
    def gated_oja_rule(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        gv: Tensor,
        beta: Tensor,
        softmax_scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        if not shares_heads:
            q, k = for_each_head(v.shape[2], q, k)
        return run((q, k, v, gv, beta), softmax_scale, initial_state, output_final_state, cu_seqlens)

    return gated_oja_rule


FLA.add(
    "gated_oja_rule",
    _oja(recurrence(_oja_chunk_fwd, _oja_chunk_bwd, CHUNK), shares_heads=False),
    *CHUNK_LIMITS,
    at_most(256, "value_dim"),
    matrix_sides("key_dim", "value_dim"),
    form="chunk",
)
FLA.add(
    "gated_oja_rule",
    _oja(recurrence(_oja_recurrent_fwd), shares_heads=True),
    KEYS_IN_REGISTERS,
    at_most(128, "value_dim"),
    NO_BACKWARD,
    form="recurrent",
)
