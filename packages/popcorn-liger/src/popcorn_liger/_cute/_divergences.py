"""Divergences between two given distributions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, differentiable
from popcorn_liger._backend import LIGER, PROGRAM_FOR_EACH_TOKEN
from popcorn_liger._cute._dsl import CUTE, LOGITS_OF_VECTORS, import_dsl
from popcorn_liger._divergences import positive_floor, scale_saved
from popcorn_liger._tensors import dense_rows, scratch


def _kl_fwd(needs: Sequence[bool], x: Tensor, target: Tensor, reduction: str, log_target: bool, eps: float) -> Any:
    from liger_kernel.ops.backends._cutedsl.kl_div import _kl_div_cutedsl_forward

    target = dense_rows(target)
    with device_of(x):
        return _kl_div_cutedsl_forward(dense_rows(x), target, log_target, reduction, eps).to(x.dtype), (target,)


def _kl_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    from liger_kernel.ops.backends._cutedsl.kl_div import _kl_div_cutedsl_backward

    *_, reduction, log_target, _ = constants
    return (_kl_div_cutedsl_backward(saved[0], grads[0], log_target, reduction),)


_kl = differentiable(_kl_fwd, _kl_bwd)


@LIGER.implements(
    "kl_div",
    *CUTE,
    LOGITS_OF_VECTORS,
    PROGRAM_FOR_EACH_TOKEN,
    Rule("always reduces", lambda reduction: reduction != "none"),
    Rule(
        "holds a row in shared memory, so needs vocab of at most 32768, or 28672 in float32",
        lambda vocab, dtype: vocab <= (32768 if dtype.itemsize == 2 else 28672),
    ),
    form="cute",
)
def kl_div(x: Tensor, target: Tensor, reduction: str, log_target: bool, eps: float) -> Tensor:
    import_dsl()
    return _kl(x, target.detach(), reduction, log_target, positive_floor(eps))


def _jsd_fwd(needs: Sequence[bool], log_p: Tensor, log_q: Tensor, beta: float) -> Any:
    from liger_kernel.ops.backends._cutedsl.jsd import _jsd_loss_and_grad_cutedsl

    with device_of(log_p):
        terms, grad = _jsd_loss_and_grad_cutedsl(scratch(log_p), dense_rows(log_q), beta, len(log_p))
    return terms.sum().to(log_p.dtype), (grad,)


_jsd = differentiable(_jsd_fwd, scale_saved)


@LIGER.implements("jsd", *CUTE, LOGITS_OF_VECTORS, PROGRAM_FOR_EACH_TOKEN, form="cute")
def jsd(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    import_dsl()
    return _jsd(log_p, log_q.detach(), float(beta))
