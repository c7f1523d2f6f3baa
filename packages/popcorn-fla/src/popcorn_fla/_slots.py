"""Attention over a fixed number of slots."""

from typing import Any

import torch
from torch import Tensor

from popcorn_fla._backend import FLA, at_most, even, matrix_sides, on_grid_axis
from popcorn_fla._borrowing import Context
from popcorn_fla._launch import Function, Needs, Tensors, launcher
from popcorn_fla._recurrence import CHUNK, Result, for_each_head, recurrence

_SIZES = ("key_dim", "value_dim", "slots")
_SOFTMAX_IN_REGISTERS = at_most(1024, "slots")


def _apart(state: Tensor | None, key_dim: int) -> tuple[Tensor | None, Tensor | None]:
    """FLA keeps the slots' keys as [key_dim, slots] and their values as [slots, value_dim]."""
    if state is None:
        return None, None
    return state[..., :key_dim].mT.contiguous(), state[..., key_dim:].clone(memory_format=torch.contiguous_format)


def _together(keys: Tensor | None, values: Tensor | None) -> Tensor | None:
    return None if keys is None or values is None else torch.cat([keys.mT, values], -1)


def _decays(g: Tensor, call: dict[str, Any]) -> Tensor:
    from fla.ops.utils import chunk_local_cumsum
    from fla.ops.utils.constant import RCP_LN2

    return chunk_local_cumsum(
        g, CHUNK, scale=RCP_LN2, cu_seqlens=call["cu_seqlens"], chunk_indices=call["chunk_indices"]
    )


def _chunk_fwd(q: Tensor, k: Tensor, v: Tensor, s: Tensor, g: Tensor, initial_state: Tensor | None, **call: Any) -> Any:
    from fla.ops.gsa.chunk_fwd import chunk_gsa_fwd

    _, keys, scores, weights, within, _, values, o = chunk_gsa_fwd(
        q, k, v, s, _decays(g, call), initial_state=_apart(initial_state, q.shape[3]), **call
    )
    return o, _together(keys, values), (q, k, v, s, g, scores, weights, within)


def _chunk_bwd(*saved: Tensor, initial_state: Tensor | None, dht: Tensor | None, **call: Any) -> Any:
    from fla.ops.gsa.chunk_bwd import chunk_gsa_bwd

    q, k, v, s, g, *others = saved
    states = {"h": (None, None), "initial_state": _apart(initial_state, q.shape[3]), "dht": _apart(dht, q.shape[3])}
    *grads, dkeys, dvalues = chunk_gsa_bwd(q, k, v, s, _decays(g, call), *others, **states, **call)
    return *grads, _together(dkeys, dvalues)


def _recurrent_fwd(*tokens: Tensor, initial_state: Tensor | None, **call: Any) -> Any:
    from fla.ops.gsa.fused_recurrent import fused_recurrent_gsa_fwd

    state = _apart(initial_state, tokens[0].shape[3])
    scores, keys, weights, o, values = fused_recurrent_gsa_fwd(*tokens, initial_state=state, **call)
    return o.to(tokens[0].dtype), _together(keys, values), (*tokens, weights, scores)


def _recurrent_bwd(*saved: Tensor, initial_state: Tensor | None, do: Tensor, dht: Tensor | None, **call: Any) -> Any:
    from fla.ops.gsa.fused_recurrent import fused_recurrent_gsa_bwd

    (*inputs, scores), key_dim = saved, saved[0].shape[3]
    *grads, dkeys, dvalues = fused_recurrent_gsa_bwd(
        *inputs, *_apart(initial_state, key_dim), scores, do, *_apart(dht, key_dim), **call
    )
    return *grads, _together(dkeys, dvalues)


def _gsa(run: Function) -> Function:
    def gsa(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        s: Tensor,
        g: Tensor,
        softmax_scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        group = q.shape[2] // k.shape[2]
        if initial_state is not None and group > 1:
            initial_state = initial_state.repeat_interleave(group, 1)
        tokens = for_each_head(q.shape[2], q, k, v, s, g)
        result = run(tokens, softmax_scale, initial_state, output_final_state, cu_seqlens)
        return (result[0], result[1][:, ::group].contiguous()) if output_final_state else result

    return gsa


FLA.add(
    "gsa",
    _gsa(recurrence(_chunk_fwd, _chunk_bwd, CHUNK)),
    _SOFTMAX_IN_REGISTERS,
    matrix_sides(*_SIZES),
    even(*_SIZES),
    on_grid_axis("batch", "q_heads"),
    form="chunk",
)
FLA.add("gsa", _gsa(recurrence(_recurrent_fwd, _recurrent_bwd)), _SOFTMAX_IN_REGISTERS, form="recurrent")


def _abc_fwd(needs: Needs, *tokens: Tensor) -> Any:
    from fla.ops.abc.chunk import ChunkABCFunction

    context = Context()
    return ChunkABCFunction.forward(context, *tokens, None, False)[0], context.saved_tensors


def _abc_bwd(needs: Needs, grads: Tensors, saved: Tensors, *_: Any) -> Any:
    from fla.ops.abc.chunk import ChunkABCFunction

    return ChunkABCFunction.backward(Context(saved_tensors=saved, BT=CHUNK), grads[0])[:4]


_abc = launcher(_abc_fwd, _abc_bwd)


@FLA.implements(
    "abc", at_most(256, "slots"), matrix_sides(*_SIZES), even(*_SIZES), on_grid_axis("batch", "heads"), form="chunk"
)
def abc(q: Tensor, k: Tensor, v: Tensor, s: Tensor) -> Tensor:
    """FLA's state lacks the slots' normalizers, so it cannot resume."""
    return _abc(*(x.transpose(1, 2) for x in (q, k, v, s))).transpose(1, 2).contiguous()
