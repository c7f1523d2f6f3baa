# mypy: allow-untyped-defs, allow-incomplete-defs
"""Reads and writes memories [sequences, heads, levels, key_dim, value_dim], with a weight for each token and level.

    read_t = Σ_ℓ w_tℓ M_ℓᵀ x_t
    written_ℓ = Σ_t w_tℓ x_t y_tᵀ

The gradients of each are sums of these two kinds.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import Needs, Tensors, block_for, count_slots
from popcorn.impls.triton.memories.tree import find_slot
from popcorn.impls.triton.recurrences.tiles import find_sequence, load_tile, product, store_tile
from popcorn.plugin import dense, differentiable


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def _read_kernel(
    X, Weights, Memories, Offsets, Out, Partner, DWeights, seq, sequences,
    HEADS: tl.constexpr, DIM: tl.constexpr, OUT_DIM: tl.constexpr, LEVELS: tl.constexpr, CHUNK: tl.constexpr,
    COLS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """With Partner, the memories are transposed, and DWeights gets Partner's product with what each level gives."""
    slot, head = tl.program_id(0) // BLOCKS // HEADS, tl.program_id(0) // BLOCKS % HEADS
    sequence = find_slot(Offsets, slot, seq, sequences, 0, CHUNK)
    start, length, first_slot = find_sequence(Offsets, sequence, seq, CHUNK)
    before = (slot - first_slot) * CHUNK
    if (before < 0) | (before >= length):
        return
    first, count, token = (start + before) * HEADS + head, length - before, tl.arange(0, CHUNK)
    col, out = tl.program_id(0) % BLOCKS * COLS + tl.arange(0, COLS), tl.zeros((CHUNK, COLS), tl.float32)
    for level in range(LEVELS):
        memory, read = (sequence.to(tl.int64) * HEADS + head) * LEVELS + level, tl.zeros((CHUNK, COLS), tl.float32)
        for block in range(0, DIM, CHUNK):
            x = load_tile(X, first, count, token[:, None], block + token[None, :], HEADS, DIM)
            if Partner is None:
                sums = load_tile(Memories, memory * DIM, DIM, block + token[:, None], col[None, :], 1, OUT_DIM)
            else:
                sums = tl.trans(
                    load_tile(Memories, memory * OUT_DIM, OUT_DIM, col[:, None], block + token[None, :], 1, DIM)
                )
            read = product(x, sums.to(x.dtype), read)
        out += read * load_tile(Weights, first, count, token, level, HEADS, LEVELS)[:, None]
        if Partner is not None:
            partner = load_tile(Partner, first, count, token[:, None], col[None, :], HEADS, OUT_DIM)
            store_tile(DWeights, first, count, token, level, HEADS, LEVELS, tl.sum(read * partner, 1))
    store_tile(Out, first, count, token[:, None], col[None, :], HEADS, OUT_DIM, out)


@Launcher
@triton.jit(do_not_specialize=["seq"])
def _write_kernel(
    X, Y, Weights, Offsets, Memories, seq,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LEVELS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (VALUE_DIM + CHUNK - 1) // CHUNK
    TILES: tl.constexpr = (KEY_DIM + CHUNK - 1) // CHUNK * ACROSS
    memory, tile, token = tl.program_id(0) // TILES, tl.program_id(0) % TILES, tl.arange(0, CHUNK)
    start, length, _ = find_sequence(Offsets, memory // LEVELS // HEADS, seq, CHUNK)
    key, value = tile // ACROSS * CHUNK + token, tile % ACROSS * CHUNK + token[None, :]
    sums = tl.zeros((CHUNK, CHUNK), tl.float32)
    for done in range(0, length, CHUNK):
        first, count = (start + done) * HEADS + memory // LEVELS % HEADS, length - done
        x = load_tile(X, first, count, token[:, None], key[None, :], HEADS, KEY_DIM)
        y = load_tile(Y, first, count, token[:, None], value, HEADS, VALUE_DIM)
        weights = load_tile(Weights, first, count, token, memory % LEVELS, HEADS, LEVELS)
        sums = product(tl.trans((x * weights[:, None]).to(x.dtype)), y, sums)
    store_tile(Memories, memory.to(tl.int64) * KEY_DIM, KEY_DIM, key[:, None], value, 1, VALUE_DIM, sums)


def _read(x: Tensor, weights: Tensor, memories: Tensor, offsets: Tensor | None, partner: Tensor | None) -> Tensors:
    (_, seq, heads, dim), chunk = x.shape, 128 // x.element_size()
    out = x.new_empty((*x.shape[:3], memories.shape[4 if partner is None else 3]))
    d_weights = None if partner is None else torch.empty_like(weights)
    cols = chunk if partner is None else max(chunk, block_for(out.shape[3]))
    (sequences, slots), blocks = count_slots(x, offsets, chunk), -(-out.shape[3] // cols)
    tensors = x, weights, memories, offsets, out, partner, d_weights
    constants = heads, dim, out.shape[3], weights.shape[3], chunk, cols, blocks
    _read_kernel(slots * heads * blocks, 4, tensors, (seq, sequences), (), constants, 1)
    return out, d_weights


def _write(x: Tensor, y: Tensor, weights: Tensor, offsets: Tensor | None) -> Tensor:
    (_, seq, heads, key_dim), value_dim, chunk = x.shape, y.shape[3], 128 // x.element_size()
    memories = weights.new_empty((count_slots(x, offsets, chunk)[0], *weights.shape[2:], key_dim, value_dim))
    programs = memories.shape[:3].numel() * -(-key_dim // chunk) * -(-value_dim // chunk)
    constants = heads, key_dim, value_dim, weights.shape[3], chunk
    _write_kernel(programs, 4, (x, y, weights, offsets, memories), (seq,), (), constants)
    return memories


def _read_fwd(
    needs: Needs, x: Tensor, weights: Tensor, memories: Tensor, offsets: Tensor | None
) -> tuple[Tensor, Tensors]:
    x, weights, memories = dense(x), dense(weights), dense(memories)
    return _read(x, weights, memories, offsets, None)[0], (x, weights, memories, offsets)


def _read_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (x, weights, memories, offsets), d_out = saved, dense(grads[0])
    return *_read(d_out, weights, memories, offsets, x), _write(x, d_out, weights, offsets) if needs[2] else None


def _write_fwd(needs: Needs, x: Tensor, weights: Tensor, y: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensors]:
    x, weights, y = dense(x), dense(weights), dense(y)
    return _write(x, y, weights, offsets), (x, weights, y, offsets)


def _write_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (x, weights, y, offsets), d_memories = saved, dense(grads[0])
    return *_read(y, weights, d_memories, offsets, x), _read(x, weights, d_memories, offsets, None)[0]


read_levels = differentiable(_read_fwd, _read_bwd)
write_levels = differentiable(_write_fwd, _write_bwd)
