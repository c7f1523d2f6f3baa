"""`nsa_compression` in Triton."""

from typing import Any

import torch
from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn.impls._layout import Needs, Tensors
from popcorn.impls.triton.attention.branches import Branch, attend, band_gradients, query_gradients
from popcorn.impls.triton.attention.parts import sum_parts
from popcorn.plugin import dense, differentiable


def _fwd(
    needs: Needs, q: Tensor, k: Tensor, v: Tensor, block_size: int, scale: float
) -> tuple[tuple[Tensor, Tensor], Tensors]:
    q, k, v = dense(q), dense(k), dense(v)
    y, natural_lse = q.new_empty((*q.shape[:3], v.shape[3])), q.new_empty(q.shape[:3], dtype=torch.float32)
    lse = attend(Branch(q, k, v, None, scale, block_size), y, natural_lse=natural_lse)
    return (y, natural_lse), (q, k, v, y, lse)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (q, k, v, y, lse), (block_size, scale) = saved, constants[3:]
    branch, dq = Branch(q, k, v, None, scale, block_size), torch.empty_like(q)
    _, terms = query_gradients(branch, y, lse, dense(grads[0]), dq, False, needs[0])
    found = [dq if needs[0] else None]
    if needs[1] or needs[2]:
        for x, parts, needed in zip((k, v), band_gradients(branch, terms), needs[1:3], strict=True):
            found.append(sum_parts(parts, parts.shape[3], torch.empty_like(x), many=True) if needed else None)
    return tuple(found)


_apply = differentiable(_fwd, _bwd)


def nsa_compression(
    q: Tensor, k: Tensor, v: Tensor, block_size: int = 64, softmax_scale: float | None = None
) -> tuple[Tensor, Tensor]:
    return _apply(q, k, v, block_size, float(default_scale(softmax_scale, q)))
