"""Cross-entropies. Liger computes their gradients in the forward pass, and scales them in place in the backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.cuda import device_of

from popcorn.plugin import dense, differentiable
from popcorn_liger._backend import LIGER, PROGRAM_FOR_EACH_TOKEN

Options = dict[str, Any]

_BLOCK = 32768  # logits that the kernel reads at a time


def _options(ignore_index: int, smoothing: float, reduction: str, softcap: float | None, z_loss: float) -> Options:
    return {
        "ignore_index": ignore_index,
        "label_smoothing": float(smoothing),
        "reduction": reduction,
        "softcap": None if softcap is None else float(softcap),
        "lse_square_scale": float(z_loss),
        "return_z_loss": False,
    }


def _mean(loss: Tensor, labels: Tensor, ignore_index: int, divided: bool = False) -> Tensor:
    """With no token to count, Liger's mean is 0; the op's is NaN, with a zero gradient."""
    count = (labels != ignore_index).sum()
    return (loss if divided else loss / count.clamp(min=1)).where(count > 0, torch.nan)


def _with_finite_start(logits: Tensor, labels: Tensor) -> Tensor:
    """A copy in which no row's first block is all −∞, which would give NaN.

    Of two leading −∞, the one that isn't the label becomes the lowest finite number. Its probability is
    still 0, and the other keeps a smoothed loss infinite.
    """
    spare, masked = (labels == 0).long()[:, None], logits[:, :2].isneginf().all(1, keepdim=True)
    return logits.scatter(1, spare, logits.gather(1, spare).masked_fill(masked, torch.finfo(logits.dtype).min))


def _loss_fwd(needs: Sequence[bool], logits: Tensor, labels: Tensor, options: Options) -> Any:
    from liger_kernel.ops.cross_entropy import cross_entropy_forward

    given, logits = logits, dense(logits)
    if logits.shape[1] > _BLOCK and logits[:, 0].isneginf().any():  # Liger waits for the device in any case
        logits = _with_finite_start(logits, labels)
    # Liger writes the gradient over any logits that ask for one, whatever the grad mode.
    logits = (logits.clone() if needs[0] and logits is given else logits).detach().requires_grad_(needs[0])
    with device_of(logits):
        loss, *_, grad = cross_entropy_forward(logits, dense(labels), None, **options, loss_dtype=torch.float32)
    return loss, (grad.detach(),)


def _loss_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.cross_entropy import cross_entropy_backward

    increment_version(saved[0])  # so that a second backward raises
    return (cross_entropy_backward(saved[0], grads[0], in_place=True),)


_loss = differentiable(_loss_fwd, _loss_bwd)


@LIGER.implements("cross_entropy", PROGRAM_FOR_EACH_TOKEN)
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    softcap: float | None,
    z_loss: float,
) -> Tensor:
    # Divide outside Liger: its divided float16 gradient would underflow before a loss scale is applied.
    inner = "sum" if reduction == "mean" and logits.dtype == torch.float16 else reduction
    loss = _loss(logits, labels, _options(ignore_index, label_smoothing, inner, softcap, z_loss))
    return _mean(loss, labels, ignore_index, divided=inner == "mean") if reduction == "mean" else loss


def _project(needs: Sequence[bool], inputs: Sequence[Any], options: Options, upstream: Tensor | None = None) -> Any:
    """The loss, and the gradients of x, weight and bias if `needs` asks for any."""
    from liger_kernel.ops.fused_linear_cross_entropy import fused_linear_cross_entropy_forward

    x, weight, bias, labels = inputs
    with device_of(x):
        loss, *_, dx, dweight, dbias = fused_linear_cross_entropy_forward(
            x,
            weight,
            labels,
            bias=bias,
            **options,
            accum_dtype=torch.float32,  # the weight's gradient is a sum over as many as vocab / hidden chunks
            token_grad_output=upstream,
            compute_gradients=any(needs),
            weight_requires_grad=needs[1],
        )
    return loss, (dx, dweight, dbias)


def _linear_fwd(needs: Sequence[bool], *arguments: Any) -> Any:
    *tensors, options = arguments
    inputs = [x if x is None else dense(x) for x in tensors]
    if options["reduction"] == "none":  # the gradients have to wait for each token's upstream gradient
        return _project((False, False), inputs, options)[0], inputs
    return _project(needs, inputs, options)


def _linear_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    from liger_kernel.ops.fused_linear_cross_entropy import fused_linear_cross_entropy_backward

    if (options := constants[-1])["reduction"] == "none":
        return _project(needs, saved, options, grads[0])[1]
    increment_version(saved[0])  # so that a second backward raises
    return fused_linear_cross_entropy_backward(grads[0], *saved)


_linear = differentiable(_linear_fwd, _linear_bwd)


@LIGER.implements("linear_cross_entropy", PROGRAM_FOR_EACH_TOKEN)
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    softcap: float | None,
    z_loss: float,
) -> Tensor:
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    options = _options(ignore_index, label_smoothing, "none" if reduction == "none" else "sum", softcap, z_loss)
    loss = _linear(x.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype), labels, options)
    return _mean(loss, labels, ignore_index) if reduction == "mean" else loss
