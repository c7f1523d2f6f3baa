"""The forward and backward pass of `path_attn`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn.impls._layout import Needs, Tensors, dense_if_given
from popcorn.impls.triton.attention.scalar_gates import gate_gradient, running_sums
from popcorn.impls.triton.attention.tiles import count_tiles, full_side, padded
from popcorn.impls.triton.reflections.attention import forward_kernel, key_kernel, query_kernel
from popcorn.impls.triton.reflections.chunks import amounts_kernel, carry_kernel, gradients_kernel
from popcorn.impls.triton.reflections.tree import join_kernel, split_kernel
from popcorn.plugin import dense, differentiable

# Stages and a cap on registers for the forward, query and key kernels, as timed on an H100.
_NARROW, _WIDE, _FLOAT32 = [(3, 128), (3, 168), (3, 168)], [(3, None), (2, None), (2, None)], [(2, None)] * 3


class _Sizes(NamedTuple):
    kv_lanes: int
    lanes: int
    chunks: int
    levels: int
    chunk: int
    width: int
    side: int  # of the tiles that Δ is cut into
    lengths: tuple[int, int]
    model: tuple[int, ...]
    settings: Sequence[tuple[int, int | None]]

    def tiles(self, level: int) -> int:
        return self.kv_lanes * (self.chunks >> level) * (self.width // self.side) ** 2


def _sizes_of(q: Tensor, k: Tensor) -> _Sizes:
    (batch, seq, q_heads, dim), heads = q.shape, k.shape[2]
    width = max(padded(dim), 64 if q.element_size() == 2 else 16)
    chunk = full_side(width, q.element_size())
    chunks = count_tiles(seq, chunk)
    levels, side = max(chunks - 1, 0).bit_length(), min(width, 128 // q.element_size())
    model = heads, q_heads // heads, dim, chunk, width
    settings = _FLOAT32 if q.element_size() == 4 else _NARROW if width == 64 else _WIDE
    return _Sizes(batch * heads, batch * q_heads, chunks, levels, chunk, width, side, (seq, levels), model, settings)


def _fwd(needs: Needs, *arguments: Any) -> tuple[Tensor, Tensors]:
    given: Tensors = tuple(map(dense_if_given, arguments[:-1]))
    q, k, v, w, beta, g = given
    kv_lanes, lanes, chunks, levels, chunk, width, side, lengths, model, settings = sizes = _sizes_of(q, k)
    scale = float(default_scale(arguments[-1], q))
    amounts = [k.new_empty((kv_lanes, chunks, chunk, n)) for n in (width, chunk, chunk, width)]
    normals, _, of_keys, of_earlier = amounts
    tree = k.new_empty((kv_lanes, 2 << levels, width, width))
    amounts_kernel(kv_lanes * chunks, 4, (k, w, beta, *amounts, tree), lengths, (), model)
    for level in range(1, levels - 1):
        join_kernel(sizes.tiles(level), 4, (tree,), (level, chunks, levels), (), (width, side))

    queries = q.new_empty((lanes, levels, chunks // 2, chunk, width))
    keys = k.new_empty((kv_lanes, levels, (1 << levels) // 2, chunk, width))
    scores, sums, gates = q.new_empty((lanes, chunks, chunk, chunk), dtype=torch.float32), None, None
    if g is not None:
        sums, gates = running_sums(q, k, g, scale, chunk)[0], scores.new_empty((lanes, levels, chunks, chunk))
    tensors = q, k, normals, sums, of_keys, of_earlier, tree, scores, gates, queries, keys
    carry_kernel((kv_lanes + lanes) * chunks, 4, tensors, lengths, (), model)
    out, lse, attended = (
        torch.empty_like(q),
        scores.new_empty((lanes, chunks, chunk)),
        (queries, keys, v, scores, gates),
    )
    forward_kernel(lanes * chunks, 4, (*attended, out, lse), lengths, (scale,), model, *settings[0])
    return out, (q, k, w, beta, g, *amounts, out, *attended, tree, lse)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    q, k, w, beta, g, normals, inverses, of_keys, of_earlier, out, queries, keys, v, _, _, tree, lse = saved
    kv_lanes, lanes, chunks, levels, chunk, width, side, lengths, model, settings = sizes = _sizes_of(q, k)
    scale, group = float(default_scale(constants[-1], q)), model[1]
    d_sums = None if g is None else lse.new_empty((lanes, q.shape[1]))
    shared = *saved[10:], dense(grads[0]), torch.empty_like(lse), d_sums
    dq, dk, dw, d_beta, d_queries, d_tree, d_ends, d_values = map(
        torch.empty_like, (q, k, w, beta, queries, tree, q, q)
    )
    local = [q.new_empty((lanes, chunks, chunk, n)) for n in (chunk, chunk, width)]
    tensors: Tensors = *shared, d_queries, out, k, normals, of_keys, of_earlier, *local, dq
    query_kernel(lanes * chunks, 4, tensors, lengths, (scale,), model, *settings[1])
    d_keys = k.new_empty((lanes, *keys.shape[1:]))
    key_kernel(lanes * chunks, 4, (*shared, d_keys, d_ends, d_values), lengths, (scale,), model, *settings[2])
    for level in reversed(range(levels - 1)):
        tensors, constants = (tree, queries, keys, d_queries, d_keys, d_tree), (group, chunk, width, side)
        split_kernel(sizes.tiles(level), 4, tensors, (level, chunks, levels), (), constants)
    dv = d_values if group == 1 else torch.empty_like(v)
    tensors = q, k, beta, normals, inverses, of_keys, of_earlier, *local, d_ends, d_values, d_tree
    gradients_kernel(kv_lanes * chunks, 4, (*tensors, dk, dv, dw, d_beta), lengths, (), model)
    return dq, dk, dv, dw, d_beta, None if d_sums is None else gate_gradient(g, d_sums)


_apply = differentiable(_fwd, _bwd)


def path_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    g: Tensor | None = None,
    softmax_scale: float | None = None,
) -> Tensor:
    return _apply(q, k, v, w, beta, g, softmax_scale)
