"""A norm or a gated product and the linear layer after it. The layer's input is computed again, not kept."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from popcorn.plugin import dense
from popcorn_fla._backend import FLA
from popcorn_fla._launch import Function, Needs, Tensors, launcher, product_dtype
from popcorn_fla._norms import GROUP_LIMITS, NORM_LIMITS, rows

_BIT_LINEAR_EPS = 1e-6


def _projected(forward: Function, backward: Function, prepare: Function = lambda weight: weight) -> Function:
    """Returns run(weight, bias, *inputs), where the first input has the leading axes.

    forward(*inputs) returns the layer's input and the residuals.
    backward(grad, residuals, *constants) returns that input again, and a gradient for each leading input.
    prepare(weight) is the matrix to multiply by. Gradients pass through it unchanged.
    """

    def forward_pass(needs: Needs, weight: Tensor, bias: Tensor | None, dtype: Any, x: Tensor, *others: Any) -> Any:
        h, residuals = forward(x, *others)
        matrix = prepare(weight).to(dtype)
        y = F.linear(h.view(x.shape).to(dtype), matrix, bias if bias is None else bias.to(dtype))
        return y.to(x.dtype), (matrix, *residuals)

    def backward_pass(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
        matrix, *residuals = saved
        dy = rows(grads[0]).to(matrix.dtype)
        dh = dense((dy @ matrix).to(grads[0].dtype)).view(*grads[0].shape[:-1], matrix.shape[1])
        h, found = backward(dh, residuals, *constants[3:])
        dweight = dy.T @ h.view(len(dy), -1).to(dy.dtype) if needs[0] else None
        return dweight, dy.sum(0) if needs[1] else None, None, *found

    launch = launcher(forward_pass, backward_pass)
    return lambda weight, bias, x, *others: launch(weight, bias, product_dtype(x), x, *others)


def _norm_fwd(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool, groups: int) -> Any:
    from fla.modules.norm.layernorm import layer_norm_fwd

    pieces = x.view(-1, x.shape[-1] // groups)
    h, mean, rstd, _ = layer_norm_fwd(pieces, weight, bias, eps, is_rms_norm=rms, num_groups=groups)
    return h, (pieces, weight, bias, mean, rstd)


def _norm_bwd(dh: Tensor, saved: Tensors, *constants: Any) -> Any:
    from fla.modules.norm.layernorm import layer_norm_bwd

    *_, rms, groups = constants
    dx, dweight, dbias, _, h = layer_norm_bwd(
        dh.view(saved[0].shape), *saved, is_rms_norm=rms, recompute_output=True, num_groups=groups
    )
    return h, (dx.view(dh.shape), dweight, dbias)


def _gated_fwd(x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool) -> Any:
    from fla.modules.norm.fused_norm_gate import layer_norm_gated_fwd

    x, g = rows(x), rows(g)
    h, mean, rstd, _ = layer_norm_gated_fwd(x, g, weight, bias, "swish", eps, is_rms_norm=rms)
    return h, (x, g, weight, bias, mean, rstd)


def _gated_bwd(dh: Tensor, saved: Tensors, *constants: Any) -> Any:
    from fla.modules.norm.fused_norm_gate import layer_norm_gated_bwd

    (*inputs, mean, rstd), (*_, eps, rms) = saved, constants
    dx, dg, dweight, dbias, _, h = layer_norm_gated_bwd(
        rows(dh), *inputs, "swish", eps, mean, rstd, is_rms_norm=rms, recompute_output=True
    )
    return h, (dx.view(dh.shape), dg.view(dh.shape), dweight, dbias)


def _quantized_fwd(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool) -> Any:
    from fla.modules.norm.layernorm_quant import layer_norm_quant_fwd

    h, mean, rstd, x = layer_norm_quant_fwd(rows(x), weight, bias, eps, is_rms_norm=rms)
    return h, (x, weight, bias, mean, rstd)


def _quantized_bwd(dh: Tensor, saved: Tensors, *constants: Any) -> Any:
    from fla.modules.norm.layernorm_quant import layer_norm_quant_bwd

    dx, dweight, dbias, _, h = layer_norm_quant_bwd(rows(dh), *saved, is_rms_norm=constants[-1], recompute_output=True)
    return h, (dx.view(dh.shape), dweight, dbias)


def _ternary(weight: Tensor) -> Tensor:
    from fla.modules.norm.layernorm_quant import weight_quant

    return weight_quant(weight.float())  # in 16 bits, entries near the threshold would take the other level


def _swiglu_fwd(x: Tensor, y: Tensor) -> Any:
    from fla.modules.activations.ops import swiglu_fwd

    return swiglu_fwd(x, y), (x, y)


def _swiglu_bwd(dh: Tensor, saved: Tensors, *_: Any) -> Any:
    from fla.modules.activations.ops import swiglu_fwdbwd

    dx, dy, h = swiglu_fwdbwd(*saved, dh, use_weight=True)
    return h, (dx, dy)


_norm = _projected(_norm_fwd, _norm_bwd)
_gated = _projected(_gated_fwd, _gated_bwd)
_quantized = _projected(_quantized_fwd, _quantized_bwd, _ternary)
_swiglu = _projected(_swiglu_fwd, _swiglu_bwd)


def _norm_linear(run: Function, *options: Any) -> Function:
    def norm_linear(
        x: Tensor,
        norm_weight: Tensor,
        norm_bias: Tensor | None,
        linear_weight: Tensor,
        linear_bias: Tensor | None,
        eps: float,
    ) -> Tensor:
        return run(linear_weight, linear_bias, x, norm_weight, norm_bias, float(eps), *options)

    return norm_linear


def _norm_swish_linear(rms: bool) -> Function:
    def norm_swish_linear(
        x: Tensor,
        g: Tensor,
        norm_weight: Tensor,
        norm_bias: Tensor | None,
        linear_weight: Tensor,
        linear_bias: Tensor | None,
        eps: float,
    ) -> Tensor:
        return _gated(linear_weight, linear_bias, x, g, norm_weight, norm_bias, float(eps), rms)

    return norm_swish_linear


for _kind, _rms in (("rms", True), ("layer", False)):
    FLA.add(f"{_kind}_norm_linear", _norm_linear(_norm, _rms, 1), *NORM_LIMITS)
    FLA.add(f"{_kind}_norm_linear_quant", _norm_linear(_quantized, _rms), *NORM_LIMITS)
    FLA.add(f"{_kind}_norm_swish_linear", _norm_swish_linear(_rms), *NORM_LIMITS)


@FLA.implements("group_norm_linear", *GROUP_LIMITS)
def group_norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    num_groups: int,
    eps: float,
) -> Tensor:
    return _norm(linear_weight, linear_bias, x, norm_weight, norm_bias, float(eps), False, num_groups)


@FLA.implements("bit_linear", *NORM_LIMITS)
def bit_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm_weight: Tensor | None, norm_bias: Tensor | None
) -> Tensor:
    return _quantized(weight, bias, x, norm_weight, norm_bias, _BIT_LINEAR_EPS, True)


@FLA.implements("swiglu_linear")
def swiglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _swiglu(weight, bias, x, y)


@FLA.implements("swiglu_mlp")
def swiglu_mlp(x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
    gate, up = (F.linear(x, weight.to(x.dtype)) for weight in (gate_weight, up_weight))
    return _swiglu(down_weight, None, gate, up).float()
