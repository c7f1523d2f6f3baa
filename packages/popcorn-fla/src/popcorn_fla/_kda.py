"""Kimi's delta attention, and its gate."""

from typing import Any

from torch import Tensor

from popcorn_fla._backend import FLA, NO_BACKWARD, at_most, on_grid_axis, power_of_two
from popcorn_fla._delta_rule import CHUNK_LIMITS, KEYS_IN_REGISTERS, with_gates
from popcorn_fla._launch import Needs, Tensors, launcher
from popcorn_fla._recurrence import CHUNK, recurrence


def _chunk_fwd(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **call: Any) -> Any:
    from fla.ops.kda.chunk_fwd import chunk_kda_fwd

    o, last, decay, scores, inverse, *_ = chunk_kda_fwd(q, k, v, g, beta, **call)
    return o.to(v.dtype), last, (decay, q, k, v, beta, scores, inverse)


def _chunk_bwd(decay: Tensor, q: Tensor, *saved: Tensor, **call: Any) -> Any:
    from fla.ops.kda.chunk_bwd import chunk_kda_bwd

    dq, dk, dv, dbeta, dg, dstate, *_ = chunk_kda_bwd(q, *saved, g=decay, output_dtype=q.dtype, **call)
    return dq, dk, dv, dg, dbeta, dstate


def _recurrent_fwd(*tokens: Tensor, **call: Any) -> Any:
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

    return *fused_recurrent_kda_fwd(*tokens, inplace_final_state=False, **call), ()


FLA.add("kda", with_gates(recurrence(_chunk_fwd, _chunk_bwd, CHUNK)), *CHUNK_LIMITS, form="chunk")
FLA.add("kda", with_gates(recurrence(_recurrent_fwd)), KEYS_IN_REGISTERS, NO_BACKWARD, form="recurrent")


def _float(value: float | None) -> float | None:
    return None if value is None else float(value)


def _gate_fwd(needs: Needs, g: Tensor, A_log: Tensor, dt_bias: Tensor | None, lower_bound: float | None) -> Any:
    from fla.ops.kda.gate import kda_gate_fwd

    return kda_gate_fwd(g, A_log, dt_bias, lower_bound), (g, A_log, dt_bias)


def _gate_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.ops.kda.gate import kda_gate_bwd

    return kda_gate_bwd(*saved, grads[0], constants[-1])


_gate = launcher(_gate_fwd, _gate_bwd)


@FLA.implements("kda_gate", at_most(1024, "key_dim"), on_grid_axis("heads"))
def kda_gate(g: Tensor, A_log: Tensor, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    return _gate(g, A_log, dt_bias, _float(lower_bound))


def _sums_fwd(needs: Needs, g: Tensor, A_log: Tensor, dt_bias: Tensor | None, *options: Any) -> Any:
    from fla.ops.common.gate import chunk_gate_cumsum_fwd

    return chunk_gate_cumsum_fwd(g, A_log, dt_bias, *options, output_dtype=g.dtype), (g, A_log, dt_bias)


def _sums_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.ops.common.gate import chunk_gate_cumsum_bwd

    return chunk_gate_cumsum_bwd(grads[0], *saved, *constants[3:])


_sums = launcher(_sums_fwd, _sums_bwd)


@FLA.implements("kda_gate_cumsum", power_of_two("chunk_size"), at_most(1024, "chunk_size"))
def kda_gate_cumsum(
    g: Tensor, A_log: Tensor, chunk_size: int, scale: float | None, dt_bias: Tensor | None, lower_bound: float | None
) -> Tensor:
    return _sums(g, A_log, dt_bias, chunk_size, _float(scale), _float(lower_bound))
