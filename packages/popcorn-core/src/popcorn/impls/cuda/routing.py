"""Launches the passes of `routing.cu`, which sort the slots by expert and sum what their rows give."""

from typing import NamedTuple

import torch
from torch import Tensor

from popcorn.impls._layout import empty_rows
from popcorn.impls.cuda.common.kernel import hopper_kernel

_count_kernel = hopper_kernel("routing.cu", "count_slots", "PPiii")
_place_kernel = hopper_kernel("routing.cu", "place_slots", "P" * 7 + "iiii")
_combine_kernel = hopper_kernel("routing.cu", "combine_rows", "PPPPiii")
_spread_kernel = hopper_kernel("routing.cu", "spread_tokens", "PPPiii")
_share_kernel = hopper_kernel("routing.cu", "share_gradient", "P" * 6 + "iiii")
_bias_kernel = hopper_kernel("routing.cu", "bias_gradient", "PPPPPi")

_SORTERS, _THREADS = 1024, 256
_LEAST_CHUNK, _MOST_CHUNKS = 2048, 64  # every chunk reads the counts of all chunks


class Routing(NamedTuple):
    offsets: Tensor  # as `Groups` has them
    sources: Tensor
    places: Tensor  # [tokens, top_k]
    shares: Tensor | None  # of each row, in float32


def sort_slots(indices: Tensor, shares: Tensor, experts: int, with_shares: bool) -> Routing:
    device, slots = indices.get_device(), indices.numel()
    chunk = _LEAST_CHUNK * -(-slots // (_LEAST_CHUNK * _MOST_CHUNKS))
    chunks, counts = -(-slots // chunk), None
    if chunks > 1:
        counts = indices.new_empty((chunks, experts), dtype=torch.int32)
        count = _count_kernel(device, (indices.dtype,), _SORTERS, 4 * _SORTERS)
        count(chunks, (counts, indices), (slots, chunk, experts))
    offsets, sources, places = (indices.new_empty(n, dtype=torch.int32) for n in (experts + 2, slots, indices.shape))
    row_shares = shares.new_empty(slots, dtype=torch.float32) if with_shares else None
    place = _place_kernel(device, (indices.dtype, shares.dtype), _SORTERS, 128 * (experts + 1), early=chunks > 1)
    tensors = offsets, places, sources, row_shares, counts, indices, shares
    place(chunks, tensors, (slots, chunk, experts, indices.shape[1]))
    return Routing(offsets, sources, places, row_shares)


def combine(rows: Tensor, places: Tensor, shares: Tensor | None = None) -> Tensor:
    """The sum of each token's rows, weighted if there are shares."""
    (tokens, top_k), packs = places.shape, rows.shape[-1] // 8
    out, variant = rows.new_empty((tokens, 8 * packs)), (rows.dtype, None if shares is None else shares.dtype)
    launch = _combine_kernel(rows.get_device(), variant, _THREADS, early=True)
    launch(-(-tokens * packs // _THREADS), (out, rows, places, shares), (tokens * packs, packs, top_k))
    return out


def spread(x: Tensor, places: Tensor) -> Tensor:
    """A copy of each token in each of its rows."""
    (tokens, top_k), packs = places.shape, x.shape[1] // 8
    rows, launch = x.new_empty((tokens * top_k, 1, 8 * packs)), _spread_kernel(x.get_device(), (), _THREADS, early=True)
    launch(-(-tokens * packs // _THREADS), (rows, x, places), (tokens * packs, packs, top_k))
    return rows


def share_gradient(
    shares: Tensor, terms: Tensor, places: Tensor, indices: Tensor | None, dy: Tensor, bias: Tensor | None
) -> Tensor:
    """`indices` come with the down projection's `bias`."""
    out, slots, lanes = empty_rows(shares), places.numel(), 4 if indices is None else 32
    variant = dy.dtype, None if indices is None else indices.dtype, shares.dtype, lanes
    launch = _share_kernel(dy.get_device(), variant, _THREADS, early=True)
    scalars = slots, terms.shape[1], dy.shape[1] // 8, places.shape[1]
    launch(-(-slots * lanes // _THREADS), (out, terms, places, indices, dy, bias), scalars)
    return out


def bias_gradient(bias: Tensor, x: Tensor, routing: Routing) -> Tensor:
    """The sum of each expert's rows. If x is [tokens, width], they are gathered from it and weighted."""
    (experts, width), out = bias.shape, empty_rows(bias)
    tensors = out, x, routing.offsets, routing.sources if x.ndim == 2 else None, routing.shares
    launch = _bias_kernel(x.get_device(), (x.dtype, bias.dtype), _THREADS, 32 * _THREADS)
    launch(experts * -(-width // 64), tensors, (width // 8,))
    return out
