# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernels with resident queries for one branch of native sparse attention.

A lane is a key head. Its rows are the query heads of its group, token by token, so a tile covers few tokens.
Token i sees the last `window` of the first (i + 1) // stride keys. In the selected branch it sees them only in its
Chosen blocks, and a tile visits the Blocks that any of its tokens chose: that wastes some products, but it loads each
block once for all of them, and fills the tensor cores' 64 rows. Both are None in the other branches.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.attention.softmax import (
    HIDDEN,
    LN_2,
    NO_PEAK,
    NO_ROW,
    attention_step,
    normalizer,
    query_step,
    store_terms,
)
from popcorn.impls.triton.attention.tiles import (
    add_rows,
    first_row,
    load_rows,
    place,
    product,
    row_products,
    store_rows,
)
from popcorn.impls.triton.common.activation_functions import LOG2_E


@triton.jit
def _tile(seq, lanes, heads, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """This program's lane and tile, and its rows' tokens, places in [batch, seq, q_heads] and whether they exist."""
    tiles = tl.cdiv(seq * GROUP, ROWS)
    lane, turn = place(tl.program_id(0), lanes, tiles, 4)
    tile = tiles - 1 - turn
    index = tile * ROWS + tl.arange(0, ROWS)
    token = tl.minimum(index // GROUP, seq - 1)
    row = (first_row(lane, seq, heads) + token.to(tl.int64) * heads) * GROUP + index % GROUP
    return lane, tile, token, row, index < seq * GROUP


@triton.jit
def _key_range(token, kv_seq, stride, window):
    """The half-open range of the keys that a token sees."""
    stop = tl.minimum((token + 1) // stride, kv_seq)
    return tl.maximum(stop - window, 0), stop


@triton.jit
def _walk(Blocks, lane, tile, sizes, GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr):
    """How many steps a tile takes, where they start, and the keys that all of its tokens reach."""
    seq, kv_seq, stride, window, listed = sizes
    origin, shared_stop = _key_range(tile * ROWS // GROUP, kv_seq, stride, window)
    shared_start, stop = _key_range(tl.minimum((tile * ROWS + ROWS - 1) // GROUP, seq - 1), kv_seq, stride, window)
    if Blocks is None:
        steps = tl.cdiv(stop - origin, KEYS)
    else:
        origin = (lane * tl.cdiv(seq * GROUP, ROWS) + tile) * listed + 1
        steps = tl.load(Blocks + origin - 1) * tl.cdiv(BLOCK, KEYS)
    return steps, origin, (shared_start, shared_stop)


@triton.jit
def _block(Blocks, origin, step, steps, KEYS: tl.constexpr, BLOCK: tl.constexpr):
    """A step's block of keys. Loops fetch it a step ahead, or Triton would spend a pipeline stage on the load."""
    return 0 if Blocks is None else tl.load(Blocks + origin + step // ((BLOCK + KEYS - 1) // KEYS), step < steps, 0)


@triton.jit
def _step(Chosen, block, lane, token, origin, step, seq, kv_seq, KEYS: tl.constexpr, BLOCK: tl.constexpr):
    """A step's first key, the end of its block, and a shift of 0 or −∞ for each row."""
    if Chosen is None:
        start, stop, shift = origin + step * KEYS, kv_seq, tl.zeros(token.shape, tl.float32)
    else:
        start = block * BLOCK + step % ((BLOCK + KEYS - 1) // KEYS) * KEYS
        stop = tl.minimum((block + 1) * BLOCK, kv_seq)
        word = tl.load(Chosen + (lane * tl.cdiv(seq, 32 * BLOCK) + (block >> 5)) * seq + token)
        shift = tl.where((word >> (block & 31)) & 1 == 1, 0.0, HIDDEN)
    return start, stop, shift


@triton.jit
def _load_keys(X, first, heads, start, stop, DIM: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr):
    index = tl.arange(0, KEYS)
    return load_rows(X + (first + start.to(tl.int64) * heads) * DIM, index * heads, index < stop - start, DIM, WIDTH)


@triton.jit
def _scores(q, k, start, stop, reach, shared):
    scores = product(q, tl.trans(k))
    if (start < shared[0]) | (start + k.shape[0] > tl.minimum(shared[1], stop)):
        key = start + tl.arange(0, k.shape[0])[None, :]
        scores = tl.where((key >= reach[0][:, None]) & (key < tl.minimum(reach[1], stop)[:, None]), scores, HIDDEN)
    return scores


@Launcher
@triton.jit(do_not_specialize=["seq", "kv_seq", "lanes", "stride", "window", "listed", "adds"])
def branch_kernel(
    Q, K, V, Gate, Chosen, Blocks, Out, Lse, Y, NaturalLse,
    seq, kv_seq, lanes, stride, window, listed, adds, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Y gets the gated output, on top of what it holds if `adds`. Out, which gets the output itself, may be None."""
    lane, tile, token, row, inside = _tile(seq, lanes, HEADS, GROUP, ROWS)
    steps, origin, shared = _walk(Blocks, lane, tile, (seq, kv_seq, stride, window, listed), GROUP, ROWS, KEYS, BLOCK)
    reach, first = _key_range(token, kv_seq, stride, window), first_row(lane, kv_seq, HEADS)
    q = load_rows(Q, row, inside, DIM, WIDTH)
    peak, total = tl.full((ROWS,), NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, V_WIDTH), tl.float32)
    block = _block(Blocks, origin, 0, steps, KEYS, BLOCK)
    for step in range(steps):
        start, stop, shift = _step(Chosen, block, lane, token, origin, step, seq, kv_seq, KEYS, BLOCK)
        block = _block(Blocks, origin, step + 1, steps, KEYS, BLOCK)
        k = _load_keys(K, first, HEADS, start, stop, DIM, WIDTH, KEYS)
        v = _load_keys(V, first, HEADS, start, stop, V_DIM, V_WIDTH, KEYS)
        peak, total, out = attention_step(
            _scores(q, k, start, stop, reach, shared), scale * LOG2_E, shift, v, peak, total, out
        )

    share, lse = normalizer(peak, total)
    out *= share[:, None]
    tl.store(Lse + row, lse, inside)
    if NaturalLse is not None:
        tl.store(NaturalLse + row, tl.where(total == 0, 0.0, lse * LN_2), inside)
    if Out is not None:
        store_rows(Out, row, inside, out, V_DIM)
    if Gate is not None:
        out *= tl.load(Gate + row, inside, 0.0).to(tl.float32)[:, None]
        add_rows(Y, row, inside, out, adds, V_DIM)


@Launcher
@triton.jit(do_not_specialize=["seq", "kv_seq", "lanes", "stride", "window", "listed", "adds", "wanted"])
def branch_query_kernel(
    Q, K, V, Gate, Chosen, Blocks, Out, Lse, DY, DOut, Terms, DGate, DQ,
    seq, kv_seq, lanes, stride, window, listed, adds, wanted, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Also writes Terms and, with a gate, DOut, for the key kernel. DQ is valid only if `wanted`."""
    lane, tile, token, row, inside = _tile(seq, lanes, HEADS, GROUP, ROWS)
    steps, origin, shared = _walk(Blocks, lane, tile, (seq, kv_seq, stride, window, listed), GROUP, ROWS, KEYS, BLOCK)
    reach, first = _key_range(token, kv_seq, stride, window), first_row(lane, kv_seq, HEADS)
    q, lse = load_rows(Q, row, inside, DIM, WIDTH), tl.load(Lse + row, inside, NO_ROW)
    out, dout = load_rows(Out, row, inside, V_DIM, V_WIDTH), load_rows(DY, row, inside, V_DIM, V_WIDTH)
    if Gate is not None:
        tl.store(DGate + row, row_products(dout, out), inside)
        dout = (dout * tl.load(Gate + row, inside, 0.0).to(tl.float32)[:, None]).to(q.dtype)
        store_rows(DOut, row, inside, dout, V_DIM)
    delta = row_products(dout, out)
    store_terms(Terms, row, inside, lse, delta)

    dq = tl.zeros((ROWS, WIDTH), tl.float32)
    block = _block(Blocks, origin, 0, steps, KEYS, BLOCK)
    for step in range(wanted * steps):
        start, stop, shift = _step(Chosen, block, lane, token, origin, step, seq, kv_seq, KEYS, BLOCK)
        block = _block(Blocks, origin, step + 1, steps, KEYS, BLOCK)
        k = _load_keys(K, first, HEADS, start, stop, DIM, WIDTH, KEYS)
        v = _load_keys(V, first, HEADS, start, stop, V_DIM, V_WIDTH, KEYS)
        log_weights = _scores(q, k, start, stop, reach, shared) * (scale * LOG2_E) - (lse - shift)[:, None]
        dq = product(query_step(log_weights, dout, v, delta), k, dq)
    add_rows(DQ, row, inside, dq * scale, adds, DIM)
