"""Layers that fit a small model to the sequence as they read it: TTT and MesaNet."""

from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import Rule
from popcorn_fla._backend import (
    FLA,
    FLOAT16_INSIDE,
    NO_BACKWARD,
    at_most,
    even,
    matrix_sides,
    on_grid_axis,
    power_of_two,
)
from popcorn_fla._borrowing import Context
from popcorn_fla._launch import Function, Needs, Tensors, launcher, packing
from popcorn_fla._norms import group_norm
from popcorn_fla._recurrence import CHUNK, Result, recurrence

_CG_STEPS = 30  # FLA's default


def _apart(state: Tensor | None, axis: int, size: int) -> list[Tensor | None]:
    """FLA keeps two tensors where the op's state has them side by side. `size` is that of the first."""
    if state is None:
        return [None, None]
    return [x.clone(memory_format=torch.contiguous_format) for x in state.float().tensor_split([size], axis)]


def _together(first: Tensor | None, second: Tensor | None, *, axis: int) -> Tensor | None:
    return None if first is None or second is None else torch.cat([first, second], axis)


def _ttt_fwd(needs: Needs, *arguments: Any) -> Any:
    from fla.ops.ttt.chunk import chunk_ttt_linear_fwd
    from fla.ops.ttt.fused_chunk import fused_chunk_ttt_linear_fwd

    *inputs, state, offsets, eps, size, final, fused = arguments
    width = inputs[0].shape[3]
    common = (width**-0.5, eps, *_apart(state, 2, width), final)
    if fused:
        y, *layer = fused_chunk_ttt_linear_fwd(*inputs, *common, offsets, BT=size)
    else:
        # Widened, as the kernel rounds the two terms of (q̃ · k + 1) u separately. Where they cancel, 16 bits can flip
        # the sign of a first token's output.
        wide = (x.float() for x in inputs)
        y, *layer = chunk_ttt_linear_fwd(*wide, *common, chunk_size=size, **packing(offsets, size))
    return (y, _together(*layer, axis=2)) if final else y, (*inputs, state)


def _ttt_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.ops.ttt.chunk import chunk_ttt_linear_bwd
    from fla.ops.ttt.fused_chunk import fused_chunk_ttt_linear_bwd

    (*inputs, state), (*_, eps, size, final, fused) = saved, constants
    width, backward = inputs[0].shape[3], fused_chunk_ttt_linear_bwd if fused else chunk_ttt_linear_bwd
    dlast = _apart(grads[1] if final else None, 2, width)
    dq, dk, dv, deta, dw, db, *dlayer = backward(
        *inputs, width**-0.5, eps, grads[0].to(inputs[0].dtype), *dlast, size, *_apart(state, 2, width)
    )
    return dq, dk, dv, dw, db, deta, _together(*dlayer, axis=2)


_ttt_layer = launcher(_ttt_fwd, _ttt_bwd)


def _ttt(fused: bool) -> Function:
    def ttt(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        w: Tensor,
        b: Tensor,
        eta: Tensor,
        eps: float,
        mini_batch_size: int,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        options = (float(eps), mini_batch_size, output_final_state, fused)
        rates = eta[..., None].to(k.dtype)  # the kernel multiplies them with k in a matrix product
        result = _ttt_layer(q, k, v, w, b, rates, initial_state, cu_seqlens, *options)
        y = result[0] if output_final_state else result
        o = (y + group_norm(y.flatten(2), w.flatten(), b.flatten(), len(w), eps, 0).view(y.shape)).to(q.dtype)
        return (o, result[1]) if output_final_state else o

    return ttt


_TTT_LIMITS = (
    at_most(128, "head_dim", "mini_batch_size"),
    even("head_dim"),
    power_of_two("mini_batch_size"),
    matrix_sides("mini_batch_size"),
    Rule(
        "forms the gradient of eta in the dtype of k, so with float16 needs eta in float16 too",
        lambda grad, dtype, eta: not grad or dtype != torch.float16 or eta == dtype,
    ),
    Rule(
        "needs head_dim of at most 64 for a float32 backward, to fit in shared memory",
        lambda grad, dtype, head_dim: not grad or dtype.itemsize == 2 or head_dim <= 64,
    ),
    Rule("has no backward for packed sequences", lambda grad, cu_seqlens: not (grad and cu_seqlens)),
)
FLA.add("ttt", _ttt(fused=False), *_TTT_LIMITS, on_grid_axis("batch", "heads"), form="chunk")
FLA.add("ttt", _ttt(fused=True), *_TTT_LIMITS, form="fused_chunk")


def _mesa_fwd(
    *tokens: Tensor, initial_state: Tensor | None, output_final_state: bool, cu_seqlens: Any, **_: Any
) -> Any:
    from fla.ops.mesa_net.chunk import ChunkMesaNetFunction

    context, moments = Context(), _apart(initial_state, 3, tokens[0].shape[3])
    o, *last = ChunkMesaNetFunction.forward(
        context, *tokens, cu_seqlens, None, _CG_STEPS, *moments, output_final_state, False
    )
    return o.to(tokens[0].dtype), _together(*last, axis=3), context.saved_tensors


def _mesa_bwd(*saved: Tensor, do: Tensor, dht: Tensor | None, cu_seqlens: Tensor | None, **_: Any) -> Any:
    from fla.ops.mesa_net.chunk import ChunkMesaNetFunction

    settings = {"max_CG_iteration": _CG_STEPS, "chunk_size": CHUNK, "use_qk_l2norm_in_kernel": False}
    context = Context(saved_tensors=saved, cu_seqlens=cu_seqlens, q_dtype=do.dtype, k_dtype=do.dtype, **settings)
    grads = ChunkMesaNetFunction.backward(context, do, *_apart(dht, 3, do.shape[3]))
    return *grads[:6], _together(*grads[9:11], axis=3)


_mesa = recurrence(_mesa_fwd, _mesa_bwd, CHUNK)


@FLA.implements(
    "mesa_net", FLOAT16_INSIDE, at_most(128, "key_dim"), even("key_dim"), on_grid_axis("batch", "heads"), form="chunk"
)
def mesa_net(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    lamb: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Result:
    return _mesa((q, k, v, g, beta, lamb), 1.0, initial_state, output_final_state, cu_seqlens)


def _decode_fwd(needs: Needs, *arguments: Any) -> Any:
    from fla.ops.mesa_net.decoding_one_step import mesa_net_decoding_one_step

    return mesa_net_decoding_one_step(*arguments), ()


_decode = launcher(_decode_fwd)


@FLA.implements("mesa_net_decode", at_most(128, "key_dim", "value_dim"), NO_BACKWARD)
def mesa_net_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    lamb: Tensor,
    beta: Tensor,
    prev_h_kk: Tensor,
    prev_h_kv: Tensor,
    max_cg_iterations: int,
) -> tuple[Tensor, Tensor, Tensor]:
    return _decode(q, k, v, g, lamb, beta, prev_h_kk, prev_h_kv, max_cg_iterations)
