# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernels with resident keys for one branch of native sparse attention. `branch_queries` explains the terms.

Few keys have very many rows each, so a key's rows are shared among programs, which write parts of its gradient.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.attention.softmax import HIDDEN, key_step, load_terms
from popcorn.impls.triton.attention.tiles import first_row, load_rows, place, product, store_rows
from popcorn.impls.triton.common.activation_functions import LOG2_E


@triton.jit
def _load_queries(
    Q, DOut, Terms, row, inside, DIM: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr
):
    q, dout = load_rows(Q, row, inside, DIM, WIDTH), load_rows(DOut, row, inside, V_DIM, V_WIDTH)
    lse, delta = load_terms(Terms, row, inside)
    return q, dout, lse, delta


@triton.jit
def _rows_seeing(key, seq, kv_seq, stride, window, GROUP: tl.constexpr):
    """The half-open range of a lane's query rows that see a key."""
    key = key.to(tl.int64)
    start = tl.minimum((key + 1) * stride - 1, seq)
    stop = tl.where(key + window < kv_seq, tl.minimum((key + 1 + window) * stride - 1, seq), seq)
    return start.to(tl.int32) * GROUP, stop.to(tl.int32) * GROUP


@Launcher
@triton.jit(do_not_specialize=["seq", "kv_seq", "lanes", "stride", "window", "parts"])
def band_key_kernel(
    Q, K, V, DOut, Terms, DK, DV, seq, kv_seq, lanes, stride, window, parts, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """DK and DV are [batch, kv_seq, heads, parts, ...]."""
    lane, turn = place(tl.program_id(0), lanes, tl.cdiv(kv_seq, KEYS) * parts, 4)
    start, part = turn // parts * KEYS, turn % parts
    key = start + tl.arange(0, KEYS)
    key_row = first_row(lane, kv_seq, HEADS) + key.to(tl.int64) * HEADS
    k, v = load_rows(K, key_row, key < kv_seq, DIM, WIDTH), load_rows(V, key_row, key < kv_seq, V_DIM, V_WIDTH)
    key_start, key_stop = _rows_seeing(key, seq, kv_seq, stride, window, GROUP)
    lowest, shared_stop = _rows_seeing(start, seq, kv_seq, stride, window, GROUP)
    shared_start, highest = _rows_seeing(tl.minimum(start + KEYS, kv_seq) - 1, seq, kv_seq, stride, window, GROUP)
    share = tl.cdiv(tl.cdiv(highest - lowest, ROWS), parts) * ROWS
    first = first_row(lane, seq, HEADS) * GROUP

    dk, dv = tl.zeros((KEYS, WIDTH), tl.float32), tl.zeros((KEYS, V_WIDTH), tl.float32)
    for at in range(lowest + part * share, tl.minimum(lowest + (part + 1) * share, highest), ROWS):
        index = at + tl.arange(0, ROWS)
        row = first + index + (index // GROUP).to(tl.int64) * ((HEADS - 1) * GROUP)
        q, dout, lse, delta = _load_queries(Q, DOut, Terms, row, index < highest, DIM, WIDTH, V_DIM, V_WIDTH)
        scores = product(k, tl.trans(q))
        if (at < shared_start) | (at + ROWS > shared_stop):
            seen = (index[None, :] >= key_start[:, None]) & (index[None, :] < key_stop[:, None])
            scores = tl.where(seen, scores, HIDDEN)
        dlogits, dv = key_step(scores * (scale * LOG2_E) - lse[None, :], dout, v, delta, dv)
        dk = product(dlogits, q, dk)
    store_rows(DK, key_row * parts + part, key < kv_seq, dk * scale, DIM)
    store_rows(DV, key_row * parts + part, key < kv_seq, dv, V_DIM)


@Launcher
@triton.jit(do_not_specialize=["seq", "pieces", "piece_size"])
def chosen_key_kernel(
    Q, K, V, DOut, Terms, Counts, Firsts, Owners, Tokens, DK, DV, seq, pieces, piece_size, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Gathers one piece of `BlockTokens`, so no product is wasted. DK and DV are [lanes, pieces, BLOCK, DIM]."""
    PARTS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    slot = (tl.program_id(0) // PARTS).to(tl.int64)
    lane, piece, blocks = slot // pieces, (slot % pieces).to(tl.int32), tl.cdiv(seq, BLOCK)
    if piece >= tl.load(Firsts + lane * (blocks + 1) + blocks):
        return
    block = tl.load(Owners + slot)
    earlier = (piece - tl.load(Firsts + lane * (blocks + 1) + block)) * piece_size
    rows = tl.minimum(tl.load(Counts + lane * blocks + block) - earlier, piece_size) * GROUP
    within = tl.program_id(0) % PARTS * KEYS + tl.arange(0, KEYS)
    key, first = block * BLOCK + within, first_row(lane, seq, HEADS)
    key_row, inside = first + key.to(tl.int64) * HEADS, (within < BLOCK) & (key < seq)
    k, v = load_rows(K, key_row, inside, DIM, WIDTH), load_rows(V, key_row, inside, DIM, WIDTH)

    dk, dv = tl.zeros((KEYS, WIDTH), tl.float32), tl.zeros((KEYS, WIDTH), tl.float32)
    for at in range(0, rows, ROWS):
        index = at + tl.arange(0, ROWS)
        token = tl.load(Tokens + slot * piece_size + index // GROUP, index < rows, 0)
        row = (first + token.to(tl.int64) * HEADS) * GROUP + index % GROUP
        q, dout, lse, delta = _load_queries(Q, DOut, Terms, row, index < rows, DIM, WIDTH, DIM, WIDTH)
        scores = product(k, tl.trans(q))
        if earlier + at // GROUP < BLOCK:  # the list starts with all of the block's own tokens
            scores = tl.where((earlier + index // GROUP)[None, :] >= within[:, None], scores, HIDDEN)
        dlogits, dv = key_step(scores * (scale * LOG2_E) - lse[None, :], dout, v, delta, dv)
        dk = product(dlogits, q, dk)
    store_rows(DK, slot * BLOCK + within, inside, dk * scale, DIM)
    store_rows(DV, slot * BLOCK + within, inside, dv, DIM)


@Launcher
@triton.jit(do_not_specialize=["seq", "heads", "pieces", "parts"])
def collect_kernel(
    Firsts, Pieces, Means, Window, Out, seq, heads, pieces, parts,
    DIM: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The whole gradient of k or v, from the pieces, the block means and `parts` parts for the window, if any."""
    PARTS: tl.constexpr = (BLOCK + KEYS - 1) // KEYS
    slot, blocks = (tl.program_id(0) // PARTS).to(tl.int64), tl.cdiv(seq, BLOCK)
    lane, block = slot // blocks, slot % blocks
    within, channel = tl.program_id(0) % PARTS * KEYS + tl.arange(0, KEYS), tl.arange(0, WIDTH)
    key = block * BLOCK + within
    row, inside = first_row(lane, seq, heads) + key * heads, (within < BLOCK) & (key < seq)
    mean = tl.load(Means + (first_row(lane, blocks, heads) + block * heads) * DIM + channel, channel < DIM, 0.0)
    total = tl.zeros((KEYS, WIDTH), tl.float32) + mean[None, :] / BLOCK
    Firsts += lane * (blocks + 1) + block
    for piece in tl.range(tl.load(Firsts), tl.load(Firsts + 1), num_stages=4):
        total += load_rows(Pieces, (lane * pieces + piece) * BLOCK + within, inside, DIM, WIDTH)
    for part in range(parts):
        total += load_rows(Window, row * parts + part, inside, DIM, WIDTH)
    store_rows(Out, row, inside, total, DIM)
