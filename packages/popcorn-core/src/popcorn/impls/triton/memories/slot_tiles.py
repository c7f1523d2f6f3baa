# mypy: allow-untyped-defs, allow-incomplete-defs
"""The products of a chunk of slot attention that have no decay in them.

A chunk has two sides, its keys and its values, each with its own columns of the state. On a side, Y is what tokens
write, k or v, and X is what they match with that: q, or the gradient of o. A `chunk` is its first row of
[tokens · HEADS], its number of tokens, and the index of its state.
"""

import triton
import triton.language as tl

from popcorn.impls.triton.recurrences.tiles import find_chunk, load_tile, product


@triton.jit
def own_chunk(Offsets, seq, sequences, HEADS: tl.constexpr, CHUNK: tl.constexpr):
    start, count = find_chunk(Offsets, tl.program_id(0) // HEADS, seq, sequences, CHUNK)
    return start * HEADS + tl.program_id(0) % HEADS, count, tl.program_id(0).to(tl.int64)


@triton.jit
def load_slots(X, chunk, HEADS: tl.constexpr, SLOTS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    return load_tile(X, chunk[0], chunk[1], tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK)[None, :], HEADS, SLOTS)


@triton.jit
def load_halves(Halves, chunk, SLOTS: tl.constexpr, BLOCK: tl.constexpr):
    """The `half_sums` of the chunk's gates."""
    slot = tl.arange(0, BLOCK)
    Own = Halves + chunk[2] * (2 * SLOTS) + slot
    return tl.load(Own, slot < SLOTS, 0.0), tl.load(Own + SLOTS, slot < SLOTS, 0.0)


@triton.jit
def state_tile(chunk, col, SLOTS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The offsets and mask of some columns of a side's state."""
    slot = tl.arange(0, BLOCK)[:, None]
    return chunk[2] * (SLOTS * WIDTH) + col + slot.to(tl.int64) * WIDTH, (slot < SLOTS) & (col < DIM)


@triton.jit
def put_sums(Y, Sums, weights, chunk, HEADS: tl.constexpr, SLOTS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Stores weightsᵀ Y as the chunk's addition to the state."""
    CHUNK: tl.constexpr = weights.shape[0]
    for block in range(0, DIM, CHUNK):
        col = block + tl.arange(0, CHUNK)[None, :]
        y = load_tile(Y, chunk[0], chunk[1], tl.arange(0, CHUNK)[:, None], col, HEADS, DIM)
        at, inside = state_tile(chunk, col, SLOTS, DIM, WIDTH, weights.shape[1])
        tl.store(Sums + at, product(tl.trans(weights), y), inside)


@triton.jit
def match(
    X, Y, State, chunk,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """The products of each token's x with the earlier tokens' y, with its own y, and with the slots that enter."""
    row, col = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    scores, matches = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, BLOCK), tl.float32)
    for block in range(0, DIM, CHUNK):
        x = load_tile(X, chunk[0], chunk[1], row, block + col, HEADS, DIM)
        y = load_tile(Y, chunk[0], chunk[1], row, block + col, HEADS, DIM)
        at, inside = state_tile(chunk, block + col, SLOTS, DIM, WIDTH, BLOCK)
        scores = product(x, tl.trans(y), scores)
        matches = product(x, tl.trans(tl.load(State + at, inside, 0.0)), matches)
    earlier = tl.where(row > col, scores, 0.0).to(X.dtype.element_ty)
    return earlier, tl.sum(tl.where(row == col, scores, 0.0), 1)[:, None], matches
