# mypy: allow-untyped-defs, allow-incomplete-defs
"""How much decays between two tokens of a chunk, however negative the gates are."""

import triton
import triton.language as tl

from popcorn.impls.triton.recurrences.tiles import bounded_operand, product

# With one gate a token, a chunk keeps rows of: the decays from its start and to its end, the two parts of the running
# sums, and its whole decay over and over, since Triton prefetches no scalars.
HEAD_ROWS = tl.constexpr(5)


@triton.jit
def _log2_decay(g):
    """log₂ of the decay. 2^−192 is already 0 in float32, and sums and products of such gates stay finite."""
    g = g.to(tl.float32) * 1.4426950408889634
    return tl.where(g < -192.0, -192.0, g)


@triton.jit
def sum_head_gates(g, Decays, CHUNK: tl.constexpr):
    """For one gate a token, fills a chunk's rows, and returns the running sums of log₂ of the decays in two parts.

    A difference of plain sums would lose the small gates
    after a huge one, but the coarse parts add up exactly.
    """
    token = tl.arange(0, CHUNK)
    g = _log2_decay(g)
    rounded = tl.ceil(g * 256) / 256
    coarse, fine = tl.cumsum(rounded, 0), tl.cumsum(g - rounded, 0)
    tl.store(Decays + token, tl.exp2(coarse + fine))
    tl.store(Decays + CHUNK + token, tl.exp2((tl.sum(rounded, 0) - coarse) + (tl.sum(g - rounded, 0) - fine)))
    tl.store(Decays + 2 * CHUNK + token, coarse)
    tl.store(Decays + 3 * CHUNK + token, fine)
    tl.store(Decays + 4 * CHUNK + token, tl.exp2(tl.sum(rounded, 0) + tl.sum(g - rounded, 0)))
    return coarse, fine


@triton.jit
def load_earlier(Row, token, at_start):
    """One of a chunk's rows as it stands before each token's own gate."""
    return tl.load(Row + token - 1, token > 0, at_start)


@triton.jit
def _decays_between(coarse_to, fine_to, coarse, fine, dtype: tl.constexpr):
    if dtype == tl.float32:
        exponent = (coarse_to[:, None] - coarse[None, :]) + (fine_to[:, None] - fine[None, :])
    else:
        exponent = (coarse_to + fine_to)[:, None] - (coarse + fine)[None, :]
    return tl.exp2(exponent)


@triton.jit
def pair_decays(coarse, fine, dtype: tl.constexpr):
    """The decay from j to t at (t, j). Above the diagonal it may be infinite."""
    return _decays_between(coarse, fine, coarse, fine, dtype)


@triton.jit
def early_pair_decays(Decays, coarse, fine, dtype: tl.constexpr, CHUNK: tl.constexpr):
    """The decay from j to t − 1 at (t, j), from the rows that `sum_head_gates` filled."""
    token = tl.arange(0, CHUNK)
    coarse_to, fine_to = load_earlier(Decays + 2 * CHUNK, token, 0.0), load_earlier(Decays + 3 * CHUNK, token, 0.0)
    return _decays_between(coarse_to, fine_to, coarse, fine, dtype)


@triton.jit
def _headroom(dtype: tl.constexpr):
    """log₂ of the largest factor that an operand may carry.

    bfloat16 then still has 16 decades for the operand. float16 lacks the range, and float32 needs accurate exponents.
    """
    return 72.0 if dtype == tl.bfloat16 else 6.0


@triton.jit
def channel_gates(g, dtype: tl.constexpr):
    """Gates as an operand, since matrix units sum them. No term cancels, so their rounding stays a relative error."""
    return bounded_operand(_log2_decay(g), dtype)


@triton.jit
def half_sums(gates, CHUNK: tl.constexpr):
    """Each channel's gates summed over the first half of the chunk, and over the second."""
    halves = tl.sum(gates.to(tl.float32).reshape(2, CHUNK // 2, gates.shape[1]), 1)
    return tl.split(tl.trans(halves))


@triton.jit
def is_mild(first_half, second_half, dtype: tl.constexpr):
    """Whether the factors of `split_decays` at the chunk's middle would serve all pairs."""
    return tl.min(tl.minimum(first_half, second_half), 0) >= -_headroom(dtype)


@triton.jit
def channel_decays(gates, CHUNK: tl.constexpr, EARLY: tl.constexpr = False):
    """The decays from the chunk's start and to its end. With EARLY the former stops before each token's own gate."""
    row, col = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    passed = col < row if EARLY else col <= row
    return tl.exp2(product(passed.to(gates.dtype), gates)), tl.exp2(product((col > row).to(gates.dtype), gates))


@triton.jit
def from_middles(gates, half, CHUNK: tl.constexpr, EARLY: tl.constexpr = False):
    """The sum of the gates from the middle of each token's block of 2 · `half` tokens, negated before the middle."""
    row, col = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    signs = tl.where(col < row if EARLY else col <= row, 1.0, 0.0) - tl.where(col < ((row & -half) | half), 1.0, 0.0)
    return product(signs.to(gates.dtype), gates)


@triton.jit
def split_decays(gates, half, dtype: tl.constexpr, CHUNK: tl.constexpr, EARLY: tl.constexpr = False):
    """Splits the decay from j to t, or with EARLY to t − 1, at the middle of their block, as late[t] · early[j].

    Across the middle both factors are at most 1. Within a half one is above 1, so those pairs are left to smaller
    blocks unless the gates are mild. Returns the factors, the pairs that they serve (and their mirror images), and the
    next `half`, which is 0 once all pairs are done.
    """
    exponent, most = from_middles(gates, half, CHUNK), _headroom(dtype)
    mild = tl.max(tl.max(tl.abs(exponent), 1), 0) <= most
    to_read = from_middles(gates, half, CHUNK, True) if EARLY else exponent
    late, early = tl.exp2(tl.minimum(to_read, most)), tl.exp2(tl.minimum(-exponent, most))
    distance = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    pairs = (distance >= tl.where(mild, 1, half)) & (distance < 2 * half)
    return late, early, pairs, tl.where(mild, 0, half // 2)


@triton.jit
def sums_from(x, dtype: tl.constexpr, CHUNK: tl.constexpr):
    """Each row of x plus all later ones. The terms cancel, so they need more bits than `dtype` has."""
    later = tl.arange(0, CHUNK)[:, None] <= tl.arange(0, CHUNK)[None, :]
    if dtype == tl.bfloat16:
        high = x.to(dtype)
        sums = product(later.to(dtype), high, product(later.to(dtype), (x - high).to(dtype)))
    else:
        sums = product(later.to(tl.float32), x)
    return sums
