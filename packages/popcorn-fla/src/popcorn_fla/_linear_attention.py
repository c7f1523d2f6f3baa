"""Linear attention with no decay or one for each head, in each form of `_decayed_memory`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn_fla._backend import FLA, even, matrix_sides, on_grid_axis
from popcorn_fla._borrowing import Context
from popcorn_fla._decayed_memory import chunk, fused_chunk, recurrent
from popcorn_fla._launch import Function, Needs, Tensors, launcher, scale_of
from popcorn_fla._recurrence import Result, for_each_head, recurrence

_PARALLEL_CHUNK = 128


def _simple_gla(run: Function) -> Function:
    def simple_gla(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        softmax_scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        return run((q, k, v, g, None), softmax_scale, initial_state, output_final_state, cu_seqlens)

    return simple_gla


def _heads(q: Tensor) -> Tensor:
    return torch.arange(q.shape[2], dtype=torch.float32, device=q.device)


def _retention(run: Function) -> Function:
    def retention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        softmax_scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        rates = (0.5 ** _heads(q) / -32).log1p()
        return run((q, k, v, None, rates), softmax_scale, initial_state, output_final_state, cu_seqlens)

    return retention


def _lightning_attn(run: Function) -> Function:
    def lightning_attn(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer_idx: int,
        num_layers: int,
        softmax_scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        rates = _heads(q) * (-8 * (1 - layer_idx / num_layers) / q.shape[2])
        return run((q, k, v, None, rates), softmax_scale, initial_state, output_final_state, cu_seqlens)

    return lightning_attn


def _normalize_fwd(
    needs: Needs, o: Tensor, q: Tensor, k: Tensor, sums: Tensor | None, offsets: Tensor | None, scale: float
) -> Any:
    from fla.ops.linear_attn.utils import StatefulNormalizeFunction

    context = Context()
    o, last = StatefulNormalizeFunction.forward(context, o, q, k, scale, sums, False, offsets)
    return (o, last.clone()), (offsets, *context.saved_tensors)  # `last` can be a view of a residual


def _normalize_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.ops.linear_attn.utils import StatefulNormalizeFunction

    dtypes = {f"{name}_dtype": torch.float32 for name in ("o", "q", "k", "z_init")}
    context = Context(
        saved_tensors=saved[1:], cu_seqlens=saved[0], scale=constants[-1], reverse=False, has_z_init=needs[3], **dtypes
    )
    do, dq, dk, _, dsums, *_ = StatefulNormalizeFunction.backward(context, *grads)
    return do, dq, dk, dsums


_normalize = launcher(_normalize_fwd, _normalize_bwd)


def _linear_attn(run: Function) -> Function:
    def linear_attn(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        normalize: bool,
        softmax_scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        if not normalize:
            return run((q, k, v, None, None), softmax_scale, initial_state, output_final_state, cu_seqlens)
        # FLA widens here too, as the sums outgrow 16 bits. It keeps the sums of the keys apart from the memory.
        dtype, (q, k, v) = v.dtype, (x.float() for x in (q, k, v))
        memory = sums = None
        if initial_state is not None:
            memory, sums = initial_state[..., 1:], initial_state[:, None, ..., 0].float()
        result = run((q, k, v, None, None), softmax_scale, memory, output_final_state, cu_seqlens)
        o = result[0] if output_final_state else result
        o, sums = _normalize(o, q, k, sums, cu_seqlens, scale_of(softmax_scale, q))
        if not output_final_state:
            return o.to(dtype)
        return o.to(dtype), torch.cat([sums[:, 0, ..., None], result[1]], -1)

    return linear_attn


def _mamba2_scan(run: Function) -> Function:
    def mamba2_scan(
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None,
        dt_bias: Tensor | None,
        dt_softplus: bool,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        """`simple_gla` with C for queries, B for keys and the steps folded into the values."""
        steps = dt.float() if dt_bias is None else dt.float() + dt_bias.float()
        steps = F.softplus(steps) if dt_softplus else steps
        tokens = (*for_each_head(x.shape[2], C, B), (x * steps[..., None]).to(x.dtype), steps * A.float(), None)
        state = initial_state if initial_state is None else initial_state.mT
        result = run(tokens, 1.0, state, output_final_state, cu_seqlens)
        y = result[0] if output_final_state else result
        if D is not None:
            y = torch.addcmul(y, x, D[:, None]).to(x.dtype)
        return (y, result[1].mT.contiguous()) if output_final_state else y

    return mamba2_scan


for _op, _adapter, _sizes in (
    ("simple_gla", _simple_gla, ("key_dim", "value_dim")),
    ("retention", _retention, ("key_dim", "value_dim")),
    ("lightning_attn", _lightning_attn, ("key_dim", "value_dim")),
    ("linear_attn", _linear_attn, ("key_dim", "value_dim")),
    ("mamba2_scan", _mamba2_scan, ("state_dim", "head_dim")),
):
    FLA.add(_op, _adapter(chunk), even(*_sizes), on_grid_axis("batch", "heads"), form="chunk")
    FLA.add(_op, _adapter(fused_chunk), form="fused_chunk")
    FLA.add(_op, _adapter(recurrent), form="recurrent")


def _parallel_fwd(*tokens: Tensor, initial_state: None, output_final_state: bool, **call: Any) -> Any:
    from fla.ops.simple_gla.parallel import parallel_simple_gla_fwd

    o, decay, _ = parallel_simple_gla_fwd(*tokens, chunk_size=_PARALLEL_CHUNK, **call)
    return o.to(tokens[0].dtype), None, (*tokens[:3], decay)


def _parallel_bwd(*saved: Tensor, initial_state: None, dht: None, **call: Any) -> Any:
    from fla.ops.simple_gla.parallel import parallel_simple_gla_bwd

    return parallel_simple_gla_bwd(*saved, chunk_size=_PARALLEL_CHUNK, **call)


_parallel = recurrence(_parallel_fwd, _parallel_bwd, _PARALLEL_CHUNK)


@FLA.implements("simple_gla", matrix_sides("key_dim", "value_dim"), on_grid_axis("batch", "heads"), form="parallel")
def simple_gla_parallel(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, softmax_scale: float | None, cu_seqlens: Tensor | None
) -> Tensor:
    return _parallel((q, k, v, g), softmax_scale, None, False, cu_seqlens)
