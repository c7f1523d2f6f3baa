"""Two output projections and a divergence. Liger computes the student's gradients in the forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.cuda import device_of

from popcorn.plugin import dense, differentiable, product_dtype
from popcorn_liger._backend import LIGER, PROGRAM_FOR_EACH_TOKEN
from popcorn_liger._divergences import positive_floor
from popcorn_liger._tensors import Context


def _operands(x: Tensor, teacher: Tensor, weight: Tensor, teacher_weight: Tensor) -> list[Tensor]:
    """In Liger's order, and all in one dtype."""
    dtype = product_dtype(x)
    return [operand.to(dtype) for operand in (x, weight, teacher.detach(), teacher_weight.detach())]


def _trained(weight: Tensor, wanted: bool) -> Tensor:
    """The weight, requiring a gradient only if one is `wanted`. Liger goes by that flag and ignores the grad mode."""
    return dense(weight).detach().requires_grad_(wanted)


def _scale_in_place(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.fused_linear_jsd import fused_linear_jsd_backward

    increment_version(saved[0])  # so that a second backward raises
    return fused_linear_jsd_backward(grads[0], *saved)


def _jsd_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, *others: Any) -> Any:
    from liger_kernel.ops.fused_linear_jsd import fused_linear_jsd_forward

    *teacher, beta, temperature = others
    with device_of(x):
        loss, *grads = fused_linear_jsd_forward(
            dense(x), _trained(weight, needs[1]), *teacher, None, beta, -100, False, temperature, torch.float32
        )
    return loss, grads


_jsd = differentiable(_jsd_fwd, _scale_in_place)


@LIGER.implements("linear_jsd", PROGRAM_FOR_EACH_TOKEN)
def linear_jsd(
    student: Tensor, teacher: Tensor, student_weight: Tensor, teacher_weight: Tensor, beta: float, temperature: float
) -> Tensor:
    return _jsd(*_operands(student, teacher, student_weight, teacher_weight), float(beta), float(temperature))


def _chunked_fwd(needs: Sequence[bool], *arguments: Any) -> Any:
    from liger_kernel.chunked_loss.jsd_loss import LigerFusedLinearJSDFunction

    *operands, beta, temperature = arguments
    context, labels = Context(), operands[0].new_zeros(len(operands[0]), dtype=torch.int64)
    loss = LigerFusedLinearJSDFunction.forward(
        context,
        *(operand.detach() for operand in operands),
        labels,
        student_bias=None,
        teacher_bias=None,
        weight_hard_loss=0.0,
        weight_soft_loss=1.0,
        beta=beta,
        temperature=temperature,
        compiled=False,  # compiling is for the caller to choose: it would happen again for each shape
    )
    return loss, context.saved_tensors[:2]


def _chunked_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    return [grad * grads[0] if wanted else None for grad, wanted in zip(saved, needs, strict=False)]


_chunked = differentiable(_chunked_fwd, _chunked_bwd)


@LIGER.implements("linear_jsd", form="chunked")
def chunked_linear_jsd(
    student: Tensor, teacher: Tensor, student_weight: Tensor, teacher_weight: Tensor, beta: float, temperature: float
) -> Tensor:
    return _chunked(*_operands(student, teacher, student_weight, teacher_weight), float(beta), float(temperature))


def _kl_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, teacher: Tensor, teacher_weight: Tensor) -> Any:
    from liger_kernel.ops.fused_linear_kl_div import fused_linear_kl_div_forward

    target = F.linear(teacher, teacher_weight).softmax(-1, dtype=torch.float32)
    with device_of(x):
        loss, *grads = fused_linear_kl_div_forward(
            dense(x),
            _trained(weight, needs[1]),
            target,
            shift_labels=None,
            reduction="batchmean",
            ignore_index=-100,
            has_label=False,
            temperature=1.0,
            eps=positive_floor(0),
            accum_dtype=torch.float32,
        )
    return loss, grads


_kl = differentiable(_kl_fwd, _scale_in_place)


@LIGER.implements("linear_kl_div", PROGRAM_FOR_EACH_TOKEN)
def linear_kl_div(x: Tensor, target_x: Tensor, weight: Tensor, target_weight: Tensor) -> Tensor:
    """Liger fuses only the student's projection, so this holds all of the teacher's probabilities."""
    return _kl(*_operands(x, target_x, weight, target_weight))


@LIGER.implements("linear_kl_div", PROGRAM_FOR_EACH_TOKEN, form="jsd")
def linear_kl_div_as_jsd(x: Tensor, target_x: Tensor, weight: Tensor, target_weight: Tensor) -> Tensor:
    return linear_jsd(x, target_x, weight, target_weight, beta=0.0, temperature=1.0)
