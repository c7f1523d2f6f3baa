# mypy: allow-untyped-defs, allow-incomplete-defs
"""Cuts long sequences into pieces that run side by side, where whole ones would leave most of the GPU idle.

A piece maps the state that enters it to M S + B. `carry` finds M and B for all pieces at once, `join` takes the state
through them in turn, and `carry` then runs every piece from its true first state. Nothing is approximated, but the work
more than doubles, so only a sequence that would hold up the rest is cut.

The programs' slots are numbered long ones first, so that these start first. Packed tokens have a long slot every `span`
tokens, which belongs to the sequence that lies there, and then one for each sequence that is shorter than `span`.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import multiprocessors
from popcorn.impls.triton.recurrences.sizes import Sizes
from popcorn.impls.triton.recurrences.tiles import find_sequence, load_tile, product, store_tile

_FEWEST_CHUNKS = 24  # a shorter sequence takes less time than the two further launches
_CLOSEST_SLOTS = 6  # chunks between long slots


class Plan(NamedTuple):
    slots: int
    long_slots: int
    span: int  # tokens from one long slot to the next, if packed
    longest: int  # the most tokens that stay in one piece
    cuts: bool  # whether any sequence may be cut


def plan_pieces(sizes: Sizes, programs: int, packed: bool, backward: bool) -> Plan:
    """From the sizes alone, for a kernel with so many `programs` for each piece."""
    tokens = sizes.chunk // sizes.steps
    chunks = -(-sizes.seq // tokens)
    # What each multiprocessor would run if the chunks were shared out evenly.
    fair = -(-chunks * (1 if packed else sizes.sequences) * programs // multiprocessors(sizes.device))
    # A piece's chunks are run twice, and joining takes about a chunk's time for each piece.
    span = max(fair, math.isqrt(chunks * sizes.key_block // 256), 1)
    # On an H100, fewer pieces gain nothing. With narrow keys, the backward pass is soon bound by memory.
    cuts = chunks >= max((6 if backward and sizes.key_block <= 64 else 4) * span, _FEWEST_CHUNKS) and programs > 0
    if not packed:
        slots = sizes.sequences * (chunks // span if cuts else 1)
        return Plan(slots, slots, 0, 0, cuts)
    # Beside a sequence that is cut, one of half that length would be the last to finish.
    longest = max(2 * span, _FEWEST_CHUNKS) * tokens if cuts else sizes.seq
    span = max(span // 2, _CLOSEST_SLOTS) * tokens
    long_slots = -(-sizes.seq // span)
    return Plan(long_slots + sizes.sequences, long_slots, span, longest, cuts)


@triton.jit
def find_piece(Offsets, slot, seq, sequences, long_slots, span, longest):
    """A slot's sequence, which piece of it the slot has, and how many there are. An unused slot has 0 of them."""
    if Offsets is None:
        pieces = long_slots // sequences
        sequence, piece = slot // pieces, slot % pieces
    else:
        is_long = slot < long_slots
        sequence = tl.where(is_long, 0, slot - long_slots)
        beyond = tl.where(is_long, sequences, 0).to(sequence.dtype)
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = tl.load(Offsets + middle) <= slot.to(tl.int64) * span
            sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
        start, length, _ = find_sequence(Offsets, sequence, seq, 1)
        before, through = tl.cdiv(start, span).to(tl.int32), tl.cdiv(start + length, span).to(tl.int32)
        piece, pieces = tl.where(is_long, slot - before, 0), tl.where(is_long & (length > longest), through - before, 1)
        pieces = tl.where(((length >= span) == is_long) & (piece >= 0) & (piece < pieces), pieces, 0)
    return sequence, piece, pieces


@triton.jit
def _load_transition(Transitions, place, row, col, KEY_DIM: tl.constexpr, BACKWARD: tl.constexpr):
    if BACKWARD:
        tile = tl.trans(load_tile(Transitions, place, KEY_DIM, col[:, None], row[None, :], 1, KEY_DIM))
    else:
        tile = load_tile(Transitions, place, KEY_DIM, row[:, None], col[None, :], 1, KEY_DIM)
    return tile


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences", "long_slots", "span", "longest"])
def _join_kernel(
    Offsets, Diagonals, Transitions, Added, Entering, Joints,
    seq, sequences, long_slots, span, longest,
    V_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    PART: tl.constexpr, STAGES: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    slot, v_head = tl.program_id(0) // (V_HEADS * BLOCKS), tl.program_id(0) // BLOCKS % V_HEADS
    sequence, piece, pieces = find_piece(Offsets, slot, seq, sequences, long_slots, span, longest)
    if piece != 0 or pieces < 2:
        return
    key, values = tl.arange(0, KEYS), tl.program_id(0) % BLOCKS * VALUES + tl.arange(0, VALUES)[None, :]
    keys = key[:, None]
    if Entering is None:
        state = tl.zeros((KEYS, VALUES), tl.float32)
    else:
        owner = sequence.to(tl.int64) * V_HEADS + v_head
        state = load_tile(Entering, owner * KEY_DIM, KEY_DIM, keys, values, 1, VALUE_DIM).to(tl.float32)
    for step in tl.range(pieces, num_stages=STAGES):
        place = ((slot + (pieces - 1 - step if BACKWARD else step)).to(tl.int64) * V_HEADS + v_head) * KEY_DIM
        store_tile(Joints, place, KEY_DIM, keys, values, 1, VALUE_DIM, state)
        added = load_tile(Added, place, KEY_DIM, keys, values, 1, VALUE_DIM)
        total = state * tl.load(Diagonals + place + key, key < KEY_DIM, 0.0)[:, None] + added
        if Transitions is not None and KEYS <= 128:
            rest = _load_transition(Transitions, place, key, key, KEY_DIM, BACKWARD)
            total = product(rest, state.to(rest.dtype), total)
        elif Transitions is not None:  # M is too large for one product, so the state comes back from memory in parts
            tl.debug_barrier()
            for block in range(0, KEY_DIM, PART):
                part = block + tl.arange(0, PART)
                rest = _load_transition(Transitions, place, key, part, KEY_DIM, BACKWARD)
                before = load_tile(Joints, place, KEY_DIM, part[:, None], values, 1, VALUE_DIM)
                total = product(rest, before.to(rest.dtype), total)
        state = total


def join(
    sizes: Sizes, plan: Plan, offsets: Tensor | None, diagonals: Tensor, transitions: Tensor | None, added: Tensor,
    entering: Tensor | None, backward: bool,
) -> Tensor:  # fmt: skip
    """The state that enters each piece, or with `backward` the gradient of the one that leaves it.

    M comes as its diagonal in float32 and the rest in the operands' dtype, so a piece rounds no more than a chunk does.
    """
    joints, values = torch.empty_like(added), 64 // sizes.itemsize
    stages = 2 if sizes.key_block * sizes.itemsize > 256 else 4
    _join_kernel(
        plan.long_slots * sizes.v_heads * -(-sizes.value_dim // values),
        8 if sizes.key_block > 64 else 4,
        (offsets, diagonals, transitions, added, entering, joints),
        (sizes.seq, sizes.sequences, plan.long_slots, plan.span, plan.longest),
        (),
        (sizes.v_heads, sizes.key_dim, sizes.value_dim, sizes.key_block, values, 2 * values, stages, backward),
        stages,
    )
    return joints
