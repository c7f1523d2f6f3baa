"""Normalizations."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_liger._backend import LIGER, PROGRAM_FOR_EACH_ROW
from popcorn_liger._cute._dsl import CUTE, ROW_IN_SHARED_MEMORY, ROW_OF_VECTORS, import_dsl
from popcorn_liger._norms import _LLAMA
from popcorn_liger._tensors import in_dtypes_of

_LIMITS = (*CUTE, ROW_OF_VECTORS, ROW_IN_SHARED_MEMORY, PROGRAM_FOR_EACH_ROW)
_NARROW_WEIGHT = Rule("takes no float64 weight", lambda weight: weight.itemsize <= 4)


def _gain(weight: Tensor, offset: float) -> Tensor:
    """weight + offset in float32. Liger would add them in the weight's own dtype."""
    return weight.float() + offset if offset else weight


def _rms_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, eps: float) -> Any:
    from liger_kernel.ops.backends._cutedsl.rms_norm import _rms_norm_cutedsl_forward

    with device_of(x):
        y, *saved = _rms_norm_cutedsl_forward(dense(x), dense(weight), eps, 0.0, _LLAMA)
    return y, saved


def _rms_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.backends._cutedsl.rms_norm import _rms_norm_cutedsl_backward

    found = _rms_norm_cutedsl_backward(dense(grads[0]), *saved, in_place=False, casting_mode=_LLAMA)
    return in_dtypes_of(saved[:2], found)


_rms = differentiable(_rms_fwd, _rms_bwd)


@LIGER.implements("rms_norm", *_LIMITS, _NARROW_WEIGHT, form="cute")
def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    import_dsl()
    return _rms(x, _gain(weight, offset), float(eps))


def _add_rms_fwd(needs: Sequence[bool], x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Any:
    from liger_kernel.ops.backends._cutedsl.fused_add_rms_norm import _fused_add_rms_norm_cutedsl_forward

    inputs = dense(x), dense(residual), dense(weight)
    with device_of(x):
        y, total, weight, rstd = _fused_add_rms_norm_cutedsl_forward(*inputs, eps, 0.0, _LLAMA)
    return (y, total), (total.view(-1, len(weight)), weight, rstd)


def _add_rms_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.backends._cutedsl.rms_norm import _rms_norm_cutedsl_backward

    dy, dtotal = map(dense, grads)
    dx, dweight = _rms_norm_cutedsl_backward(dy, *saved, in_place=False, casting_mode=_LLAMA, ds=dtotal)
    return dx, dx, dweight.to(saved[1].dtype)


_add_rms = differentiable(_add_rms_fwd, _add_rms_bwd)


@LIGER.implements(
    "add_rms_norm",
    *_LIMITS,
    _NARROW_WEIGHT,
    Rule("needs hidden of at most 28672 in float32", lambda hidden, dtype: dtype.itemsize == 2 or hidden <= 28672),
    form="cute",
)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    import_dsl()
    return _add_rms(x, residual, _gain(weight, offset), float(eps))


def _layer_fwd(needs: Sequence[bool], x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    from liger_kernel.ops.backends._cutedsl.layer_norm import _layer_norm_cutedsl_forward

    with device_of(x):
        y, *saved = _layer_norm_cutedsl_forward(dense(x), dense(weight), bias if bias is None else dense(bias), eps)
    return y, saved


def _layer_bwd(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *_: Any) -> Any:
    from liger_kernel.ops.backends._cutedsl.layer_norm import _layer_norm_cutedsl_backward

    return in_dtypes_of(saved[:3], _layer_norm_cutedsl_backward(dense(grads[0]), *saved))


_layer = differentiable(_layer_fwd, _layer_bwd)


@LIGER.implements(
    "layer_norm",
    *_LIMITS,
    _NARROW_WEIGHT,
    Rule("takes no float64 bias", lambda bias: bias is None or bias.itemsize <= 4),
    Rule(
        "needs hidden of at most 8192, except for inference in 16 bits",
        lambda hidden, grad, dtype: hidden <= 8192 or (not grad and dtype.itemsize == 2),
    ),
    form="cute",
)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float) -> Tensor:
    import_dsl()
    return _layer(x, _gain(weight, offset), bias, float(eps))
