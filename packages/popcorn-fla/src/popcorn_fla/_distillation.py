"""Losses against another model's predictions."""

from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import Rule
from popcorn_fla._backend import FLA
from popcorn_fla._borrowing import Context
from popcorn_fla._launch import Needs, Tensors, launcher, product_dtype


def _kl_fwd(needs: Needs, x: Tensor, weight: Tensor, target_x: Tensor, target_weight: Tensor) -> Any:
    from fla.modules.fused_kl_div.ops import fused_kl_div_fwd

    # There are at most eight chunks to add up, and accumulating in float32 makes the product float32 too.
    # Dividing by the number of tokens waits for the backward, where a loss scale keeps float16 from underflowing.
    loss, dx, dweight = fused_kl_div_fwd(
        x, target_x, weight, target_weight, "sum", False, use_dx=needs[0], use_dw=needs[1], defer_grad_scale=True
    )
    return loss, (dx, dweight)


def _kl_bwd(needs: Needs, grads: Tensors, gradients: Tensors, *_: Any) -> Any:
    from fla.modules.fused_kl_div.ops import fused_kl_div_bwd

    return fused_kl_div_bwd(grads[0], *gradients, inplace=False)


_kl = launcher(_kl_fwd, _kl_bwd)


@FLA.implements("linear_kl_div", Rule("needs fewer than 2³¹ tokens", lambda tokens: tokens < 2**31))
def linear_kl_div(x: Tensor, target_x: Tensor, weight: Tensor, target_weight: Tensor) -> Tensor:
    dtype = product_dtype(x)
    return _kl(*(t.to(dtype) for t in (x, weight, target_x.detach(), target_weight.detach()))) / len(x)


def _grpo_fwd(
    needs: Needs, logits: Tensor, ref_logp: Tensor, ids: Tensor, advantages: Tensor, kept: Tensor | None, beta: float
) -> Any:
    from fla.modules.grpo.ops import GrpoLoss

    context = Context()
    losses = GrpoLoss.forward(context, logits, ref_logp, ids, advantages, beta, kept, False, inplace=False)
    return losses, (ref_logp, *context.saved_tensors)


def _grpo_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.modules.grpo.ops import GrpoLoss

    ref_logp, lse, logits, *others = saved
    context = Context(
        saved_tensors=(lse, logits, *others),
        ref_logp=ref_logp,
        input_shape=logits.shape,
        beta=constants[-1],
        inplace=False,
    )
    return GrpoLoss.backward(context, grads[0])[:1]


_grpo = launcher(_grpo_fwd, _grpo_bwd)


@FLA.implements("grpo", Rule("needs fewer than 2³¹ tokens", lambda batch, response: batch * (response + 1) < 2**31))
def grpo(
    logits: Tensor, ref_logp: Tensor, input_ids: Tensor, advantages: Tensor, beta: float, completion_mask: Tensor | None
) -> Tensor:
    kept = completion_mask if completion_mask is None else completion_mask != 0
    # Without a penalty the op doesn't read ref_logp. The kernel would multiply whatever it makes of it by 0.
    reference = ref_logp.detach() if beta else torch.full_like(ref_logp, -1e30, dtype=torch.float32)
    return _grpo(logits, reference, input_ids, advantages.detach(), kept, float(beta))
