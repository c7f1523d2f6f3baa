# mypy: allow-untyped-defs, allow-incomplete-defs
"""Solves all the systems of a chunk together, by conjugate gradients, until what is left is rounding error."""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.common.tiles import put_share
from popcorn.impls.triton.recurrences.tiles import bounded_operand, load_tile, product, store_tile
from popcorn.impls.triton.ridge.statistics import BETA, FROM_START, decays_within, gate_row, own_chunk

_STEPS_FOR_EACH_ROW = tl.constexpr(8)  # exact arithmetic needs at most one; rounding delays convergence


@triton.jit
def _tolerance(dtype: tl.constexpr):
    """Of a residual, relative to its right-hand side: a fraction of the rounding that results get anyway."""
    return 2.0**-9 if dtype == tl.bfloat16 else 2.0**-12 if dtype == tl.float16 else 2.0**-22


@triton.jit
def _peaks(x):
    """Each row's largest magnitude, or a tiny number for a row of zeros."""
    return tl.maximum(tl.max(tl.abs(x), 1), 1e-30)


@triton.jit
def _solve(rhs, k, first, from_start, weights, lamb, DIM: tl.constexpr):
    """The rows x_t with M_t x_t = rhs_t, for which `first` is Aᵀ.

    Channels are scaled so that the ridge is the identity, which makes all eigenvalues 1 but those of the recent keys.
    Operands are scaled into the range of float16, as the 8 bits of bfloat16 would not do for long keys.
    """
    dtype: tl.constexpr = k.dtype
    roots = tl.rsqrt(lamb)
    first, keys = first * roots[:, None] * roots[None, :], k.to(tl.float32) * roots[None, :]
    first_peak, key_peak = tl.max(_peaks(first), 0), tl.max(_peaks(keys), 0)
    first, keys = bounded_operand(first * (1 / first_peak), dtype), bounded_operand(keys * (1 / key_peak), dtype)
    # Each system is divided by `size`, so that its keys' weights are at most 1.
    size = tl.maximum(key_peak * key_peak, 1e-8)
    from_start, ridge = from_start * (first_peak / size), 1 / size
    weights = bounded_operand(weights * (key_peak * key_peak / size), dtype)

    r = rhs * roots[None, :]
    peaks = _peaks(r)
    r *= (1 / peaks)[:, None]
    x, p, energy = tl.zeros_like(r), bounded_operand(r, dtype), tl.sum(r * r, 1)
    enough, steps = energy * (_tolerance(dtype) * _tolerance(dtype)), 0
    while (tl.max((energy > enough).to(tl.int32), 0) > 0) & (steps < _STEPS_FOR_EACH_ROW * DIM):
        along = product(p, tl.trans(keys)).to(p.dtype) * weights
        image = product(along, keys, product(p, first) * from_start[:, None] + p.to(tl.float32) * ridge)
        active = energy > enough
        length = tl.where(active, energy / tl.sum(p.to(tl.float32) * image, 1), 0.0)[:, None]
        x += length * p.to(tl.float32)
        r -= length * image
        before, energy = energy, tl.sum(r * r, 1)
        p = (r + tl.where(active, energy / before, 0.0)[:, None] * p.to(tl.float32)).to(p.dtype)
        steps += 1
    return x * (peaks * ridge)[:, None] * roots[None, :]


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def forward_kernel(
    Q, K, V, Lamb, Gates, Offsets, A, B, X, Out, seq, sequences,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """X may be None."""
    dtype: tl.constexpr = Q.dtype.element_ty
    place, head, first, count = own_chunk(Offsets, seq, sequences, HEADS, CHUNK)
    token, channel, rows = tl.arange(0, CHUNK)[:, None], tl.arange(0, WIDTH), tl.where(count > 0, DIM, 0)
    q = load_tile(Q, first, count, token, channel[None, :], HEADS, DIM).to(tl.float32)
    k = load_tile(K, first, count, token, channel[None, :], HEADS, DIM)
    a = load_tile(A, place * DIM, rows, channel[None, :], channel[:, None], 1, DIM)
    lamb = tl.load(Lamb + head * DIM + channel, channel < DIM, 1.0).to(tl.float32)
    weights = decays_within(Gates, place, dtype, CHUNK) * gate_row(Gates, place, BETA, CHUNK)[None, :]
    from_start = gate_row(Gates, place, FROM_START, CHUNK)
    x = _solve(q, k, a, from_start, weights, lamb, DIM).to(dtype)
    if X is not None:
        store_tile(X, first, count, token, channel[None, :], HEADS, DIM, x)
    out = product(x, load_tile(B, place * DIM, rows, channel[:, None], channel[None, :], 1, DIM)) * from_start[:, None]
    # The weights are found again, as the solve has no registers to keep them in.
    weights = decays_within(Gates, place, dtype, CHUNK) * gate_row(Gates, place, BETA, CHUNK)[None, :]
    v = load_tile(V, first, count, token, channel[None, :], HEADS, DIM)
    out = product((product(x, tl.trans(k)) * weights).to(dtype), v, out)
    store_tile(Out, first, count, token, channel[None, :], HEADS, DIM, out)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def backward_kernel(
    DOut, K, V, Lamb, Gates, Offsets, A, B, X, Y, DFromStart, DLamb, DLambs, seq, sequences,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Finds y, the gradient of γ, and the chunk's share of that of λ."""
    dtype: tl.constexpr = K.dtype.element_ty
    place, head, first, count = own_chunk(Offsets, seq, sequences, HEADS, CHUNK)
    token, channel, rows = tl.arange(0, CHUNK)[:, None], tl.arange(0, WIDTH), tl.where(count > 0, DIM, 0)
    d_out = load_tile(DOut, first, count, token, channel[None, :], HEADS, DIM)
    k = load_tile(K, first, count, token, channel[None, :], HEADS, DIM)
    v = load_tile(V, first, count, token, channel[None, :], HEADS, DIM)
    weights = decays_within(Gates, place, dtype, CHUNK) * gate_row(Gates, place, BETA, CHUNK)[None, :]
    from_start = gate_row(Gates, place, FROM_START, CHUNK)
    dx = product(d_out, tl.trans(load_tile(B, place * DIM, rows, channel[:, None], channel[None, :], 1, DIM)))
    d_from_start = tl.sum(dx * load_tile(X, first, count, token, channel[None, :], HEADS, DIM), 1)
    dx = product((product(d_out, tl.trans(v)) * weights).to(dtype), k, dx * from_start[:, None])
    a = load_tile(A, place * DIM, rows, channel[:, None], channel[None, :], 1, DIM)
    lamb = tl.load(Lamb + head * DIM + channel, channel < DIM, 1.0).to(tl.float32)
    y = _solve(dx, k, a, from_start, weights, lamb, DIM)
    store_tile(Y, first, count, token, channel[None, :], HEADS, DIM, y)
    x = load_tile(X, first, count, token, channel[None, :], HEADS, DIM).to(tl.float32)
    slot, slots = tl.program_id(0) // HEADS, tl.num_programs(0) // HEADS
    put_share(DLamb, DLambs, slot, slots, HEADS * DIM, 0, head * DIM + channel, -tl.sum(x * y, 0), channel < DIM)
    a = load_tile(A, place * DIM, rows, channel[:, None], channel[None, :], 1, DIM)
    d_from_start -= tl.sum(product(y.to(dtype), a.to(dtype)) * x, 1)
    tl.store(DFromStart + place * CHUNK + tl.arange(0, CHUNK), d_from_start)
