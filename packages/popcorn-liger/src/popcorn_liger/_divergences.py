"""Divergences between two given distributions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import dense, differentiable
from popcorn_liger._backend import LIGER, PROGRAM_FOR_EACH_TOKEN
from popcorn_liger._tensors import Context, scratch


def _kl_fwd(needs: Sequence[bool], x: Tensor, target: Tensor, reduction: str, log_target: bool, eps: float) -> Any:
    from liger_kernel.ops.kl_div import kldiv_forward_triton

    target = dense(target)
    with device_of(x):
        return kldiv_forward_triton(dense(x), target, log_target, reduction, eps).to(x.dtype), (target,)


def _kl_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    from liger_kernel.ops.kl_div import LigerKLDivLossFunction

    *_, reduction, log_target, _ = constants
    context = Context(saved_tensors=saved, input_dtype=saved[0].dtype, reduction=reduction, log_target=log_target)
    return LigerKLDivLossFunction.backward(context, grads[0])[:1]


_kl = differentiable(_kl_fwd, _kl_bwd)


@LIGER.implements("kl_div", PROGRAM_FOR_EACH_TOKEN)
def kl_div(x: Tensor, target: Tensor, reduction: str, log_target: bool, eps: float) -> Tensor:
    return _kl(x, target.detach(), reduction, log_target, positive_floor(eps))


def positive_floor(eps: float) -> float:
    """With no floor under the target, the kernels make NaN of 0 · ln 0. This is float32's least normal number."""
    return max(float(eps), 2.0**-126)


def scale_saved(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    """The backward of a kernel that finds its gradient in the forward. Liger's own would wait for the device."""
    return (saved[0] * grads[0],)


def _jsd_fwd(needs: Sequence[bool], log_p: Tensor, log_q: Tensor, beta: float) -> Any:
    # `jsd_forward` goes through Liger's dispatcher, which imports the CuTe DSL and prefers it.
    from liger_kernel.ops.backends._triton.jsd import jsd_loss_and_grad_triton

    with device_of(log_p):
        terms, grad = jsd_loss_and_grad_triton(scratch(log_p), dense(log_q), None, beta, -100, len(log_p))
    return terms.sum().to(log_p.dtype), (grad,)


_jsd = differentiable(_jsd_fwd, scale_saved)


@LIGER.implements("jsd", PROGRAM_FOR_EACH_TOKEN)
def jsd(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    return _jsd(log_p, log_q.detach(), float(beta))


def _tvd_fwd(needs: Sequence[bool], p: Tensor, q: Tensor, reduction: str) -> Any:
    from liger_kernel.ops.tvd import tv_distance_forward_triton

    with device_of(p):
        loss, grad = tv_distance_forward_triton(dense(p), dense(q), None, reduction, -100, has_label=False)
    return loss.to(p.dtype) if reduction == "none" else loss, (grad,)


_tvd = differentiable(_tvd_fwd, scale_saved)


@LIGER.implements("tvd", PROGRAM_FOR_EACH_TOKEN)
def tvd(p: Tensor, q: Tensor, reduction: str) -> Tensor:
    if reduction in ("none", "sum"):
        return _tvd(p, q.detach(), reduction)
    # Divide here, not in Liger: its divided float16 gradient would underflow before a loss scale is applied.
    return _tvd(p, q.detach(), "sum") / (len(p) if reduction == "batchmean" else p.numel())
