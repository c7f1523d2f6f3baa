"""The passes of SwiGLU experts: sort the slots, gather into the gated product, project down and combine."""

from typing import NamedTuple

import torch
from torch import Tensor

from popcorn.impls._layout import Tensors
from popcorn.impls.triton.products.activation import shared_gradients
from popcorn.impls.triton.products.gating import gate
from popcorn.impls.triton.products.operands import Weights
from popcorn.impls.triton.products.product import multiply
from popcorn.impls.triton.products.schedule import Groups
from popcorn.impls.triton.products.slots import combine, spread
from popcorn.impls.triton.products.sorting import sort_slots
from popcorn.impls.triton.products.weight_gradient import weight_gradient


class Wanted(NamedTuple):
    x: bool
    gate: bool
    up: bool
    down: bool


def forward(
    x: Tensor, indices: Tensor, shares: Tensor, inward: Weights, down: Weights, keep: bool
) -> tuple[Tensor, Tensors]:
    """The result, and what `backward` needs if `keep`."""
    experts = len(down.first)
    offsets, slots, places = sort_slots(indices, experts)
    groups = Groups(len(slots), experts, offsets)
    h, a, b = gate(x, inward, groups, keep, slots, indices.shape[1])
    rows = multiply(x.new_empty((groups.rows, down.outputs)), h, down, groups)
    return combine(rows, places, shares, x), (places, offsets, a, b)


def backward(
    wanted: Wanted, dy: Tensor, x: Tensor, shares: Tensor, inward: Weights, down: Weights, kept: Tensors
) -> Tensors:
    """The gradients of x, the three weights and the shares."""
    places, offsets, a, b = kept
    groups = Groups(len(a), len(down.first), offsets)
    dx = dgate = dup = ddown = None
    rows = spread(dy, places)
    h = multiply(torch.empty_like(a), rows, down.transposed(), groups)
    da, db, dshares = shared_gradients(h, a, b, places, shares)
    if wanted.down:
        ddown = weight_gradient(torch.empty_like(down.first), h, rows, groups, down.input_first)
    del h
    if wanted.x:
        dx = combine(multiply(rows, da, inward.transposed(), groups, db), places, None, x)
    del rows
    if wanted.gate or wanted.up:
        rows, halves = spread(x, places), (0, 1) if inward.packed else (None, None)
        if wanted.gate:
            dgate = weight_gradient(torch.empty_like(inward.first), rows, da, groups, inward.input_first, halves[0])
        if wanted.up and inward.second is not None:
            dup = dgate if inward.packed and dgate is not None else torch.empty_like(inward.second)
            weight_gradient(dup, rows, db, groups, inward.input_first, halves[1])
    return dx, dgate, dup, ddown, dshares
