"""Mixtures of experts on PyTorch's grouped product. Unlike the references, these never wait for the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn import _compat
from popcorn._ops.activations import swiglu
from popcorn.impls.aten._backend import ATEN, without_autocast
from popcorn.plugin import Rule, dense, differentiable

_ONE_KERNEL = Rule(
    "is one kernel on a GPU only in bfloat16, on sm_90 or sm_100",
    lambda device, dtype, arch: device == "cpu" or (dtype == torch.bfloat16 and arch in ("sm_90", "sm_100")),
)
_EXPERT_SIZES = (
    Rule("needs fewer than 1024 experts", lambda experts: experts < 1024),
    Rule(
        "needs hidden and intermediate divisible by 8", lambda hidden, intermediate: hidden % 8 == intermediate % 8 == 0
    ),
)
_MOE_SLOTS = Rule("needs fewer than 2³¹ slots", lambda tokens, top_k: tokens * top_k < 2**31)


def _rows(x: Tensor) -> Tensor:
    """x with canonical strides. The kernel checks every axis's stride, even if there is a single row."""
    return dense(x).view(-1).view(x.shape)


def _grouped_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, ends: Tensor) -> Any:
    x, weight = _rows(x), _rows(weight.mT).mT if weight.stride(1) == 1 else _rows(weight)
    with without_autocast():
        return _compat.grouped_mm(x, weight, ends), (x, weight, ends)


def _grouped_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    """Replaces PyTorch's backward, which refuses an upstream gradient that is expanded or misaligned."""
    (x, weight, ends), dy = saved, _rows(grads[0])
    with without_autocast():
        dx = _compat.grouped_mm(dy, weight.mT, ends) if needs[0] else None
        if not needs[1]:
            return (dx,)
        return dx, _compat.grouped_mm(dy.T, x, ends).mT if weight.stride(1) == 1 else _compat.grouped_mm(x.T, dy, ends)


_grouped = differentiable(_grouped_fwd, _grouped_bwd)


@ATEN.implements(
    "grouped_matmul",
    _ONE_KERNEL,
    Rule("needs fewer than 1024 groups and 2³¹ tokens", lambda groups, tokens: groups < 1024 and tokens < 2**31),
    Rule("needs inner and cols divisible by 8", lambda inner, cols: inner % 8 == cols % 8 == 0),
)
def grouped_matmul(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    valid = (offsets[0] == 0) & (offsets[-1] == len(x)) & (offsets[:-1] <= offsets[1:])
    _compat.assert_async(valid.all(), f"grouped_matmul: offsets must rise from 0 to tokens = {len(x)} and never fall")
    return _grouped(x, weight.to(x.dtype), offsets[1:].int().contiguous())


def _gather_fwd(needs: Sequence[bool], x: Tensor, sources: Tensor, places: Tensor) -> Any:
    return x.index_select(0, sources), (places,)


def _gather_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    """`places` lists where each row went, so the gradient is a gather too, with no atomics."""
    (places,) = saved
    copies = grads[0].index_select(0, places.flatten())
    return (copies if places.ndim == 1 else copies.unflatten(0, places.shape).sum(1),)


_gather = differentiable(_gather_fwd, _gather_bwd)


def _mix(x: Tensor, indices: Tensor, shares: Tensor, experts: int, run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Σ_k shares_k · expert(x), where `run` is given the rows sorted by expert and where each one's end."""
    chosen, order = indices.flatten().sort(stable=True)
    labels = torch.arange(experts, dtype=chosen.dtype, device=x.device)
    ends = torch.searchsorted(chosen, labels, right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    rows = run(_gather(x, order // indices.shape[1], places.view(indices.shape)), ends)
    slots = _gather(rows, places, order).unflatten(0, indices.shape)
    with without_autocast():
        return (slots * shares.to(x.dtype)[..., None]).sum(1)


@ATEN.implements("moe", _ONE_KERNEL, *_EXPERT_SIZES, _MOE_SLOTS)
def moe(
    x: Tensor, expert_indices: Tensor, routing_weights: Tensor, gate_up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    def run(rows: Tensor, ends: Tensor) -> Tensor:
        a, b = _grouped(rows, gate_up_weight.to(x.dtype).mT, ends).chunk(2, -1)
        return _grouped(swiglu(a, b), down_weight.to(x.dtype).mT, ends)

    # Slots without an expert go to the last one with zero weight, as the kernel leaves rows in no group unwritten.
    experts = len(down_weight)
    indices = expert_indices.clamp(0, experts - 1)
    routed = indices == expert_indices
    valid = routed | (expert_indices == experts)
    _compat.assert_async(valid.all(), f"moe: expert_indices must lie in [0, {experts}]")
    return _mix(x, indices, routing_weights.where(routed, 0), experts, run)


@ATEN.implements(
    "momoe",
    _ONE_KERNEL,
    *_EXPERT_SIZES,
    Rule("needs fewer than 2³¹ slots", lambda batch, seq, top_k: batch * seq * top_k < 2**31),
)
def momoe(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, router_logits: Tensor, top_k: int
) -> Tensor:
    def run(rows: Tensor, ends: Tensor) -> Tensor:
        a, b = (_grouped(rows, weight.to(x.dtype), ends) for weight in (gate_weight, up_weight))
        return _grouped(swiglu(a, b), down_weight.to(x.dtype), ends)

    logits, indices = router_logits.float().flatten(0, 1).topk(top_k)
    return _mix(x.flatten(0, 1), indices, logits.softmax(-1), len(down_weight), run).view(x.shape)
