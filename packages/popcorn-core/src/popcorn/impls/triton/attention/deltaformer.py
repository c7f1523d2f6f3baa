"""`deltaformer` in Triton: each triangular solve is one launch, however long the sequence."""

from typing import Any

import torch
from torch import Tensor

from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors
from popcorn.impls.triton.attention.delta_backward import delta_key_kernel, delta_query_kernel, solve_backward_kernel
from popcorn.impls.triton.attention.delta_forward import prepare_kernel, solve_kernel
from popcorn.impls.triton.attention.tiles import Tiling, count_tiles, full_side, padded, query_tilings
from popcorn.plugin import dense, differentiable


@tunable
def _chain_settings(width: int, itemsize: int, backward: bool) -> list[tuple[int, int]]:
    """Pipeline stages, and lanes that advance together. More lanes hide a chain's waits; fewer keep keys in L2."""
    return [(2, 32), (3, 32), (2, 16), (2, 64)] if full_side(width, itemsize) == 64 else [(1, 32)]


@tunable
def _tiling(width: int, itemsize: int, keys: bool) -> list[Tiling]:
    return query_tilings(width, itemsize)


def _chunking(q: Tensor) -> tuple[int, tuple[int, int], tuple[float], tuple[int, int, int, int]]:
    """The programs, sizes, scale and constants of the kernels that take one chunk each."""
    batch, seq, heads, dim = q.shape
    chunk = full_side(padded(dim), q.element_size())
    return batch * heads * count_tiles(seq, chunk), (seq, batch * heads), (dim**-0.5,), (heads, dim, padded(dim), chunk)


def _fwd(needs: Needs, q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None) -> tuple[Tensor, Tensors]:
    q, k, v, beta = dense(q), dense(k), dense(v), beta if beta is None else dense(beta)
    programs, sizes, scale, constants = _chunking(q)
    (seq, lanes), (*_, width, chunk) = sizes, constants
    lse, odds = (q.new_empty((lanes, seq), dtype=torch.float32) for _ in range(2))
    inverses, progress = q.new_empty((lanes, seq, chunk)), q.new_empty(lanes + 1, dtype=torch.int32)
    u, m, y = torch.empty_like(q), torch.empty_like(q) if any(needs) else None, torch.empty_like(q)
    stages, together = _chain_settings(q.get_device(), width, q.element_size(), False)
    prepared = beta, lse, odds, inverses, progress
    prepare_kernel(programs, 4, (q, k, *prepared), sizes, scale, (*constants, chunk.bit_length() - 1), stages)
    solve_kernel(programs, 4, (q, k, v, *prepared, u, m, y), (*sizes, together), scale, constants, stages)
    return y, (q, k, u, m, beta, lse, odds, inverses)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *_: Any) -> Tensors:
    (q, k, u, m, beta, lse, odds, inverses), dy = saved, dense(grads[0])
    programs, sizes, scale, constants = _chunking(q)
    (seq, lanes), (heads, dim, width, chunk) = sizes, constants
    dodds, terms = torch.empty_like(lse), lse.new_empty((lanes, seq, 2))
    dm, dv, dbeta = torch.empty_like(q), torch.empty_like(q), beta if beta is None else torch.empty_like(beta)
    stages, together = _chain_settings(q.get_device(), width, q.element_size(), True)
    shared, progress = (q, k, u, dodds, dm, terms), q.new_zeros(lanes + 1, dtype=torch.int32)
    tensors = *shared, m, beta, lse, odds, inverses, progress, dy, dv, dbeta
    # With narrower 16-bit tiles, the ptxas of Triton 3.6 builds one product's descriptor from the wrong register.
    safe_width = max(width, 64) if q.element_size() == 2 else width
    solve_backward_kernel(programs, 4, tensors, (*sizes, together), scale, (heads, dim, safe_width, chunk), stages)

    def gradient(keys: bool) -> Tensor:
        kernel, found = delta_key_kernel if keys else delta_query_kernel, torch.empty_like(q)
        rows, step, warps, stages = _tiling(q.get_device(), width, q.element_size(), keys)
        constants = heads, dim, width, rows, step
        kernel(lanes * count_tiles(seq, rows), warps, (*shared, found), sizes, scale, constants, stages)
        return found

    dq, dk = gradient(keys=False) if needs[0] else None, gradient(keys=True) if needs[1] else None
    return dq, dk, dv if needs[2] else None, dbeta if needs[3] else None


_apply = differentiable(_fwd, _bwd)


def deltaformer(q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None = None) -> Tensor:
    return _apply(q, k, v, beta)
