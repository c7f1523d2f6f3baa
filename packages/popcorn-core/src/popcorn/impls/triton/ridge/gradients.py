# mypy: allow-untyped-defs, allow-incomplete-defs
"""The gradients of each chunk's keys, values and gates."""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.recurrences.tiles import load_tile, product, store_tile
from popcorn.impls.triton.ridge.solve import row_products
from popcorn.impls.triton.ridge.statistics import (
    ACROSS,
    BETA,
    FROM_START,
    TO_END,
    decays_within,
    gate_row,
    gates_at,
    is_precise,
    own_chunk,
)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def gradients_kernel(
    K, V, X, Y, DOut, Gates, Offsets, DA, DB, DAcross, DFromStart, Held, DK, DV, DG, DBeta, seq, sequences,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    PARTS: tl.constexpr,
):  # fmt: skip
    """Tiles of pairs have ROWS writing tokens j along their rows, and the reading token t along their columns.

    DA has minus the transpose of the gradient of A, which is symmetric. The sums of the pairs wait in Held, as the
    compiler would put them off to the end, and spill their terms. Its rows have β's gradient through the chunk's own
    reads and through later ones, the pairs summed over t, and those summed over each block of j.
    """
    dtype: tl.constexpr = X.dtype.element_ty
    if dtype == tl.float32:  # noqa: SIM102 - this is known to the compiler
        if not is_precise(Gates, CHUNK):
            return
    place, _, first, count = own_chunk(Offsets, seq, sequences, HEADS, CHUNK)
    token, channel, rows = tl.arange(0, CHUNK), tl.arange(0, WIDTH), tl.where(count > 0, DIM, 0)
    every, t, whole = token[:, None], token[None, :], channel[None, :]
    Own = Held + place * ((3 + CHUNK // ROWS) * CHUNK)
    for block in tl.range(CHUNK // ROWS, num_stages=1):
        writer = block * ROWS + tl.arange(0, ROWS)
        j = writer[:, None]
        k = load_tile(K, first, count, j, whole, HEADS, DIM).to(dtype)
        v = load_tile(V, first, count, j, whole, HEADS, DIM).to(dtype)
        beta, to_end = gates_at(Gates, place, BETA, writer, CHUNK), gates_at(Gates, place, TO_END, writer, CHUNK)
        reads = product(k, tl.trans(load_tile(X, first, count, every, whole, HEADS, DIM)))
        d_out = load_tile(DOut, first, count, every, whole, HEADS, DIM).to(dtype)
        errors = product(v, tl.trans(d_out))
        errors -= product(k, tl.trans(load_tile(Y, first, count, every, whole, HEADS, DIM)))
        errors *= tl.trans(decays_within(Gates, place, token, writer, dtype, CHUNK))
        tl.store(Own + writer, tl.sum(errors * reads, 1))
        # A gate bears on the pairs with j < it ≤ t. Those of a token with itself would cancel, so they are left out.
        pairs = tl.where(j < t, errors * reads * beta[:, None], 0.0)
        tl.store(Own + (3 + block) * CHUNK + token, tl.sum(pairs, 0))
        tl.store(Own + 2 * CHUNK + writer, tl.sum(pairs, 1))
        reads = (reads * tl.trans(decays_within(Gates, place, token, writer, dtype, CHUNK)) * beta[:, None]).to(dtype)
        errors = (errors * beta[:, None]).to(dtype)

        if dtype == tl.float32:  # tiles are loaded again, as they would not fit in registers or shared memory
            k = load_tile(K, first, count, j, whole, HEADS, DIM).to(dtype)
            d_out = load_tile(DOut, first, count, every, whole, HEADS, DIM).to(dtype)
        written = (beta * to_end)[:, None]
        db = load_tile(DB, place * DIM, rows, channel[:, None], whole, 1, DIM)
        store_tile(DV, first, count, j, whole, HEADS, DIM, product(reads, d_out, product(k, db) * written))
        if dtype == tl.float32:
            db = load_tile(DB, place * DIM, rows, channel[:, None], whole, 1, DIM)
            k = load_tile(K, first, count, j, whole, HEADS, DIM).to(dtype)
            v = load_tile(V, first, count, j, whole, HEADS, DIM).to(dtype)
        through_b = product(v, tl.trans(db))
        d_written = row_products(through_b, k)
        # Until the last product, `total` is minus the gradient of k. A's part comes twice, once for each of its k.
        da = load_tile(DA, place * DIM, rows, channel[:, None], whole, 1, DIM)
        if dtype == tl.float32:
            total = product(k, da + tl.trans(da), -through_b)
        else:
            total = product(k, da, product(k, tl.trans(da), -through_b))
        tl.store(Own + CHUNK + writer, (d_written - row_products(total, k)) * (0.5 * to_end))
        total *= written
        total = product(reads, load_tile(Y, first, count, every, whole, HEADS, DIM), total)
        dk = product(errors, load_tile(X, first, count, every, whole, HEADS, DIM), -total)
        store_tile(DK, first, count, j, whole, HEADS, DIM, dk)

    tl.debug_barrier()  # other threads wrote Held
    d_sums = tl.load(DFromStart + place * CHUNK + token, token < count, 0.0) * gate_row(Gates, place, FROM_START, CHUNK)
    d_sums -= tl.load(Own + 2 * CHUNK + token)
    for block in tl.static_range(CHUNK // ROWS):
        d_sums += tl.load(Own + (3 + block) * CHUNK + token)
    d_written = tl.load(Own + CHUNK + token)
    d_across = tl.sum(tl.load(DAcross + place * PARTS + tl.arange(0, PARTS), count > 0, 0.0), 0)
    dg = tl.sum(tl.where(t >= every, d_sums[None, :], (d_written * gate_row(Gates, place, BETA, CHUNK))[None, :]), 1)
    dg += d_across * gate_row(Gates, place, ACROSS, CHUNK)
    tl.store(DG + first + token * HEADS, dg, token < count)
    tl.store(DBeta + first + token * HEADS, tl.load(Own + token) + d_written, token < count)
