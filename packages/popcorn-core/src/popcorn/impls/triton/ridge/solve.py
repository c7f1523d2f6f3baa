# mypy: allow-untyped-defs, allow-incomplete-defs
"""Solves all the systems of a chunk together, by conjugate gradients with float16 operands.

A chunk that is too ill-conditioned for those is marked, and gets a right-hand side of zeros, which takes no steps.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.common.tiles import put_share
from popcorn.impls.triton.recurrences.tiles import load_tile, product, store_tile
from popcorn.impls.triton.ridge.condition import MOST_CONDITION, condition_of_state
from popcorn.impls.triton.ridge.statistics import (
    A_PEAK,
    FROM_START,
    GATE_ROWS,
    ILL,
    KEY_CONDITION,
    KEY_PEAK,
    gate_row,
    gates_at,
    load_diagonal,
    own_chunk,
    weights_within,
)

_SPREAD = tl.constexpr(1024.0)  # a solution is no longer than its right-hand side, and may be far shorter
_STEPS_FOR_EACH_ROW = tl.constexpr(8)  # exact arithmetic needs at most one; rounding delays convergence


@triton.jit
def _tolerance(dtype: tl.constexpr):
    """Of a residual, relative to its right-hand side: a fraction of the rounding that results get anyway."""
    return 2.0**-9 if dtype == tl.bfloat16 else 2.0**-12


@triton.jit
def _narrow(x, dtype: tl.constexpr):
    """x in float16. Told that the halves come in pairs, the compiler keeps two in a register."""
    if dtype == tl.bfloat16 and not tl.target_info.is_hip():
        x = tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.float16, is_pure=True, pack=2)
    return x.to(tl.float16)


@triton.jit
def _wide(x, dtype: tl.constexpr):
    """x in float32, converted anew at each use, where the compiler would keep the wide copy in registers."""
    if dtype == tl.bfloat16 and not tl.target_info.is_hip():
        unpack: tl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
        x = tl.inline_asm_elementwise(unpack, "=r,=r,r", [x], tl.float32, is_pure=False, pack=2)
    return x.to(tl.float32)


@triton.jit
def row_products(sums, rows):
    """Each row of a product's sums times that of a tile from memory. Matrix units take a 16-bit one in any layout."""
    if rows.dtype == tl.float32:
        terms = sums * rows
    else:
        token = tl.arange(0, rows.shape[0])
        terms = tl.where(token[:, None] == token[None, :], product(sums.to(rows.dtype), tl.trans(rows)), 0.0)
    return tl.sum(terms, 1)


@triton.jit
def _load_roots(Roots, row, WIDTH: tl.constexpr):
    return tl.load(Roots + row * WIDTH + tl.arange(0, WIDTH))[None, :]


@triton.jit
def _solve(rhs, a, keys, weights, Gates, place, dtype: tl.constexpr, DIM: tl.constexpr):
    """The rows x_t with x_t M_t = rhs_t in scaled channels, as rows that fit float16 and a factor for each.

    Rounding the residual only changes the right-hand side by as much.
    """
    # Each system is divided by the square of the keys' peak, so that their weights are at most 1.
    key_peak, weights = gate_row(Gates, place, KEY_PEAK, keys.shape[0]), _narrow(weights, dtype)
    ridge = 1 / (key_peak * key_peak)
    of_a = gate_row(Gates, place, FROM_START, keys.shape[0]) * gate_row(Gates, place, A_PEAK, keys.shape[0]) * ridge
    peaks = tl.maximum(tl.max(tl.abs(rhs), 1), 1e-30)
    rhs *= (1 / peaks)[:, None]
    x, r, energy = tl.zeros_like(rhs), _narrow(rhs, dtype), tl.sum(rhs * rhs, 1)
    p, enough, steps = r, energy * (_tolerance(dtype) * _tolerance(dtype)), 0
    while (tl.max((energy > enough).to(tl.int32), 0) > 0) & (steps < _STEPS_FOR_EACH_ROW * DIM):
        along = product(p, tl.trans(keys)).to(p.dtype) * weights
        image = product(along, keys, product(p, a) * of_a[:, None] + _wide(p, dtype) * ridge[:, None])
        active = energy > enough
        length = tl.where(active, energy / tl.sum(_wide(p, dtype) * image, 1), 0.0)[:, None]
        left = _wide(r, dtype) - length * image
        r, before, energy = _narrow(left, dtype), energy, tl.sum(left * left, 1)
        direction = _wide(p, dtype)
        x += length * direction
        p = _narrow(left + tl.where(active, energy / before, 0.0)[:, None] * direction, dtype)
        steps += 1
    return x * (ridge * _SPREAD)[:, None], peaks * (1 / _SPREAD)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def forward_kernel(
    Q, V, Gates, Offsets, Keys, Roots, A, B, X, Out, seq, sequences,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """X may be None."""
    dtype: tl.constexpr = Q.dtype.element_ty
    place, head, first, count = own_chunk(Offsets, seq, sequences, HEADS, CHUNK)
    token, channel, rows = tl.arange(0, CHUNK)[:, None], tl.arange(0, WIDTH), tl.where(count > 0, DIM, 0)
    a = load_tile(A, place * DIM, rows, channel[:, None], channel[None, :], 1, DIM)
    keys = load_tile(Keys, place * CHUNK, CHUNK, token, channel[None, :], 1, WIDTH)
    condition = condition_of_state(a, load_diagonal(A, place, rows, DIM, WIDTH)) * gate_row(Gates, place, A_PEAK, CHUNK)
    condition = condition * gate_row(Gates, place, FROM_START, CHUNK) + gate_row(Gates, place, KEY_CONDITION, CHUNK)
    fits = tl.min((condition <= MOST_CONDITION).to(tl.int32), 0) > 0  # a NaN does not
    tl.store(Gates + (place * GATE_ROWS + ILL) * CHUNK, tl.where(fits, 0.0, 1.0))
    rhs = load_tile(Q, first, count, token, channel[None, :], HEADS, DIM) * _load_roots(Roots, 2 * head, WIDTH)
    weights = weights_within(Gates, place, tl.arange(0, CHUNK), dtype, CHUNK)
    scaled, factors = _solve(tl.where(fits, rhs, 0.0), tl.trans(a), keys, weights, Gates, place, dtype, DIM)
    reads = (
        product(scaled.to(keys.dtype), tl.trans(keys)) * (factors * gate_row(Gates, place, KEY_PEAK, CHUNK))[:, None]
    )
    x = (scaled * factors[:, None] * _load_roots(Roots, 2 * head, WIDTH)).to(dtype)
    if X is not None:
        store_tile(X, first, count, token, channel[None, :], HEADS, DIM, x)
    # The weights are found again, as the solve has no registers to keep them in.
    reads *= weights_within(Gates, place, tl.arange(0, CHUNK), dtype, CHUNK)
    out = product(x, load_tile(B, place * DIM, rows, channel[:, None], channel[None, :], 1, DIM))
    out *= gate_row(Gates, place, FROM_START, CHUNK)[:, None]
    out = product(reads.to(dtype), load_tile(V, first, count, token, channel[None, :], HEADS, DIM), out)
    store_tile(Out, first, count, token, channel[None, :], HEADS, DIM, out)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def backward_kernel(
    DOut, K, V, Gates, Offsets, Keys, Roots, A, B, X, Y, DFromStart, DLamb, DLambs, seq, sequences,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Finds y, the gradient of γ, and the chunk's share of that of λ."""
    dtype: tl.constexpr = K.dtype.element_ty
    place, head, first, count = own_chunk(Offsets, seq, sequences, HEADS, CHUNK)
    token, channel, rows = tl.arange(0, CHUNK)[:, None], tl.arange(0, WIDTH), tl.where(count > 0, DIM, 0)
    d_out = load_tile(DOut, first, count, token, channel[None, :], HEADS, DIM)
    dx = product(d_out, tl.trans(load_tile(B, place * DIM, rows, channel[:, None], channel[None, :], 1, DIM)))
    d_from_start = row_products(dx, load_tile(X, first, count, token, channel[None, :], HEADS, DIM))
    weights = weights_within(Gates, place, tl.arange(0, CHUNK), dtype, CHUNK)
    d_reads = product(d_out, tl.trans(load_tile(V, first, count, token, channel[None, :], HEADS, DIM))) * weights
    dx *= gate_row(Gates, place, FROM_START, CHUNK)[:, None]
    dx = product(d_reads.to(dtype), load_tile(K, first, count, token, channel[None, :], HEADS, DIM), dx)
    a = load_tile(A, place * DIM, rows, channel[:, None], channel[None, :], 1, DIM)
    keys = load_tile(Keys, place * CHUNK, CHUNK, token, channel[None, :], 1, WIDTH)
    rhs = tl.where(gates_at(Gates, place, ILL, 0, CHUNK) == 0, dx * _load_roots(Roots, 2 * head, WIDTH), 0.0)
    scaled, factors = _solve(rhs, a, keys, weights, Gates, place, dtype, DIM)
    rounded = scaled.to(a.dtype)
    y = (scaled * factors[:, None] * _load_roots(Roots, 2 * head, WIDTH)).to(dtype)
    store_tile(Y, first, count, token, channel[None, :], HEADS, DIM, y)
    x = load_tile(X, first, count, token, channel[None, :], HEADS, DIM)
    slot, slots = tl.program_id(0) // HEADS, tl.num_programs(0) // HEADS
    d_lamb = -tl.sum(x.to(tl.float32) * y.to(tl.float32), 0)
    put_share(DLamb, DLambs, slot, slots, HEADS * DIM, 0, head * DIM + channel, d_lamb, channel < DIM)
    factors *= gate_row(Gates, place, A_PEAK, CHUNK)
    image = product(rounded, a) * factors[:, None] * _load_roots(Roots, 2 * head + 1, WIDTH)
    tl.store(DFromStart + place * CHUNK + tl.arange(0, CHUNK), d_from_start - row_products(image, x))
