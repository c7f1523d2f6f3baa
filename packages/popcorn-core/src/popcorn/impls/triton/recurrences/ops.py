"""The ops that are one recurrence with different gates."""

import torch
from torch import Tensor

from popcorn._ops._sequences import Result, finish
from popcorn._ops.state_space import step_sizes
from popcorn.impls.triton.recurrences.passes import fixed_gate_recurrence, recurrence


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
    if normalize:
        raise NotImplementedError("linear_attn: this kernel needs normalize=False; omit backend= to let Popcorn choose")
    return recurrence(q, k, v, None, None, initial_state, cu_seqlens, softmax_scale, output_final_state)


def retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return fixed_gate_recurrence(q, k, v, None, None, initial_state, cu_seqlens, softmax_scale, output_final_state)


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
    slope = -8 * (1 - layer_idx / num_layers)
    return fixed_gate_recurrence(q, k, v, slope, None, initial_state, cu_seqlens, softmax_scale, output_final_state)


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
    return recurrence(q, k, v, g, None, initial_state, cu_seqlens, softmax_scale, output_final_state)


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
    return recurrence(q, k, v, g, None, initial_state, cu_seqlens, softmax_scale, output_final_state)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return recurrence(q, k, v, None, beta, initial_state, cu_seqlens, softmax_scale, output_final_state)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return recurrence(q, k, v, g, beta, initial_state, cu_seqlens, softmax_scale, output_final_state)


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return recurrence(q, k, v, g, beta, initial_state, cu_seqlens, softmax_scale, output_final_state)


def gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    num_householder: int = 1,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return recurrence(q, k, v, g, beta, initial_state, cu_seqlens, softmax_scale, output_final_state)


def comba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor,
    g: Tensor,
    beta: Tensor,
    softmax_scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return recurrence(q, k, v, g, beta, initial_state, cu_seqlens, softmax_scale, output_final_state, p)


def iplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state: Tensor,
    softmax_scale: float | None = None,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return recurrence(q, k, v, None, None, initial_state, cu_seqlens, softmax_scale, True, a, b)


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
    return recurrence(r, k, v, w, None, initial_state, cu_seqlens, softmax_scale, output_final_state, None, None, u)


def rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    softmax_scale: float = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    return recurrence(r, k, v, w, None, initial_state, cu_seqlens, softmax_scale, output_final_state, a, b)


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
    """Gated linear attention, with C for queries, B for keys and Δ · x for values."""
    steps = step_sizes(dt, dt_bias, dt_softplus, torch.float32)
    v, first = (steps[..., None] * x).to(x.dtype), None if initial_state is None else initial_state.mT
    result = recurrence(C, B, v, steps * A, None, first, cu_seqlens, 1.0, output_final_state)
    y, last = (result[0], result[1].mT) if output_final_state else (result, None)
    return finish(y if D is None else torch.addcmul(y, D[:, None], x), x, last, output_final_state)
