"""Cross-entropies."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable, product_dtype
from popcorn_liger._backend import LIGER, PROGRAM_FOR_EACH_TOKEN
from popcorn_liger._cute._dsl import CUTE, LOGITS_OF_VECTORS, import_dsl
from popcorn_liger._losses import Options, _linear, _mean, _options
from popcorn_liger._tensors import check_range, dense_rows, scratch

_LIMITS = (
    *CUTE,
    PROGRAM_FOR_EACH_TOKEN,
    Rule("needs an ignore_index that fits 32 bits", lambda ignore_index: -(2**31) <= ignore_index < 2**31),
)
_HOPPER_PRODUCTS = (
    Rule("is written for Hopper alone", lambda arch: arch == "sm_90"),
    Rule("takes bfloat16", lambda dtype: dtype == torch.bfloat16),
)


def _loss_fwd(needs: Sequence[bool], logits: Tensor, labels: Tensor, options: Options) -> Any:
    # `cross_entropy_forward` would round each token's loss to the dtype of the logits.
    from liger_kernel.ops.cutedsl.ops.cross_entropy import _launch_ce_fwd

    logits = scratch(logits) if needs[0] else dense_rows(logits)  # the kernel writes the gradient over them
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    with device_of(logits):
        _launch_ce_fwd(
            logits,
            dense(labels),
            losses,
            inv_n_loss=1.0,
            ignore_index=options["ignore_index"],
            has_grad=needs[0],
            lse_sq_scale=options["lse_square_scale"],
            softcap=options["softcap"],
            label_smoothing=options["label_smoothing"],
        )
    return losses if options["reduction"] == "none" else losses.sum(), (logits,)


def _loss_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.cutedsl.ops.cross_entropy import _scale_in_place

    grad, upstream = saved[0], grads[0]
    if upstream.ndim:
        return (grad.mul_(upstream[:, None]),)
    increment_version(grad)  # so that a second backward raises
    _scale_in_place(grad, upstream)
    return (grad,)


_loss = differentiable(_loss_fwd, _loss_bwd)


@LIGER.implements("cross_entropy", *_LIMITS, LOGITS_OF_VECTORS, form="cute")
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    softcap: float | None,
    z_loss: float,
) -> Tensor:
    import_dsl()
    options = _options(ignore_index, label_smoothing, reduction, softcap, z_loss)
    check_range("cross_entropy", "labels", labels, logits.shape[1], ignore_index)
    loss = _loss(logits, labels.long(), options)
    return _mean(loss, labels, ignore_index) if reduction == "mean" else loss


@LIGER.implements(
    "linear_cross_entropy",
    *_LIMITS,
    Rule("needs vocab divisible by 8", lambda vocab: vocab % 8 == 0),
    form="cute",
)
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
    """The chunks and products of the Triton form, around the CuTe kernel."""
    import_dsl()
    check_range("linear_cross_entropy", "labels", labels, len(weight), ignore_index)
    dtype, labels = product_dtype(x), labels.long()
    options = _options(ignore_index, label_smoothing, "none" if reduction == "none" else "sum", softcap, z_loss)
    options["ce_impl"] = "nvidia-cutedsl"
    loss = _linear(x.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype), labels, options)
    return _mean(loss, labels, ignore_index) if reduction == "mean" else loss


def _gemm_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int) -> Any:
    from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90 import fused_linear_cross_entropy_forward_sm90

    inputs = dense_rows(x), dense(weight), dense(labels)
    loss, dx, dlogits, padded, *_ = fused_linear_cross_entropy_forward_sm90(*inputs, ignore_index, "sum", defer_dw=True)
    return loss, (dx, dlogits, padded)


def _gemm_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.cutedsl.ops._fused_linear_cross_entropy_backward_sm90 import flce_dw
    from liger_kernel.ops.cutedsl.ops.utils import ensure_cuda_context

    dx, dlogits, padded = saved
    if not needs[1]:
        return (dx * grads[0],)
    ensure_cuda_context()  # this may be the first CUDA call of autograd's thread
    return dx * grads[0], flce_dw(dlogits, padded, output_scale=grads[0])[:, : dx.shape[1]].contiguous()


_gemm = differentiable(_gemm_fwd, _gemm_bwd)


@LIGER.implements(
    "linear_cross_entropy",
    *_LIMITS,
    *_HOPPER_PRODUCTS,
    Rule("always reduces", lambda reduction: reduction != "none"),
    Rule("needs vocab divisible by 256", lambda vocab: vocab % 256 == 0),
    Rule("needs fewer than 2³¹ logits", lambda tokens, vocab: (tokens + 127) * vocab < 2**31),
    form="cute_gemm",
)
def unchunked_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """Liger's own products. It holds all the logits, and compiles again for each shape."""
    import_dsl()
    check_range("linear_cross_entropy", "labels", labels, len(weight), ignore_index)
    padded = labels.long()
    if missing := -len(x) % 128:  # to whole tiles
        x, padded = F.pad(x, (0, 0, 0, missing)), F.pad(padded, (0, missing), value=ignore_index)
    loss = _gemm(x, weight.to(x.dtype), padded, ignore_index)
    return _mean(loss, labels, ignore_index) if reduction == "mean" else loss


def _fused_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, hidden: int) -> Any:
    from liger_kernel.ops.cutedsl.ops.fused_scaled_cross_entropy_sm90 import fused_scaled_cross_entropy_forward

    labels = dense(labels)
    with device_of(x):
        found = fused_scaled_cross_entropy_forward(dense_rows(x), dense(weight), labels, ignore_index=ignore_index)
    losses, _, lse, padded_x, padded_weight, _ = found
    return losses, (padded_x, padded_weight, labels, lse)


def _fused_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    from liger_kernel.ops.cutedsl.ops.fused_scaled_cross_entropy_sm90 import fused_scaled_cross_entropy_backward

    *_, ignore_index, hidden = constants
    return fused_scaled_cross_entropy_backward(grads[0], *saved, 1.0, ignore_index, hidden, accum_dtype=torch.float32)


_fused = differentiable(_fused_fwd, _fused_bwd)


@LIGER.implements("linear_cross_entropy", *_LIMITS, *_HOPPER_PRODUCTS, form="cute_fused")
def fused_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """The logits never leave the chip in the forward, and the backward computes them again."""
    import_dsl()
    losses = _fused(x, weight.to(x.dtype), labels.long(), ignore_index, x.shape[1])
    if reduction == "none":
        return losses
    return _mean(losses.sum(), labels, ignore_index) if reduction == "mean" else losses.sum()
