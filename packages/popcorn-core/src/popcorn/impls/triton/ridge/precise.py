# mypy: allow-untyped-defs, allow-incomplete-defs
"""The solves in float32, for float32 inputs and for ill-conditioned heads. A program takes ROWS tokens at a time."""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.common.tiles import put_share
from popcorn.impls.triton.recurrences.tiles import load_tile, product, store_tile
from popcorn.impls.triton.ridge.statistics import (
    FROM_START,
    gates_at,
    is_precise,
    load_diagonal,
    load_ridge,
    own_chunk,
    weights_within,
)

_TOLERANCE = tl.constexpr(2.0**-22)  # of a residual, relative to its right-hand side
# Exact arithmetic needs at most one step for each row. Rounding delays that where decay has spread the eigenvalues.
_STEPS_FOR_EACH_ROW = tl.constexpr(32)
# Beside the diagonal of A, a smaller λ is lost in A's rounding, which would leave the system indefinite.
_LEAST_RIDGE = tl.constexpr(2.0**-20)


@triton.jit
def _load_wide(X, first, rows, row, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    return load_tile(X, first, rows, row[:, None], tl.arange(0, WIDTH)[None, :], HEADS, DIM).to(tl.float32)


@triton.jit
def _solve(rhs, a, diagonal, k, weights, from_start, ridge, DIM: tl.constexpr):
    """The rows x_t with x_t M_t = rhs_t, by conjugate gradients with M_t's diagonal as the preconditioner."""
    diagonals = product(weights, k * k, from_start * diagonal[None, :])
    ridges = tl.maximum(ridge[None, :], _LEAST_RIDGE * diagonals)
    inverses, peaks = 1 / (diagonals + ridges), tl.maximum(tl.max(tl.abs(rhs), 1), 1e-30)[:, None]
    r = rhs / peaks
    p = r * inverses
    x, energy = 0 * p, tl.sum(r * p, 1)  # which keeps a NaN
    enough, steps = energy * (_TOLERANCE * _TOLERANCE), 0
    while (tl.max((energy > enough).to(tl.int32), 0) > 0) & (steps < _STEPS_FOR_EACH_ROW * DIM):
        image = product(product(p, tl.trans(k)) * weights, k, product(p, a) * from_start + p * ridges)
        curvature = tl.sum(p * image, 1)
        active = (energy > enough) & (curvature > 0)
        length = tl.where(active, energy / curvature, 0.0)[:, None]
        x, r = x + length * p, r - length * image
        before, energy = energy, tl.where(active, tl.sum(r * inverses * r, 1), 0.0)
        p = r * inverses + tl.where(active, energy / before, 0.0)[:, None] * p
        steps += 1
    return x * peaks


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def forward_kernel(
    Q, K, V, Lamb, Gates, Offsets, A, B, X, Out, seq, sequences,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    if not is_precise(Gates, CHUNK):
        return
    place, head, first, count = own_chunk(Offsets, seq, sequences, HEADS, CHUNK)
    j, channel = tl.arange(0, CHUNK), tl.arange(0, WIDTH)
    for row in tl.range(0, count, ROWS, num_stages=1):
        t = row + tl.arange(0, ROWS)
        from_start = gates_at(Gates, place, FROM_START, t, CHUNK)[:, None]
        weights = weights_within(Gates, place, t, tl.float32, CHUNK)
        k = _load_wide(K, first, count, j, HEADS, DIM, WIDTH)
        a, diagonal = _load_wide(A, place * DIM, DIM, channel, 1, DIM, WIDTH), load_diagonal(A, place, DIM, DIM, WIDTH)
        q = _load_wide(Q, first, count, t, HEADS, DIM, WIDTH)
        x = _solve(q, tl.trans(a), diagonal, k, weights, from_start, load_ridge(Lamb, head, channel, DIM), DIM)
        store_tile(X, first, count, t[:, None], channel[None, :], HEADS, DIM, x)
        reads = product(x, tl.trans(k)) * weights
        out = product(x, _load_wide(B, place * DIM, DIM, channel, 1, DIM, WIDTH)) * from_start
        out = product(reads, _load_wide(V, first, count, j, HEADS, DIM, WIDTH), out)
        store_tile(Out, first, count, t[:, None], channel[None, :], HEADS, DIM, out)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def backward_kernel(
    DOut, K, V, Lamb, Gates, Offsets, A, B, X, Y, DQ, DFromStart, DLamb, DLambs, seq, sequences,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Finds y, which DQ gets in its own dtype, the gradient of γ, and the chunk's share of that of λ."""
    if not is_precise(Gates, CHUNK):
        return
    place, head, first, count = own_chunk(Offsets, seq, sequences, HEADS, CHUNK)
    j, channel, d_lamb = tl.arange(0, CHUNK), tl.arange(0, WIDTH), tl.zeros((WIDTH,), tl.float32)
    for row in tl.range(0, count, ROWS, num_stages=1):
        t = row + tl.arange(0, ROWS)
        from_start = gates_at(Gates, place, FROM_START, t, CHUNK)[:, None]
        weights = weights_within(Gates, place, t, tl.float32, CHUNK)
        k = _load_wide(K, first, count, j, HEADS, DIM, WIDTH)
        d_out = _load_wide(DOut, first, count, t, HEADS, DIM, WIDTH)
        through_b = product(d_out, tl.trans(_load_wide(B, place * DIM, DIM, channel, 1, DIM, WIDTH)))
        d_reads = product(d_out, tl.trans(_load_wide(V, first, count, j, HEADS, DIM, WIDTH))) * weights
        dx = product(d_reads, k, through_b * from_start)
        a, diagonal = _load_wide(A, place * DIM, DIM, channel, 1, DIM, WIDTH), load_diagonal(A, place, DIM, DIM, WIDTH)
        y = _solve(dx, a, diagonal, k, weights, from_start, load_ridge(Lamb, head, channel, DIM), DIM)
        store_tile(Y, first, count, t[:, None], channel[None, :], HEADS, DIM, y)
        store_tile(DQ, first, count, t[:, None], channel[None, :], HEADS, DIM, y)
        x = _load_wide(X, first, count, t, HEADS, DIM, WIDTH)
        d_lamb -= tl.sum(x * y, 0)
        tl.store(DFromStart + place * CHUNK + t, tl.sum((through_b - product(y, a)) * x, 1))
    slot, slots = tl.program_id(0) // HEADS, tl.num_programs(0) // HEADS
    put_share(DLamb, DLambs, slot, slots, HEADS * DIM, 0, head * DIM + channel, d_lamb, channel < DIM)
