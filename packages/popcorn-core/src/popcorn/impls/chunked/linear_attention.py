"""Linear attention with each kind of gate, and the ops that reduce to it, a chunk at a time."""

from functools import partial

from torch import Tensor

from popcorn._ops._common import default_scale, wide
from popcorn._ops._sequences import Result, finish, normalized, with_ones
from popcorn._ops.linear_attention import LINEAR_EPS, lightning_gates, retention_gates
from popcorn._ops.rwkv import current_token
from popcorn._ops.state_space import skip_and_gate, step_sizes
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._carry import first_state
from popcorn.impls.chunked._chunks import chunkwise
from popcorn.impls.chunked._memory import mix_channel_gates, mix_head_gates, mix_undecayed
from popcorn.impls.chunked._split_decay import NEEDS_FLOAT64, SPLIT_CHUNK

_CHUNK = 64


def _first_memory(initial_state: Tensor | None, k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    return first_state(initial_state, v, cu_seqlens, *k.shape[2:], v.shape[3])


@CHUNKED.implements("linear_attn")
def linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    normalize: bool = True,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    v = with_ones(v, normalize)
    sums, state = chunkwise(
        mix_undecayed, _first_memory(initial_state, k, v, cu_seqlens), [q, k, v], cu_seqlens, _CHUNK
    )
    o = normalized(default_scale(softmax_scale, q) * sums, normalize, LINEAR_EPS)
    return finish(o, q, state, output_final_state)


@CHUNKED.implements("simple_gla")
def simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    state = _first_memory(initial_state, k, v, cu_seqlens)
    o, state = chunkwise(mix_head_gates, state, [q, k, v, g[..., None]], cu_seqlens, _CHUNK)
    return finish(default_scale(softmax_scale, q) * o, q, state, output_final_state)


@CHUNKED.implements("retention")
def retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return simple_gla(q, k, v, retention_gates(q), softmax_scale, initial_state, output_final_state, cu_seqlens)


@CHUNKED.implements("lightning_attn")
def lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    g = lightning_gates(q, layer_idx, num_layers)
    return simple_gla(q, k, v, g, softmax_scale, initial_state, output_final_state, cu_seqlens)


@CHUNKED.implements("mamba2_scan")
def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """`simple_gla` with the queries C, the keys B, the values Δ · x and the gate Δ · A, and its state transposed."""
    inputs = wide(x)
    steps = step_sizes(dt, dt_bias, dt_softplus, inputs.dtype)[..., None]
    state = first_state(initial_state, x, cu_seqlens, *x.shape[2:], B.shape[3])
    tokens = [C, B, steps * inputs, steps * A.to(inputs.dtype)[:, None]]
    y, state = chunkwise(mix_head_gates, state.mT.contiguous(), tokens, cu_seqlens, _CHUNK)
    return finish(skip_and_gate(y, inputs, None if D is None else D[:, None], None), x, state.mT, output_final_state)


@CHUNKED.implements("gla", NEEDS_FLOAT64)
def gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    state = _first_memory(initial_state, k, v, cu_seqlens)
    o, state = chunkwise(mix_channel_gates, state, [q, k, v, g], cu_seqlens, SPLIT_CHUNK)
    return finish(default_scale(softmax_scale, q) * o, q, state, output_final_state)


@CHUNKED.implements("rwkv6", NEEDS_FLOAT64)
def rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    state = _first_memory(initial_state, k, v, cu_seqlens)
    past, state = chunkwise(partial(mix_channel_gates, read_first=True), state, [r, k, v, w], cu_seqlens, SPLIT_CHUNK)
    o = past + current_token(r, k, u, v)
    return finish(default_scale(softmax_scale, r) * o, r, state, output_final_state)
