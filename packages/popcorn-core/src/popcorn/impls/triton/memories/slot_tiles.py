# mypy: allow-untyped-defs, allow-incomplete-defs
"""The products of a chunk of slot attention that have no decay in them.

A chunk has two sides, its keys and its values, each with a state of its own. On a side, Y is what tokens write, k or
v, and X is what they match with that: q, or the gradient of o. A `chunk` is its first row of [tokens · HEADS], its
number of tokens, and the index of its states.

The softmax turns a logit's absolute error into a relative one, and logits grow with the memory's length. So nothing
on the way to them is rounded to 16 bits: the keys' states are float32, and operands go through `split_product`.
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
def gate_errors(g, gates):
    """What `channel_gates` rounded away, as gates. Steep ones get none, so that the factors stay near 1."""
    return tl.where(gates > -16, g.to(tl.float32) * 1.4426950408889634 - gates, 0.0).to(gates.dtype)


@triton.jit
def split_product(a, b, onto, dtype: tl.constexpr):
    """a @ b + onto in `dtype`. A wider operand goes in as its rounding plus the rest, which doubles its bits."""
    a_high, b_high = a.to(dtype), b.to(dtype)
    if a.dtype != dtype:
        onto = product((a - a_high).to(dtype), b_high, onto)
    if b.dtype != dtype:
        onto = product(a_high, (b - b_high).to(dtype), onto)
    return product(a_high, b_high, onto)


@triton.jit
def state_tile(chunk, col, SLOTS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """The offsets and mask of some columns of a side's state, whose rows are `padded`."""
    ROW: tl.constexpr = (DIM + 7) // 8 * 8
    slot = tl.arange(0, BLOCK)[:, None]
    return chunk[2] * (SLOTS * ROW) + col + slot.to(tl.int64) * ROW, (slot < SLOTS) & (col < DIM)


@triton.jit
def put_sums(Y, Sums, weights, chunk, HEADS: tl.constexpr, SLOTS: tl.constexpr, DIM: tl.constexpr):
    """Stores weightsᵀ Y as the chunk's addition to the state."""
    CHUNK: tl.constexpr = weights.shape[0]
    for block in range(0, DIM, CHUNK):
        col = block + tl.arange(0, CHUNK)[None, :]
        y = load_tile(Y, chunk[0], chunk[1], tl.arange(0, CHUNK)[:, None], col, HEADS, DIM)
        at, inside = state_tile(chunk, col, SLOTS, DIM, weights.shape[1])
        tl.store(Sums + at, split_product(tl.trans(weights), y, None, y.dtype), inside)


@triton.jit
def match(
    X, Y, State, Rounded, chunk,
    HEADS: tl.constexpr, SLOTS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The products of each token's x with the earlier tokens' y, with its own y, and with the slots that enter.

    The first are as wide as State. Rounded, if given, gets a copy of State.
    """
    row, col = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    scores, matches = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, BLOCK), tl.float32)
    for block in range(0, DIM, CHUNK):
        x = load_tile(X, chunk[0], chunk[1], row, block + col, HEADS, DIM)
        y = load_tile(Y, chunk[0], chunk[1], row, block + col, HEADS, DIM)
        at, inside = state_tile(chunk, block + col, SLOTS, DIM, BLOCK)
        state = tl.load(State + at, inside, 0.0)
        if Rounded is not None:
            tl.store(Rounded + at, state, inside)
        scores = product(x, tl.trans(y), scores)
        matches = split_product(x, tl.trans(state), matches, x.dtype)
    earlier = tl.where(row > col, scores, 0.0).to(State.dtype.element_ty)
    return earlier, tl.sum(tl.where(row == col, scores, 0.0), 1)[:, None], matches
