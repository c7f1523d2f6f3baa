"""SwiGLU MLPs, with the activation and its derivative in the epilogues of the matrix products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_quack._backend import COUNTED_ROWS, HALF, QUACK, aligned
from popcorn_quack._library import quack
from popcorn_quack._matmuls import gemm
from popcorn_quack._rows import matrix


def _forward(
    needs: Sequence[bool], x: Tensor, gate_up: Tensor, down: Tensor, offsets: Tensor | None, out_dtype: torch.dtype
) -> Any:
    """With `offsets`, the weights have a leading axis, and each run of rows meets its own.

    The kernels interleave gate and up channels. `concat_layout` names the operand that holds them as two halves.
    """
    x, gate_up, down = matrix(x), dense(gate_up), dense(down)
    with device_of(x):
        raw, h = quack("gemm_interface").gemm_gated(
            x,
            gate_up.mT,
            activation="swiglu",
            cu_seqlens_m=offsets,
            store_preact=any(needs),
            concat_layout=("B",),
            tuned=False,
        )
        return gemm(h, down.mT, cu_seqlens_m=offsets, out_dtype=out_dtype), (x, gate_up, down, offsets, raw)


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    x, gate_up, down, offsets, raw = saved
    dy = matrix(grads[0].to(x.dtype))
    draw, h = quack("gemm_interface").gemm_dgated(
        dy, down, raw, activation="swiglu", cu_seqlens_m=offsets, dynamic_scheduler=False, tuned=False
    )
    return (
        gemm(draw, gate_up, cu_seqlens_m=offsets, concat_layout=("B",)) if needs[0] else None,
        gemm(draw.mT, x, cu_seqlens_k=offsets, concat_layout=("out",)) if needs[1] else None,
        gemm(dy.mT, h, cu_seqlens_k=offsets) if needs[2] else None,
    )


_mlp = differentiable(_forward, _backward)


@QUACK.implements("swiglu_mlp", HALF, COUNTED_ROWS, *aligned("hidden", "intermediate"))
def swiglu_mlp(x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    gate_up = torch.cat([gate_weight.to(x.dtype), up_weight.to(x.dtype)])
    rows = x.reshape(-1, x.shape[-1])
    return _mlp(rows, gate_up, down_weight.to(x.dtype), None, torch.float32).view(x.shape)


@QUACK.implements(
    "moe",
    HALF,
    Rule("needs fewer than 2³¹ routed rows", lambda tokens, top_k: tokens * top_k < 2**31),
    *aligned("hidden", "intermediate"),
)
def moe(
    x: Tensor, expert_indices: Tensor, routing_weights: Tensor, gate_up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    experts, top_k = len(down_weight), expert_indices.shape[1]
    # A slot without an expert visits the last one and counts for nothing, so no size has to come to the host.
    shares = routing_weights.float().where(expert_indices < experts, 0)
    chosen, order = expert_indices.flatten().clamp(max=experts - 1).sort(stable=True)
    offsets = torch.searchsorted(chosen, torch.arange(experts + 1, dtype=chosen.dtype, device=x.device), out_int32=True)
    rows = _mlp(x[order // top_k], gate_up_weight.to(x.dtype), down_weight.to(x.dtype), offsets, x.dtype)
    slots = torch.empty_like(rows).index_copy_(0, order, rows).view(len(x), top_k, -1)
    return (slots * shares[..., None]).sum(1).to(x.dtype)
