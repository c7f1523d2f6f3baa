"""The ops that are one recurrence with different gates."""

import torch
from torch import Tensor

from popcorn._ops._sequences import Result, finish
from popcorn.impls.triton.recurrences.passes import fixed_gate_recurrence, recurrence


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


def _rank_one(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, a: Tensor, b: Tensor, first: Tensor | None,
    offsets: Tensor | None, scale: float | None, output_final_state: bool,
) -> Result:  # fmt: skip
    """float16 trains in float32. On repeated tokens the two writes cancel, and its gradients would lose bits."""
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, g, a, b, first))
    if not (trains and v.dtype == torch.float16):
        return recurrence(q, k, v, g, None, first, offsets, scale, output_final_state, a, b)
    result = _rank_one(q.float(), k.float(), v.float(), g, a.float(), b.float(), first, offsets, scale, True)
    return finish(result[0], v, result[1], output_final_state)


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
    return _rank_one(q, k, v, None, a, b, initial_state, cu_seqlens, softmax_scale, True)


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
    return _rank_one(r, k, v, w, a, b, initial_state, cu_seqlens, softmax_scale, output_final_state)
