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
def _narrow(x, dtype: tl.constexpr):
    """`bounded_operand`. Told that the halves come in pairs, the compiler keeps two in a register."""
    if dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.float16, is_pure=True, pack=2)
    return bounded_operand(x, dtype)


@triton.jit
def _wide(x, dtype: tl.constexpr):
    """x in float32, converted anew at each use, where the compiler would keep the wide copy in registers."""
    if dtype == tl.bfloat16:
        unpack: tl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
        x = tl.inline_asm_elementwise(unpack, "=r,=r,r", [x], tl.float32, is_pure=False, pack=2)
    return x.to(tl.float32)


@triton.jit
def _systems(
    K,
    Lamb,
    A,
    place,
    head,
    first,
    count,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A and the keys as operands, the peaks that they were divided by, and the factor of each channel.

    Channels are scaled so that the ridge is the identity, which makes all eigenvalues 1 but those of the recent keys.
    The operands are scaled into the range of float16, as the 8 bits of bfloat16 would not do for long keys.
    """
    dtype: tl.constexpr = K.dtype.element_ty
    channel, rows = tl.arange(0, WIDTH), tl.where(count > 0, DIM, 0)
    roots = tl.rsqrt(tl.load(Lamb + head * DIM + channel, channel < DIM, 1.0).to(tl.float32))
    diagonal = tl.load(A + place * (DIM * DIM) + channel * (DIM + 1), channel < rows, 0.0)
    a_peak = tl.maximum(tl.max(diagonal * roots * roots, 0), 1e-30)
    a = load_tile(A, place * DIM, rows, channel[:, None], channel[None, :], 1, DIM)
    a = bounded_operand(a * (roots / a_peak)[:, None] * roots[None, :], dtype)
    keys = load_tile(K, first, count, tl.arange(0, CHUNK)[:, None], channel[None, :], HEADS, DIM) * roots[None, :]
    key_peak = tl.max(_peaks(keys), 0)
    return a, bounded_operand(keys * (1 / key_peak), dtype), a_peak, key_peak, roots


@triton.jit
def _solve(rhs, a, keys, a_peak, key_peak, roots, from_start, weights, dtype: tl.constexpr, DIM: tl.constexpr):
    """The rows x_t with x_t M_t = rhs_t. Rounding the residual only changes the right-hand side by as much."""
    size = tl.maximum(key_peak * key_peak, 1e-8)  # each system is divided by this, so its keys' weights are at most 1
    from_start, ridge = from_start * (a_peak / size), 1 / size
    weights = _narrow(weights * (key_peak * key_peak / size), dtype)
    rhs *= roots[None, :]
    peaks = _peaks(rhs)
    rhs *= (1 / peaks)[:, None]
    x, r, energy = tl.zeros_like(rhs), _narrow(rhs, dtype), tl.sum(rhs * rhs, 1)
    p, enough, steps = r, energy * (_tolerance(dtype) * _tolerance(dtype)), 0
    while (tl.max((energy > enough).to(tl.int32), 0) > 0) & (steps < _STEPS_FOR_EACH_ROW * DIM):
        along = product(p, tl.trans(keys)).to(p.dtype) * weights
        image = product(along, keys, product(p, a) * from_start[:, None] + _wide(p, dtype) * ridge)
        active = energy > enough
        length = tl.where(active, energy / tl.sum(_wide(p, dtype) * image, 1), 0.0)[:, None]
        left = _wide(r, dtype) - length * image
        r, before, energy = _narrow(left, dtype), energy, tl.sum(left * left, 1)
        direction = _wide(p, dtype)
        x += length * direction
        p = _narrow(left + tl.where(active, energy / before, 0.0)[:, None] * direction, dtype)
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
    a, keys, a_peak, key_peak, roots = _systems(K, Lamb, A, place, head, first, count, HEADS, DIM, CHUNK, WIDTH)
    q = load_tile(Q, first, count, token, channel[None, :], HEADS, DIM).to(tl.float32)
    weights = decays_within(Gates, place, dtype, CHUNK) * gate_row(Gates, place, BETA, CHUNK)[None, :]
    from_start = gate_row(Gates, place, FROM_START, CHUNK)
    x = _solve(q, tl.trans(a), keys, a_peak, key_peak, roots, from_start, weights, dtype, DIM).to(dtype)
    if X is not None:
        store_tile(X, first, count, token, channel[None, :], HEADS, DIM, x)
    out = product(x, load_tile(B, place * DIM, rows, channel[:, None], channel[None, :], 1, DIM)) * from_start[:, None]
    # The weights are found again, as the solve has no registers to keep them in.
    weights = decays_within(Gates, place, dtype, CHUNK) * gate_row(Gates, place, BETA, CHUNK)[None, :]
    v = load_tile(V, first, count, token, channel[None, :], HEADS, DIM)
    k = load_tile(K, first, count, token, channel[None, :], HEADS, DIM)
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
    a, keys, a_peak, key_peak, roots = _systems(K, Lamb, A, place, head, first, count, HEADS, DIM, CHUNK, WIDTH)
    d_out = load_tile(DOut, first, count, token, channel[None, :], HEADS, DIM)
    weights = decays_within(Gates, place, dtype, CHUNK) * gate_row(Gates, place, BETA, CHUNK)[None, :]
    from_start = gate_row(Gates, place, FROM_START, CHUNK)
    dx = product(d_out, tl.trans(load_tile(B, place * DIM, rows, channel[:, None], channel[None, :], 1, DIM)))
    d_from_start = tl.sum(dx * load_tile(X, first, count, token, channel[None, :], HEADS, DIM), 1)
    k = load_tile(K, first, count, token, channel[None, :], HEADS, DIM)
    v = load_tile(V, first, count, token, channel[None, :], HEADS, DIM)
    dx = product((product(d_out, tl.trans(v)) * weights).to(dtype), k, dx * from_start[:, None])
    y = _solve(dx, a, keys, a_peak, key_peak, roots, from_start, weights, dtype, DIM)
    store_tile(Y, first, count, token, channel[None, :], HEADS, DIM, y)
    x = load_tile(X, first, count, token, channel[None, :], HEADS, DIM).to(tl.float32)
    slot, slots = tl.program_id(0) // HEADS, tl.num_programs(0) // HEADS
    put_share(DLamb, DLambs, slot, slots, HEADS * DIM, 0, head * DIM + channel, -tl.sum(x * y, 0), channel < DIM)
    scaled = y / roots[None, :]
    peaks = _peaks(scaled)
    image = product(bounded_operand(scaled * (1 / peaks)[:, None], dtype), a)
    d_from_start -= tl.sum(image * x / roots[None, :], 1) * (peaks * a_peak)
    tl.store(DFromStart + place * CHUNK + tl.arange(0, CHUNK), d_from_start)
