"""Normalizations."""

from typing import Any

from torch import Tensor

from popcorn.plugin import Rule
from popcorn_fla._backend import FLA, PROGRAM_FOR_EACH_ROW, ROW_IN_REGISTERS
from popcorn_fla._launch import Needs, Tensors, launcher

NORM_LIMITS = (ROW_IN_REGISTERS, PROGRAM_FOR_EACH_ROW)


def rows(x: Tensor) -> Tensor:
    return x.view(-1, x.shape[-1])


def _norm_fwd(
    needs: Needs,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    rms: bool,
) -> Any:
    from fla.modules.norm.layernorm import layer_norm_fwd

    added = residual if residual is None else rows(residual)
    y, mean, rstd, total = layer_norm_fwd(rows(x), weight, bias, eps, added, is_rms_norm=rms)
    y = y.view(x.shape)
    return y if residual is None else (y, total.view(x.shape)), (total, weight, bias, mean, rstd)


def _norm_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.modules.norm.layernorm import layer_norm_bwd

    dtotal = rows(grads[1]) if len(grads) > 1 else None
    dx, dweight, dbias, _ = layer_norm_bwd(rows(grads[0]), *saved, dres=dtotal, is_rms_norm=constants[-1])
    dx = dx.view(grads[0].shape)
    return dx, dweight, dbias, dx if needs[3] else None


_norm = launcher(_norm_fwd, _norm_bwd)


def gain(weight: Tensor, offset: float) -> Tensor:
    return weight.float() + offset if offset else weight


@FLA.implements("rms_norm", *NORM_LIMITS)
def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float) -> Tensor:
    return _norm(x, gain(weight, offset), bias, None, float(eps), True)


@FLA.implements("add_rms_norm", *NORM_LIMITS)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    return _norm(x, gain(weight, offset), None, residual, float(eps), True)


@FLA.implements("layer_norm", *NORM_LIMITS)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float) -> Tensor:
    return _norm(x, gain(weight, offset), bias, None, float(eps), False)


GROUP_LIMITS = (
    Rule(
        "needs groups of at most 64 KiB",
        lambda hidden, num_groups, dtype: hidden // num_groups * dtype.itemsize <= 65536,
    ),
    Rule("needs fewer than 2³¹ groups in all", lambda tokens, num_groups: tokens * num_groups < 2**31),
)


def _groups_fwd(needs: Needs, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, groups: int) -> Any:
    from fla.modules.norm.layernorm import layer_norm_fwd

    y, mean, rstd, pieces = layer_norm_fwd(x.view(-1, x.shape[-1] // groups), weight, bias, eps, num_groups=groups)
    return y.view(x.shape), (pieces, weight, bias, mean, rstd)


def _groups_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.modules.norm.layernorm import layer_norm_bwd

    dx, dweight, dbias, _ = layer_norm_bwd(grads[0].view(saved[0].shape), *saved, num_groups=constants[-1])
    return dx.view(grads[0].shape), dweight, dbias


_groups = launcher(_groups_fwd, _groups_bwd)


@FLA.implements("group_norm", *GROUP_LIMITS)
def group_norm(x: Tensor, weight: Tensor, bias: Tensor | None, num_groups: int, eps: float, offset: float) -> Tensor:
    return _groups(x, gain(weight, offset), bias, float(eps), num_groups)


def _l2_fwd(needs: Needs, x: Tensor, eps: float) -> Any:
    from fla.modules.norm.l2norm import l2norm_fwd

    y, rstd = l2norm_fwd(x, eps)
    return y, (y, rstd)


def _l2_bwd(needs: Needs, grads: Tensors, saved: Tensors, _: None, eps: float) -> Any:
    from fla.modules.norm.l2norm import l2norm_bwd

    return (l2norm_bwd(*saved, grads[0], eps),)


_l2 = launcher(_l2_fwd, _l2_bwd)


@FLA.implements("l2_norm", *NORM_LIMITS)
def l2_norm(x: Tensor, eps: float) -> Tensor:
    return _l2(x, float(eps))
