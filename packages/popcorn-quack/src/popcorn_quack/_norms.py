"""Normalizations. One pair of kernels serves them all; QuACK's public functions expose only part of what it takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import device_of

from popcorn.plugin import Rule, dense, differentiable
from popcorn_quack._backend import COUNTED_ROWS, COUNTED_TOKENS, QUACK
from popcorn_quack._library import cute_dtype, quack

_WORDS = Rule("needs rows of a multiple of 4 bytes", lambda hidden, dtype: hidden * dtype.itemsize % 4 == 0)
_WIDTH = Rule("holds a row in shared memory, so needs hidden of at most 131072", lambda hidden: hidden <= 2**17)


def _forward(
    needs: Sequence[bool],
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    offset: float,
    centred: bool,
) -> Any:
    """The parameters are [hidden], or [groups, width] to normalize each group of a row on its own."""
    rows, weight = dense(x).view(-1, *weight.shape), dense(weight)
    y, total = torch.empty_like(rows), None
    if residual is not None:
        residual, total = dense(residual).view_as(rows), torch.empty_like(rows)
    rstd = rows.new_empty(rows.shape[:-1], dtype=torch.float32) if any(needs) else None
    mean = torch.empty_like(rstd) if centred and rstd is not None else None
    bias = bias if bias is None else dense(bias)
    with device_of(x):
        quack("rmsnorm")._rmsnorm_fwd(rows, weight, y, bias, rstd, mean, residual, total, eps, centred, offset)
    if total is None:
        return y.view_as(x), (rows, weight, rstd, mean)
    total = total.view_as(x).detach()
    return (y.view_as(x), total), (total, weight, rstd, mean)


def _backward(needs: Sequence[bool], grads: Sequence[Tensor], saved: Sequence[Tensor], *constants: Any) -> Any:
    x, weight, rstd, mean = saved
    *_, offset, centred = constants
    rows, width = x.view(-1, *weight.shape), weight.shape[-1]
    dy, dtotal = (*(dense(grad).view_as(rows) for grad in grads), None)[:2]
    if weight.data_ptr() % 32:  # beside 16-bit rows, a float32 weight is read eight entries at a time
        weight = weight.clone()
    programs = quack("rmsnorm_config").get_sm_count(width, x.device) * width // weight.numel()
    programs = max(1, min(programs, len(rows)))
    dweight, dbias = (rstd.new_empty(programs, *weight.shape) if wanted else None for wanted in needs[2:4])
    dx, dtype = torch.empty_like(rows), cute_dtype(x.dtype)
    # QuACK's own launcher compiles again for each power of two of rows, which on Hopper gives the same kernel.
    kernel = quack("rmsnorm")._compile_rmsnorm_bwd(
        N=width,
        dtype=dtype,
        dout_dtype=dtype,
        dx_dtype=dtype,
        weight_dtype=cute_dtype(weight.dtype),
        has_db_partial=dbias is not None,
        dres_dtype=None,
        dres_out_dtype=None if dtotal is None else dtype,
        has_dw_partial=dweight is not None,
        per_head=weight.ndim == 2,
        is_layernorm=centred,
        weight_offset=offset,
    )
    kernel(rows, weight, dy, dtotal, rstd, mean, dx, dweight, None, dbias, programs)
    dx = dx.view_as(grads[0])
    return dx, dx if needs[1] else None, *(parts if parts is None else parts.sum(0) for parts in (dweight, dbias))


_norm = differentiable(_forward, _backward)


@QUACK.implements("rms_norm", COUNTED_ROWS, _WORDS, _WIDTH)
def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float) -> Tensor:
    return _norm(x, None, weight, bias, float(eps), float(offset), False)


@QUACK.implements(
    "add_rms_norm",
    COUNTED_ROWS,
    _WORDS,
    _WIDTH,
    Rule(
        "holds both inputs in shared memory, so needs hidden of at most 16384 in float32",
        lambda hidden, dtype: dtype.itemsize == 2 or hidden <= 16384,
    ),
)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    return _norm(x, residual, weight, None, float(eps), float(offset), False)


@QUACK.implements("layer_norm", COUNTED_ROWS, _WORDS, _WIDTH)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float) -> Tensor:
    return _norm(x, None, weight, bias, float(eps), float(offset), True)


@QUACK.implements(
    "group_norm",
    _WIDTH,
    COUNTED_TOKENS,
    Rule("needs at most 65535 groups", lambda num_groups: num_groups <= 65535),
    Rule(
        "needs groups of a multiple of 4 bytes",
        lambda hidden, num_groups, dtype: hidden // num_groups * dtype.itemsize % 4 == 0,
    ),
)
def group_norm(x: Tensor, weight: Tensor, bias: Tensor | None, num_groups: int, eps: float, offset: float) -> Tensor:
    bias = bias if bias is None else bias.reshape(num_groups, -1)
    return _norm(x, None, weight.reshape(num_groups, -1), bias, float(eps), float(offset), True)
