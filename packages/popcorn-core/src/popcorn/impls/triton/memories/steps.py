# mypy: allow-untyped-defs, allow-incomplete-defs
"""Decoding: one token for each sequence, reading and writing the state once."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import block_for
from popcorn.impls.triton.memories.moments import describe
from popcorn.impls.triton.memories.tree import digits
from popcorn.impls.triton.recurrences.tiles import load_tile
from popcorn.impls.triton.scans.walk import load
from popcorn.plugin import dense

EMPTY_LOG = tl.constexpr(-1e30)  # the z of a slot without tokens; −∞ would give NaN in differences
_TILE = 8192  # entries of the state that a program holds at a time


def is_step(offsets: Tensor | None, q: Tensor, *others: Tensor) -> bool:
    """Whether a call has one token for each sequence, and needs no gradient."""
    if offsets is not None or q.shape[1] != 1 or not q.numel():
        return False
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in (q, *others)))


def _last_state(first: Tensor, wanted: bool) -> Tensor | None:
    return first.new_empty(first.shape, dtype=torch.float32) if wanted else None


@Launcher
@triton.jit
def _slots_kernel(
    Q, K, V, S, G, First, Last, Out, scale,
    GROUP: tl.constexpr, SLOTS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK: tl.constexpr,
    COLS: tl.constexpr,
):  # fmt: skip
    """Without G this is ABC, whose rows start with a count and z."""
    FRONT: tl.constexpr = 2 if G is None else 0
    query, slot = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[:, None]
    head, exists = query // GROUP, slot < SLOTS
    row, stores = (head * SLOTS + slot) * (FRONT + KEY_DIM + VALUE_DIM), exists & (query % GROUP == 0)
    written = load(S + head * SLOTS + slot, exists)
    if G is None:
        count = load(First + row, exists)
        z, s = tl.where(count > 0.5, load(First + row + 1, exists), EMPTY_LOG), tl.maximum(written, EMPTY_LOG)
        kept, written = tl.sigmoid(z - s), tl.sigmoid(s - z)
        if Last is not None:
            tl.store(Last + row, count + 1, stores)
            tl.store(Last + row + 1, tl.maximum(z, s) - tl.log(tl.maximum(kept, written)), stores)
    else:
        kept = tl.exp(load(G + head * SLOTS + slot, exists))

    logits = tl.zeros((BLOCK,), tl.float32)
    for block in range(0, KEY_DIM, COLS):
        col = block + tl.arange(0, COLS)[None, :]
        at, inside = row + FRONT + col, col < KEY_DIM
        keys = kept * load(First + at, exists & inside) + written * load(K + head * KEY_DIM + col, inside)
        logits += tl.sum(keys * load(Q + query * KEY_DIM + col, inside), 1)
        if Last is not None:
            tl.store(Last + at, keys, stores & inside)
    logits = tl.where(tl.arange(0, BLOCK) < SLOTS, scale * logits, -float("inf"))
    shares = tl.exp(logits - tl.max(logits))
    shares = (shares / tl.sum(shares))[:, None]
    for block in range(0, VALUE_DIM, COLS):
        col = block + tl.arange(0, COLS)[None, :]
        at, inside = row + FRONT + KEY_DIM + col, col < VALUE_DIM
        values = kept * load(First + at, exists & inside) + written * load(V + head * VALUE_DIM + col, inside)
        tl.store(Out + query * VALUE_DIM + col, tl.sum(values * shares, 0)[None, :], inside)
        if Last is not None:
            tl.store(Last + at, values, stores & inside)


def step_slots(
    q: Tensor, k: Tensor, v: Tensor, s: Tensor, g: Tensor | None, first: Tensor, scale: float, output_final_state: bool
) -> Tensor | tuple[Tensor, Tensor]:
    (batch, _, heads, key_dim), value_dim, block = q.shape, v.shape[3], block_for(s.shape[3])
    out, last = v.new_empty((batch, 1, heads, value_dim)), _last_state(first, output_final_state)
    tensors = *map(dense, (q, k, v, s)), g if g is None else dense(g), dense(first), last, out
    cols = min(_TILE // block, block_for(max(key_dim, value_dim)))
    constants = heads // k.shape[2], s.shape[3], key_dim, value_dim, block, cols
    _slots_kernel(batch * heads, 8, tensors, (), (scale,), constants)
    return out if last is None else (out, last)


@triton.jit
def _entry(X, entry, scale):
    return tl.where(entry < 0, 1.0, scale * load(X + entry, entry >= 0))


@Launcher
@triton.jit
def _moments_kernel(
    Q, K, V, First, Last, Out, scale, eps,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, FEATURES: tl.constexpr, TAYLOR: tl.constexpr,
    NORMALIZE: tl.constexpr, BLOCK: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    STRIPS: tl.constexpr = (VALUE_DIM + COLS - 1) // COLS if VALUE_DIM else 1
    head, strip = (tl.program_id(0) // STRIPS).to(tl.int64), tl.program_id(0) % STRIPS
    col, key = strip * COLS + tl.arange(0, COLS), head * KEY_DIM
    v, sums, total = load(V + head * VALUE_DIM + col, col < VALUE_DIM), tl.zeros((COLS,), tl.float32), eps
    for block in range(0, FEATURES, BLOCK):
        feature = block + tl.arange(0, BLOCK)
        i, j, factor = describe(feature, KEY_DIM, FEATURES, TAYLOR)
        query = factor * _entry(Q + key, i, scale) * _entry(Q + key, j, scale)
        written = factor * _entry(K + key, i, 1.0) * _entry(K + key, j, 1.0)
        row = (head * FEATURES + feature) * (NORMALIZE + VALUE_DIM)
        at, inside = row[:, None] + NORMALIZE + col[None, :], (feature < FEATURES)[:, None] & (col < VALUE_DIM)[None, :]
        moments = load(First + at, inside) + written[:, None] * v[None, :]
        sums += tl.sum(query[:, None] * moments, 0)
        if NORMALIZE:
            totals = load(First + row, feature < FEATURES) + written
            total += tl.sum(query * totals)
        if Last is not None:
            tl.store(Last + at, moments, inside)
            if NORMALIZE:
                tl.store(Last + row, totals, (feature < FEATURES) & (strip == 0))
    tl.store(Out + head * VALUE_DIM + col, sums / total if NORMALIZE else sums, col < VALUE_DIM)


def step_moments(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, scale: float, eps: float, taylor: bool, normalize: bool,
    output_final_state: bool,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    (batch, _, heads, key_dim), value_dim, features, cols = q.shape, v.shape[3], first.shape[2], 32
    out, last = v.new_empty(v.shape), _last_state(first, output_final_state)
    constants = key_dim, value_dim, features, taylor, int(normalize), min(_TILE // cols, block_for(features)), cols
    tensors = *map(dense, (q, k, v, first)), last, out
    _moments_kernel(batch * heads * max(1, -(-value_dim // cols)), 8, tensors, (), (scale, eps), constants)
    return out if last is None else (out, last)


@Launcher
@triton.jit
def _levels_kernel(
    Q, K, V, G, Scales, First, Last, Reads,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LEVELS: tl.constexpr, KEYS: tl.constexpr,
    COLS: tl.constexpr,
):  # fmt: skip
    """The memories up to the level between this token and the one before become one, and level 0 takes this token."""
    SIZE: tl.constexpr = KEY_DIM * VALUE_DIM
    memory = tl.program_id(0).to(tl.int64)
    head, level = memory // LEVELS, tl.program_id(0) % LEVELS
    count_at = head // HEADS * (1 + HEADS * LEVELS * SIZE)
    count = tl.load(First + count_at).to(tl.float32)
    position = tl.maximum(libdevice.rint(count), 0.0).to(tl.int64)
    joined = tl.minimum(digits(position & -position), LEVELS - 1)
    decay, scale = tl.exp(tl.load(G + head).to(tl.float32)), tl.load(Scales + memory).to(tl.float32)
    for strip in range(0, VALUE_DIM, COLS):
        key, col = tl.arange(0, KEYS)[:, None], strip + tl.arange(0, COLS)[None, :]
        at, inside = 1 + head // HEADS + memory * SIZE + key * VALUE_DIM + col, (key < KEY_DIM) & (col < VALUE_DIM)
        q, k = load(Q + head * KEY_DIM + key, key < KEY_DIM), load(K + head * KEY_DIM + key, key < KEY_DIM)
        v = load(V + head * VALUE_DIM + col, (col < VALUE_DIM) & (level == 0))
        sums = load(First + at, inside & (level >= joined))
        for lower in range(1, 1 + tl.where(level == joined, level, 0)):
            sums += load(First + at - lower * SIZE, inside)
        sums = decay * sums + k * v
        tl.store(Reads + memory * VALUE_DIM + col, scale * tl.sum(q * sums, 0)[None, :], col < VALUE_DIM)
        if Last is not None:
            tl.store(Last + at, sums, inside)
    if Last is not None:
        tl.store(Last + count_at, count + 1, memory % (HEADS * LEVELS) == 0)


@Launcher
@triton.jit
def _sum_levels_kernel(
    Reads, Out, VALUE_DIM: tl.constexpr, LEVELS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    head, level = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None]
    for strip in range(0, VALUE_DIM, COLS):
        col = strip + tl.arange(0, COLS)
        reads = load_tile(Reads, head * LEVELS, LEVELS, level, col[None, :], 1, VALUE_DIM)
        tl.store(Out + head * VALUE_DIM + col, tl.sum(reads, 0), col < VALUE_DIM)


def step_levels(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, first: Tensor, output_final_state: bool
) -> Tensor | tuple[Tensor, Tensor]:
    (batch, _, heads, key_dim), value_dim, levels, cols = q.shape, v.shape[3], scales.shape[3], 64
    out, last = v.new_empty(v.shape), _last_state(first, output_final_state)
    reads = v.new_empty((batch, heads, levels, value_dim), dtype=torch.float32)
    tensors = *map(dense, (q, k, v, g, scales, first)), last, reads
    _levels_kernel(scales.numel(), 8, tensors, (), (), (heads, key_dim, value_dim, levels, block_for(key_dim), cols))
    _sum_levels_kernel(batch * heads, 1, (reads, out), (), (), (value_dim, levels, block_for(levels), cols))
    return out if last is None else (out, last)
