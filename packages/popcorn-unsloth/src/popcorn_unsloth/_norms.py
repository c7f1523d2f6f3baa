"""Normalizations."""

import torch
from torch import Tensor

from popcorn.plugin import Rule, dense
from popcorn_unsloth._backend import UNSLOTH
from popcorn_unsloth._functions import apply
from popcorn_unsloth._library import unsloth

_LIMITS = (
    Rule("needs hidden of at most 65536", lambda hidden: hidden <= 65536),
    Rule("needs fewer than 2³¹ rows", lambda rows: rows < 2**31),
)


@UNSLOTH.implements(
    "rms_norm",
    *_LIMITS,
    Rule("takes an offset of 0 or 1", lambda offset: offset in (0, 1)),
    Rule(
        "rounds the row to the weight's dtype, so needs that of x or float32",
        lambda dtype, weight: weight in (dtype, torch.float32),
    ),
)
def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return apply(unsloth("rms_layernorm", "Fast_RMS_Layernorm"), x, weight, float(eps), bool(offset), False, False)


@UNSLOTH.implements("add_rms_norm", *_LIMITS, Rule("has no backward", lambda grad: not grad))
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    y, total = (given.clone(memory_format=torch.contiguous_format) for given in (x, residual))  # it works in place
    unsloth("fused_add_rms_layernorm", "fast_add_rms_layernorm_inference")(y, total, dense(weight), float(eps))
    return y, total


@UNSLOTH.implements("layer_norm", *_LIMITS)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float) -> Tensor:
    gain = weight.float() + offset if offset else weight
    return apply(unsloth("layernorm", "Fast_Layernorm"), x, gain, bias, float(eps))
