"""Recurrences with a decay for each channel: GLA, RWKV-6 and HGRN."""

from typing import Any

from torch import Tensor

from popcorn_fla._backend import FLA, even, matrix_sides, on_grid_axis
from popcorn_fla._borrowing import Context
from popcorn_fla._launch import Function
from popcorn_fla._recurrence import CHUNK, Result, recurrence

_CHUNK_LIMITS = (matrix_sides("key_dim", "value_dim"), even("key_dim", "value_dim"), on_grid_axis("batch", "heads"))


def _gla_chunk_fwd(q: Tensor, k: Tensor, v: Tensor, g: Tensor, **call: Any) -> Any:
    from fla.ops.gla.chunk import chunk_gla_fwd

    _, scores, _, last, o = chunk_gla_fwd(q, k, v, g, g_cumsum=None, **call)
    return o, last, (scores, q, k, v, g)  # the running sums of g are cheaper to redo than to keep


def _gla_chunk_bwd(scores: Tensor, *tokens: Tensor, **call: Any) -> Any:
    from fla.ops.gla.chunk import chunk_gla_bwd

    return chunk_gla_bwd(*tokens, g_cumsum=None, h=None, A=scores, **call)


def _gla_recurrent_fwd(q: Tensor, k: Tensor, v: Tensor, g: Tensor, **call: Any) -> Any:
    from fla.ops.common.fused_recurrent import fused_recurrent_fwd

    o, last = fused_recurrent_fwd(q, k, v, gk=g, **call)
    return o.to(v.dtype), last, (q, k, v, g)


def _gla_recurrent_bwd(q: Tensor, k: Tensor, v: Tensor, g: Tensor, **call: Any) -> Any:
    from fla.ops.common.fused_recurrent import fused_recurrent_bwd

    dq, dk, dv, _, dg, _, dstate = fused_recurrent_bwd(q, k, v, gk=g, **call)
    return dq, dk, dv, dg, dstate


def _gla(run: Function) -> Function:
    def gla(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        softmax_scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        return run((q, k, v, g), softmax_scale, initial_state, output_final_state, cu_seqlens)

    return gla


FLA.add("gla", _gla(recurrence(_gla_chunk_fwd, _gla_chunk_bwd, CHUNK)), *_CHUNK_LIMITS, form="chunk")
FLA.add("gla", _gla(recurrence(_gla_recurrent_fwd, _gla_recurrent_bwd)), form="recurrent")


def _rwkv6_chunk_fwd(*tokens: Tensor, **call: Any) -> Any:
    from fla.ops.rwkv6.chunk import chunk_rwkv6_fwd

    scores, _, last, o = chunk_rwkv6_fwd(*tokens, **call)
    return o, last, (scores, *tokens)


def _rwkv6_chunk_bwd(scores: Tensor, *tokens: Tensor, **call: Any) -> Any:
    from fla.ops.rwkv6.chunk import chunk_rwkv6_bwd

    return chunk_rwkv6_bwd(*tokens, A=scores, **call)


def _rwkv6_recurrent_fwd(*tokens: Tensor, **call: Any) -> Any:
    from fla.ops.rwkv6.fused_recurrent import fused_recurrent_rwkv6_fwd

    o, last = fused_recurrent_rwkv6_fwd(*tokens, **call)
    return o.to(tokens[0].dtype), last, tokens


def _rwkv6_recurrent_bwd(*tokens: Tensor, **call: Any) -> Any:
    from fla.ops.rwkv6.fused_recurrent import fused_recurrent_rwkv6_bwd

    return fused_recurrent_rwkv6_bwd(*tokens, **call)


def _rwkv6(run: Function) -> Function:
    def rwkv6(
        r: Tensor,
        k: Tensor,
        v: Tensor,
        w: Tensor,
        u: Tensor,
        softmax_scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        return run((r, k, v, w, u), softmax_scale, initial_state, output_final_state, cu_seqlens)

    return rwkv6


FLA.add("rwkv6", _rwkv6(recurrence(_rwkv6_chunk_fwd, _rwkv6_chunk_bwd, CHUNK)), *_CHUNK_LIMITS, form="chunk")
FLA.add("rwkv6", _rwkv6(recurrence(_rwkv6_recurrent_fwd, _rwkv6_recurrent_bwd)), form="recurrent")


def _hgrn_chunk_fwd(x: Tensor, g: Tensor, initial_state: Tensor | None, output_final_state: bool, **_: Any) -> Any:
    from fla.ops.hgrn.chunk import ChunkHGRNFunction

    y, last = ChunkHGRNFunction.forward(Context(), x, g, initial_state, output_final_state)
    return y, last, (g, y)


def _hgrn_chunk_bwd(*saved: Tensor, initial_state: Tensor | None, do: Tensor, dht: Tensor | None, **_: Any) -> Any:
    from fla.ops.hgrn.chunk import ChunkHGRNFunction

    return ChunkHGRNFunction.backward(Context(saved_tensors=(*saved, initial_state)), do, dht)[:3]


_hgrn_chunk = recurrence(_hgrn_chunk_fwd, _hgrn_chunk_bwd)


@FLA.implements("hgrn", on_grid_axis("batch"), form="chunk")
def hgrn_chunk(x: Tensor, g: Tensor, initial_state: Tensor | None, output_final_state: bool) -> Result:
    return _hgrn_chunk((x, g), 1.0, initial_state, output_final_state, None)


def _hgrn_recurrent_fwd(x: Tensor, g: Tensor, scale: float, **call: Any) -> Any:
    from fla.ops.hgrn.fused_recurrent import fused_recurrent_hgrn_fwd

    # FLA returns the state in the dtype of x.
    y, last = fused_recurrent_hgrn_fwd(x.float() if call["output_final_state"] else x, g, **call)
    y = y.to(x.dtype)
    return y, last, (g, y)


def _hgrn_recurrent_bwd(*saved: Tensor, scale: float, **call: Any) -> Any:
    from fla.ops.hgrn.fused_recurrent import fused_recurrent_hgrn_bwd

    return fused_recurrent_hgrn_bwd(*saved, **call)


_hgrn_recurrent = recurrence(_hgrn_recurrent_fwd, _hgrn_recurrent_bwd)


@FLA.implements("hgrn", form="recurrent")
def hgrn_recurrent(
    x: Tensor, g: Tensor, initial_state: Tensor | None, output_final_state: bool, cu_seqlens: Tensor | None
) -> Result:
    return _hgrn_recurrent((x, g), 1.0, initial_state, output_final_state, cu_seqlens)
