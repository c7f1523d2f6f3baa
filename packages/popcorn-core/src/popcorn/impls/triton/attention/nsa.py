"""`nsa` in Triton, for any number of query heads in a group and any block size."""

from typing import Any

import torch
from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn.impls._layout import Needs, Tensors
from popcorn.impls.triton.attention.branches import (
    Branch,
    Selection,
    attend,
    band_gradients,
    chosen_gradients,
    collect,
    query_gradients,
)
from popcorn.impls.triton.attention.parts import sum_parts
from popcorn.impls.triton.attention.selection import block_means, choose_blocks
from popcorn.plugin import dense, differentiable


def _fwd(
    needs: Needs,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor,
    g_swa: Tensor,
    count: int,
    block_size: int,
    window: int,
    scale: float,
) -> tuple[Tensor, Tensors]:
    q, k, v, y = dense(q), dense(k), dense(v), q.new_empty(q.shape)

    def add(branch: Branch, adds: bool) -> tuple[Tensor | None, Tensor | None, Tensor]:
        out = torch.empty_like(q) if any(needs) else None
        return branch.gate, out, attend(branch, out, y, adds)

    key_means, value_means, remainders = block_means(k, v, block_size)
    compressed = add(Branch(q, key_means, value_means, dense(g_cmp), scale, block_size), False)
    chosen = choose_blocks(q, key_means, remainders, compressed[2], count, block_size, scale)
    recent = add(Branch(q, k, v, dense(g_swa), scale, window=window), True) if window else (None,) * 3
    selected = add(Branch(q, k, v, dense(g_slc), scale, selection=Selection(chosen, count, block_size)), True)
    return y, (q, k, v, key_means, value_means, chosen, *compressed, *selected, *recent)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (q, k, v, key_means, value_means, chosen), (count, block_size, window, scale) = saved[:6], constants[6:]
    g_cmp, cmp_out, cmp_lse, g_slc, slc_out, slc_lse, g_swa, swa_out, swa_lse = saved[6:]
    dy, dq, for_keys = dense(grads[0]), torch.empty_like(q), needs[1] or needs[2]

    branch = Branch(q, key_means, value_means, g_cmp, scale, block_size)
    dg_cmp, terms = query_gradients(branch, cmp_out, cmp_lse, dy, dq, False, needs[0])
    if for_keys:
        of_means = [
            sum_parts(parts, parts.shape[3], torch.empty_like(key_means, dtype=torch.float32), many=True)
            for parts in band_gradients(branch, terms)
        ]

    dg_swa = None
    of_window: Tensors = None, None
    if window:
        branch = Branch(q, k, v, g_swa, scale, window=window)
        dg_swa, terms = query_gradients(branch, swa_out, swa_lse, dy, dq, True, needs[0])
        if for_keys:
            of_window = band_gradients(branch, terms)

    selection = Selection(chosen, count, block_size)
    branch = Branch(q, k, v, g_slc, scale, selection=selection)
    dg_slc, terms = query_gradients(branch, slc_out, slc_lse, dy, dq, True, needs[0])
    dk = dv = None
    if for_keys:
        firsts, of_pieces = chosen_gradients(branch, selection, terms)
        dk, dv = (collect(k, firsts, *parts) for parts in zip(of_pieces, of_means, of_window, strict=True))
    found = dq, dk, dv, dg_cmp, dg_slc, dg_swa
    return tuple(gradient if needed else None for gradient, needed in zip(found, needs, strict=False))


_apply = differentiable(_fwd, _bwd)


def nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor,
    g_swa: Tensor,
    block_count: int = 16,
    block_size: int = 64,
    window_size: int = 0,
    softmax_scale: float | None = None,
) -> Tensor:
    scale = float(default_scale(softmax_scale, q))
    return _apply(q, k, v, g_cmp, g_slc, g_swa, block_count, block_size, window_size, scale)
