"""Normalizations times an output gate."""

from typing import Any

from torch import Tensor

from popcorn_fla._backend import FLA
from popcorn_fla._launch import Needs, Tensors, launcher
from popcorn_fla._norms import NORM_LIMITS, gain, rows


def _gated_fwd(
    needs: Needs, x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, activation: str, eps: float, rms: bool
) -> Any:
    from fla.modules.norm.fused_norm_gate import layer_norm_gated_fwd

    y, mean, rstd, _ = layer_norm_gated_fwd(rows(x), rows(g), weight, bias, activation, eps, is_rms_norm=rms)
    return y.view(x.shape), (x, g, weight, bias, mean, rstd)


def _gated_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.modules.norm.fused_norm_gate import layer_norm_gated_bwd

    x, g, weight, bias, mean, rstd = saved
    *_, activation, eps, rms = constants
    dx, dg, dweight, dbias, _ = layer_norm_gated_bwd(
        rows(grads[0]), rows(x), rows(g), weight, bias, activation, eps, mean, rstd, is_rms_norm=rms
    )
    return dx.view(x.shape), dg.view(x.shape), dweight, dbias


_gated = launcher(_gated_fwd, _gated_bwd)


@FLA.implements("rms_norm_gated", *NORM_LIMITS)
def rms_norm_gated(
    x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, activation: str, eps: float, offset: float
) -> Tensor:
    return _gated(x, g, gain(weight, offset), bias, activation, float(eps), True)


@FLA.implements("layer_norm_gated", *NORM_LIMITS)
def layer_norm_gated(
    x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, activation: str, eps: float, offset: float
) -> Tensor:
    return _gated(x, g, gain(weight, offset), bias, activation, float(eps), False)
