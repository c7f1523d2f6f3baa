# mypy: allow-untyped-defs, allow-incomplete-defs
"""A stable counting sort of slots by expert. Slot t · top_k + k is the k-th choice of token t."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import block_for

# The places of slots that have no row.
UNROUTED, INVALID = tl.constexpr(-1), tl.constexpr(-2)

_FEW_SLOTS, _OWN = 2048, 8
_TILE = 8192  # comparisons of a slot with an expert that a program makes at once
_MOST_CHUNKS = 128  # kept small, as every chunk reads the counts of all chunks


@triton.jit
def _experts_of(Indices, slot, end, experts):
    index = tl.load(Indices + slot, slot < end, experts)
    return tl.where((index < 0) | (index > experts), INVALID, tl.where(index == experts, UNROUTED, index)).to(tl.int32)


@Launcher
@triton.jit(do_not_specialize=["slots", "experts"])
def _rank_kernel(Indices, Offsets, Slots, Places, slots, experts, OWN: tl.constexpr, BLOCK: tl.constexpr):
    """Sorts a few slots in one launch. Item i counts the slots that come before slot i, and those before expert i."""
    item = tl.program_id(0) * OWN + tl.arange(0, OWN)
    own = _experts_of(Indices, item, slots, experts)
    ahead, below = tl.zeros((OWN, BLOCK), tl.int32), tl.zeros((OWN, BLOCK), tl.int32)
    for first in range(0, slots, BLOCK):
        slot = first + tl.arange(0, BLOCK)[None, :]
        other = _experts_of(Indices, slot, slots, experts)
        ahead += (other >= 0) & (other < own[:, None] + (slot < item[:, None]))
        below += (other >= 0) & (other < item[:, None])
    place = tl.sum(ahead, 1)
    tl.store(Offsets + item, tl.sum(below, 1), item <= experts)
    tl.store(Slots + place, item, own >= 0)
    tl.store(Places + item, tl.where(own >= 0, place, own), item < slots)


@Launcher
@triton.jit(do_not_specialize=["slots", "chunk", "experts"])
def _count_kernel(Indices, Counts, slots, chunk, experts, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    expert, start = tl.arange(0, EXPERTS), tl.program_id(0) * chunk
    end = tl.minimum(start + chunk, slots)
    counts = tl.zeros((BLOCK, EXPERTS), tl.int32)
    for first in range(start, end, BLOCK):
        counts += _experts_of(Indices, first + tl.arange(0, BLOCK), end, experts)[:, None] == expert[None, :]
    tl.store(Counts + tl.program_id(0) * EXPERTS + expert, tl.sum(counts, 0))


@Launcher
@triton.jit(do_not_specialize=["slots", "chunk", "experts"])
def _place_kernel(
    Indices, Counts, Offsets, Slots, Places, slots, chunk, experts, EXPERTS: tl.constexpr, BLOCK: tl.constexpr
):
    expert, start = tl.arange(0, EXPERTS), tl.program_id(0) * chunk
    end = tl.minimum(start + chunk, slots)
    earlier, sizes = tl.zeros((EXPERTS,), tl.int32), tl.zeros((EXPERTS,), tl.int32)
    for first in range(0, tl.num_programs(0), BLOCK):
        other = first + tl.arange(0, BLOCK)[:, None]
        counts = tl.load(Counts + other * EXPERTS + expert[None, :], other < tl.num_programs(0), 0)
        earlier += tl.sum(tl.where(other < tl.program_id(0), counts, 0), 0)
        sizes += tl.sum(counts, 0)
    ends = tl.cumsum(sizes)
    if tl.program_id(0) == 0:
        tl.store(Offsets, 0)
        tl.store(Offsets + 1 + expert, ends, expert < experts)
    free = ends - sizes + earlier
    for first in range(start, end, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        index = _experts_of(Indices, slot, end, experts)
        matches = (index[:, None] == expert[None, :]).to(tl.int32)
        place = tl.sum(matches * (free[None, :] + tl.cumsum(matches, 0) - 1), 1)
        tl.store(Slots + place, slot, index >= 0)
        tl.store(Places + slot, tl.where(index >= 0, place, index), slot < end)
        free += tl.sum(matches, 0)


def sort_slots(indices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each expert's rows start and end, the slot of each row, and the row of each slot."""
    count = indices.numel()
    offsets = indices.new_empty(experts + 1, dtype=torch.int32)
    slots, places = indices.new_empty(count, dtype=torch.int32), indices.new_empty(indices.shape, dtype=torch.int32)
    if count <= _FEW_SLOTS:
        programs = -(-max(count, experts + 1) // _OWN)
        _rank_kernel(programs, 4, (indices, offsets, slots, places), (count, experts), (), (_OWN, 512))
        return offsets, slots, places
    width = max(32, block_for(experts))
    block = max(1, _TILE // width)
    chunk = block * -(-count // (block * _MOST_CHUNKS))
    chunks, integers = -(-count // chunk), (count, chunk, experts)
    counts = indices.new_empty((chunks, width), dtype=torch.int32)
    _count_kernel(chunks, 8, (indices, counts), integers, (), (width, block))
    _place_kernel(chunks, 8, (indices, counts, offsets, slots, places), integers, (), (width, block))
    return offsets, slots, places
