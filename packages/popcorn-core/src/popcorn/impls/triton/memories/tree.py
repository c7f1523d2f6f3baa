# mypy: allow-untyped-defs, allow-incomplete-defs
"""A Fenwick tree over a sequence's chunks, which start at multiples of CHUNK of the position in the sequence.

The border before chunk n joins two blocks of n & −n chunks each, and all pairs of tokens across it have one level.
Its node holds the earlier block's sum of k vᵀ, which the later block reads, both decayed to the border. Backward, it
holds the later block's sum of λ q dOᵀ. So there is one node for each chunk, and a chunk reads one for each level.

A `line` is (origin, skip, end, first_slot, number): a sequence's first chunk starts at token `origin`, of which the
first `skip` belong to earlier calls; its tokens end `end` after that; and that chunk has this slot and this number.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.recurrences.decay import HEAD_ROWS, sum_head_gates
from popcorn.impls.triton.recurrences.tiles import find_sequence, load_tile, product, store_tile

LEVELS_REACHED = tl.constexpr(32)  # by positions of 31 bits
PIECE = tl.constexpr(8)  # the chunks that one program sums, until a block would have more than twice as many pieces


@triton.jit
def find_slot(Offsets, slot, seq, sequences, SPARE: tl.constexpr, CHUNK: tl.constexpr):
    """The sequence that a slot belongs to, if each takes SPARE slots more than `find_sequence` gives it."""
    if Offsets is None:
        sequence = slot // (tl.cdiv(seq, CHUNK) + SPARE)
    else:
        sequence, beyond = tl.zeros_like(sequences), sequences
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = tl.load(Offsets + middle) // CHUNK + middle * (1 + SPARE) <= slot
            sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
    return sequence


@triton.jit
def find_line(Offsets, Starts, slot, seq, sequences, CHUNK: tl.constexpr):
    """A slot's `line` and its chunk in that, which is negative if it has none."""
    SPARE: tl.constexpr = 0 if Starts is None else 1
    sequence = find_slot(Offsets, slot, seq, sequences, SPARE, CHUNK)
    start, length, first_slot = find_sequence(Offsets, sequence, seq, CHUNK)
    position = 0 if Starts is None else tl.load(Starts + sequence)
    skip, first_slot = position % CHUNK, first_slot + sequence * SPARE
    chunk = (slot - first_slot).to(tl.int32)
    line = start - skip, skip, skip + length, first_slot, position // CHUNK
    return line, tl.where(chunk * CHUNK < skip + length, chunk, -1)


@triton.jit
def chunk_rows(line, chunk, head, Starts, HEADS: tl.constexpr, CHUNK: tl.constexpr):
    """What `load_tile` needs for a chunk: its first row, its length, and its rows, with those to skip out of range."""
    token = tl.arange(0, CHUNK)
    if Starts is not None:
        token = tl.where(chunk * CHUNK + token < line[1], CHUNK, token)
    return (line[0] + chunk * CHUNK) * HEADS + head, tl.minimum(line[2] - chunk * CHUNK, CHUNK), token


@triton.jit
def digits(size):
    """The binary digits of a power of two or 0, read off its exponent: the level between two blocks of that size."""
    return tl.maximum((size.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126, 0)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def decays_kernel(G, Offsets, Starts, Decays, seq, sequences, HEADS: tl.constexpr, CHUNK: tl.constexpr):
    line, chunk = find_line(Offsets, Starts, tl.program_id(0) // HEADS, seq, sequences, CHUNK)
    if chunk >= 0:
        first, count, token = chunk_rows(line, chunk, tl.program_id(0) % HEADS, Starts, HEADS, CHUNK)
        Own = Decays + tl.program_id(0).to(tl.int64) * (HEAD_ROWS * CHUNK)
        sum_head_gates(load_tile(G, first, count, token, 0, HEADS, 1), Own, CHUNK)


@triton.jit
def _block(line, border, LATER: tl.constexpr, CHUNK: tl.constexpr):
    """The chunks that the call has of the block on one side of a border, and how many of them make a piece."""
    size, chunks = (line[4] + border) & -(line[4] + border), tl.cdiv(line[2], CHUNK)
    length = tl.where((border > 0) & (border < chunks), tl.minimum(size, chunks - border if LATER else border), 0)
    return size, length, tl.maximum(tl.cdiv(length, 2 * PIECE), PIECE)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences", "places"])
def nodes_kernel(
    X, Y, Scales, Offsets, Starts, Decays, Nodes, Across, seq, sequences, places,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LEVELS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Sums the earlier block of each border, or with Scales the later one. Across gets the decay over the block.

    A long block is summed in pieces. The first is the node, and the i-th after it is `places` behind the node that lies
    i chunks into the block.
    """
    LATER: tl.constexpr = Scales is not None
    ONWARD: tl.constexpr = 1 if LATER else -1
    ACROSS: tl.constexpr = (VALUE_DIM + CHUNK - 1) // CHUNK if VALUE_DIM else 1
    TILES: tl.constexpr = (KEY_DIM + CHUNK - 1) // CHUNK * ACROSS
    place, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    line, own = find_line(Offsets, Starts, place % places // HEADS, seq, sequences, CHUNK)
    piece = tl.where(place < places, 0, (ONWARD * (line[4] + own)) & (2 * PIECE - 1))
    border = own - ONWARD * piece
    size, length, share = _block(line, border, LATER, CHUNK)
    if (own < 0) | (piece * share >= length) | ((place >= places) & (piece == 0)):
        return
    head, index = place % HEADS, tl.arange(0, CHUNK)
    key, value = tile // ACROSS * CHUNK + index, tile % ACROSS * CHUNK + index[None, :]
    level = tl.minimum(digits(size * CHUNK), LEVELS - 1)
    sums, between = tl.zeros((CHUNK, CHUNK), tl.float32), tl.full((CHUNK,), 1.0, tl.float32)
    for step in range(piece * share, tl.minimum(piece * share + share, length)):
        chunk = border + step if LATER else border - 1 - step
        first, count, token = chunk_rows(line, chunk, head, Starts, HEADS, CHUNK)
        x = load_tile(X, first, count, token[:, None], key[None, :], HEADS, KEY_DIM)
        y = load_tile(Y, first, count, token[:, None], value, HEADS, VALUE_DIM)
        Own = Decays + ((line[3] + chunk) * HEADS + head) * (HEAD_ROWS * CHUNK) + index
        weights = between * tl.load(Own if LATER else Own + CHUNK)
        if LATER:
            weights *= load_tile(Scales, first, count, token, level, HEADS, LEVELS)
        sums = product(tl.trans((x * weights[:, None]).to(x.dtype)), y, sums)
        between *= tl.load(Own + 4 * CHUNK)
    store_tile(Nodes, place.to(tl.int64) * KEY_DIM, KEY_DIM, key[:, None], value, 1, VALUE_DIM, sums)
    tl.store(Across + place + 0 * index, between, (index == 0) & (tile == 0))


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences", "places"])
def pieces_kernel(
    Offsets, Starts, Nodes, Across, Whole, seq, sequences, places,
    HEADS: tl.constexpr, SIZE: tl.constexpr, LATER: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds the other pieces to each node of SIZE entries. Whole gets the decay over all of them."""
    place = tl.program_id(0).to(tl.int64)
    line, border = find_line(Offsets, Starts, tl.program_id(0) // HEADS, seq, sequences, CHUNK)
    _, length, share = _block(line, border, LATER, CHUNK)
    if length <= 0:
        return
    piece = tl.arange(0, 2 * PIECE)
    pieces, exists = (
        place + tl.where(piece > 0, places, 0) + piece * (HEADS if LATER else -HEADS),
        piece * share < length,
    )
    across = tl.load(Across + pieces, exists, 1.0)
    tl.store(Whole + place + 0 * piece, tl.cumprod(across, 0), piece == 2 * PIECE - 1)
    weights = tl.cumprod(tl.where(piece > 0, tl.gather(across, tl.maximum(piece - 1, 0), 0), 1.0), 0)
    for block in range(0, tl.where(length > share, SIZE, 0), BLOCK):
        entry = block + tl.arange(0, BLOCK)
        sums = tl.load(Nodes + pieces[:, None] * SIZE + entry[None, :], exists[:, None] & (entry < SIZE)[None, :], 0.0)
        tl.store(Nodes + place * SIZE + entry, tl.sum(sums * weights[:, None], 0), entry < SIZE)
