"""Recurrences whose transition is a diagonal plus a matrix of rank one."""

from typing import Any

from torch import Tensor

from popcorn_fla._backend import FLA, NO_BACKWARD, matrix_sides
from popcorn_fla._borrowing import Context
from popcorn_fla._delta_rule import CHUNK_LIMITS, KEYS_IN_REGISTERS
from popcorn_fla._launch import Function
from popcorn_fla._recurrence import CHUNK, Result, for_each_head, recurrence

_RWKV7_CHUNK = 16  # FLA takes longer chunks only for gates with a known lower bound


def _iplr_chunk_fwd(*tokens: Tensor, **call: Any) -> Any:
    from fla.ops.generalized_delta_rule.iplr.chunk import chunk_generalized_iplr_delta_rule_fwd

    return *chunk_generalized_iplr_delta_rule_fwd(*tokens, **call), ()


def _iplr_recurrent_fwd(*tokens: Tensor, **call: Any) -> Any:
    from fla.ops.generalized_delta_rule.iplr.fused_recurrent import FusedRecurrentIPLRDeltaRuleFunction

    context = Context()
    o, last = FusedRecurrentIPLRDeltaRuleFunction.forward(context, *tokens, **call)
    return o, last, context.saved_tensors[:-1]


def _iplr_recurrent_bwd(*saved: Tensor, initial_state: Tensor, do: Tensor, dht: Tensor, **call: Any) -> Any:
    from fla.ops.generalized_delta_rule.iplr.fused_recurrent import FusedRecurrentIPLRDeltaRuleFunction

    # FLA returns the state's gradient only if the state requires one, which a saved copy doesn't.
    context = Context(saved_tensors=(*saved, initial_state.detach().requires_grad_()), **call)
    grads = FusedRecurrentIPLRDeltaRuleFunction.backward(context, do, dht)
    return *grads[:5], grads[6]


def _iplr(run: Function) -> Function:
    def iplr_delta_rule(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        a: Tensor,
        b: Tensor,
        initial_state: Tensor,
        softmax_scale: float | None,
        cu_seqlens: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        return run(for_each_head(v.shape[2], q, k, v, a, b), softmax_scale, initial_state, True, cu_seqlens)

    return iplr_delta_rule


FLA.add("iplr_delta_rule", _iplr(recurrence(_iplr_chunk_fwd, chunk=CHUNK)), *CHUNK_LIMITS, NO_BACKWARD, form="chunk")
FLA.add(
    "iplr_delta_rule", _iplr(recurrence(_iplr_recurrent_fwd, _iplr_recurrent_bwd)), KEYS_IN_REGISTERS, form="recurrent"
)


def _rwkv7_chunk_fwd(*tokens: Tensor, **call: Any) -> Any:
    from fla.ops.generalized_delta_rule.dplr.chunk import chunk_dplr_fwd

    o, last, *_ = chunk_dplr_fwd(*tokens, chunk_size=_RWKV7_CHUNK, **call)
    return o, last, tokens


def _rwkv7_chunk_bwd(*tokens: Tensor, initial_state: Tensor | None, do: Tensor, dht: Tensor | None, **call: Any) -> Any:
    from fla.ops.generalized_delta_rule.dplr.chunk import ChunkDPLRDeltaRuleFunction

    defaults = {"safe_gate": False, "disable_recompute": False, "cp_context": None}
    context = Context(saved_tensors=(*tokens, initial_state), chunk_size=_RWKV7_CHUNK, **defaults, **call)
    grads = ChunkDPLRDeltaRuleFunction.backward(context, do, dht)
    return *grads[:6], grads[7]


def _rwkv7_recurrent_fwd(*tokens: Tensor, **call: Any) -> Any:
    from fla.ops.generalized_delta_rule.dplr.fused_recurrent import fused_recurrent_dplr_delta_rule_fwd

    return *fused_recurrent_dplr_delta_rule_fwd(*tokens, **call), ()


def _rwkv7(run: Function) -> Function:
    def rwkv7(
        r: Tensor,
        w: Tensor,
        k: Tensor,
        v: Tensor,
        a: Tensor,
        b: Tensor,
        softmax_scale: float,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        tokens = for_each_head(v.shape[2], r, k, v, a, b, w)
        return run(tokens, softmax_scale, initial_state, output_final_state, cu_seqlens)

    return rwkv7


FLA.add(
    "rwkv7",
    _rwkv7(recurrence(_rwkv7_chunk_fwd, _rwkv7_chunk_bwd, _RWKV7_CHUNK)),
    *CHUNK_LIMITS,
    matrix_sides("key_dim", "value_dim"),
    form="chunk",
)
FLA.add("rwkv7", _rwkv7(recurrence(_rwkv7_recurrent_fwd)), KEYS_IN_REGISTERS, NO_BACKWARD, form="recurrent")
