"""`ttt`: the layer with a bias."""

from typing import Any

import torch
from torch import Tensor

from popcorn.impls._layout import Needs, Tensors, dense_if_given
from popcorn.impls.triton.fast_weights.passes import backward, forward
from popcorn.impls.triton.fast_weights.spans import sizes_of
from popcorn.plugin import differentiable


def _fwd(needs: Needs, *arguments: Any) -> tuple[Any, Tensors]:
    tensors: Tensors = tuple(map(dense_if_given, arguments[:-3]))
    (q, k, v, w, b, first, eta, offsets), (eps, size, output_final_state) = tensors, arguments[-3:]
    inputs = q, k, v, w, b, eta.float(), offsets, first  # a loop prefetches no single 16-bit numbers
    sizes = sizes_of(q, offsets, size, momentum=False)
    result, saved = forward(sizes, inputs, eps, torch.float32 if output_final_state else None)
    return result, (*saved, eta)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (eps, size, _), d_eta = constants[-3:], torch.empty_like(saved[-1])
    return *backward(sizes_of(saved[0], saved[6], size, momentum=False), saved[:-1], grads, eps, d_eta), d_eta


_apply = differentiable(_fwd, _bwd)


def ttt(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    b: Tensor,
    eta: Tensor,
    eps: float = 1e-6,
    mini_batch_size: int = 16,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    return _apply(q, k, v, w, b, initial_state, eta, cu_seqlens, eps, mini_batch_size, output_final_state)
