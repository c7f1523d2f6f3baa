"""Mixtures of experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, differentiable
from popcorn_liger._backend import ATOMIC_GRADIENT, HALF, LIGER
from popcorn_liger._tensors import Context, check_range

_LIMITS = (
    HALF,
    ATOMIC_GRADIENT,
    Rule(
        "sorts 16-bit keys, so needs fewer than 65535 experts and top_k of at most 1024",
        lambda experts, top_k: experts < 65535 and top_k <= 1024,
    ),
    Rule(
        "has 32-bit offsets within an expert, so needs fewer than 2³¹ elements in each",
        lambda hidden, intermediate: 2 * hidden * intermediate < 2**31,
    ),
)


def _moe_fwd(needs: Sequence[bool], x: Tensor, gate_up: Tensor, down: Tensor, indices: Tensor, shares: Tensor) -> Any:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    context = Context()
    with device_of(x):
        return LigerFusedMoEFunction.forward(context, x, gate_up, down, indices, shares), context.saved_tensors


def _moe_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    x, down, shares, tiles = saved[0], saved[2], saved[4], saved[-1]
    (experts, hidden, intermediate), slots = down.shape, len(shares)
    sizes = {"T": len(x), "K": slots // len(x), "TK": slots, "E": experts, "H": hidden}
    context = Context(saved_tensors=saved, **sizes, intermediate_dim=intermediate, num_m_tiles=len(tiles))
    *others, dshares = LigerFusedMoEFunction.backward(context, grads[0])
    return *others, dshares.to(shares.dtype)


_moe = differentiable(_moe_fwd, _moe_bwd)


@LIGER.implements(
    "moe", *_LIMITS, Rule("needs fewer than 2³⁰ routed rows", lambda tokens, top_k: tokens * top_k < 2**30)
)
def moe(
    x: Tensor, expert_indices: Tensor, routing_weights: Tensor, gate_up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    check_range("moe", "expert_indices", expert_indices, len(down_weight) + 1)
    # Liger would write out of bounds for a slot that has no expert, so that goes to the last one with no share.
    indices = expert_indices.clamp(0, len(down_weight) - 1)
    shares = routing_weights.where(indices == expert_indices, 0)
    return _moe(x, gate_up_weight.to(x.dtype), down_weight.to(x.dtype), indices, shares)


@LIGER.implements(
    "momoe", *_LIMITS, Rule("needs fewer than 2³⁰ routed rows", lambda batch, seq, top_k: batch * seq * top_k < 2**30)
)
def momoe(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, router_logits: Tensor, top_k: int
) -> Tensor:
    logits, indices = router_logits.float().flatten(0, 1).topk(top_k)
    gate_up = torch.cat([gate_weight.to(x.dtype).mT, up_weight.to(x.dtype).mT], 1)
    return _moe(x.flatten(0, 1), gate_up, down_weight.to(x.dtype).mT, indices, logits.softmax(-1)).view(x.shape)
