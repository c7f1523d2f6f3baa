# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"
"""What gates for each channel do within a chunk of tokens.

The decay between a key and a query is split at a pivot, so that their score is a product. Where gates are mild, one
pivot serves the whole chunk. Otherwise it must lie between the two, so that neither factor exceeds 1: halving the chunk
again and again gives every pair such a pivot, with one product for each level. For pairs in different chunks, queries
are decayed back to their chunk's start and keys on to its end.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls.triton.attention.scalar_gates import CLOSED
from popcorn.impls.triton.attention.tiles import count_tiles, first_row, padded, product, row_products
from popcorn.impls.triton.common.activation_functions import LOG2_E

_MILD = tl.constexpr(-96.0)  # factors up to 2**48 and their products leave the data 2**31 of float32's range


@triton.jit
def _load_gates(G, inside, dtype: tl.constexpr):
    """Each channel's total in base 2, and the gates as terms for the tensor cores, which add up to them."""
    g = tl.load(G, inside, 0.0).to(tl.float32)
    g = tl.where(g < CLOSED, CLOSED, g)
    if dtype == tl.float32 or dtype == G.dtype.element_ty:
        terms = (g.to(dtype),)
    else:
        DROPPED: tl.constexpr = 23 - dtype.fp_mantissa_width
        coarse = (g.to(tl.int32, bitcast=True) >> DROPPED << DROPPED).to(tl.float32, bitcast=True)
        terms = (coarse.to(dtype), (g - coarse).to(dtype))
    return tl.sum(g, 0) * LOG2_E, terms


@triton.jit
def _is_mild(whole, dtype: tl.constexpr):
    return False if dtype == tl.float16 else tl.min(whole, 0) > _MILD


@triton.jit
def _log_decay(terms, pivot):
    """In base 2, between each token and the end of its pivot token. The product sums just the gates in between."""
    token = tl.arange(0, terms[0].shape[0])
    between = tl.where((token[None, :] > token[:, None]) != (token[None, :] > pivot), 1.0, 0.0)
    sums = product(between, terms[0])
    if len(terms) > 1:
        sums = product(between, terms[1], sums)
    return sums * LOG2_E


@triton.jit
def _halves(level, CHUNK: tl.constexpr):
    """Each token's pivot, whether it comes after it and so acts as a query, and the pairs that the pivots part."""
    token = tl.arange(0, CHUNK)[:, None]
    pivot = (token >> (level + 1) << (level + 1)) + (1 << level) - 1
    return pivot, token > pivot, ((token ^ tl.arange(0, CHUNK)[None, :]) >> level) == 1


@Launcher
@triton.jit(do_not_specialize=["seq", "heads", "group"])
def _decay_kernel(
    Q, K, G, DecayedQ, DecayedK, Local, Decays, seq, heads, group,
    DIM: tl.constexpr, SLICE: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    """Writes the decayed queries and keys. Local, the scores within a chunk, is undefined above its diagonal."""
    chunks = tl.cdiv(seq, CHUNK)
    program = tl.program_id(0).to(tl.int64)
    lane, chunk = program // heads // chunks * heads + program % heads, program // heads % chunks
    dtype: tl.constexpr = Q.dtype.element_ty
    index = tl.arange(0, CHUNK)
    token = chunk * CHUNK + index
    row = first_row(lane, seq, heads) + token * heads
    key_row = first_row(lane // group, seq, heads // group) + token * (heads // group)
    local = tl.zeros((CHUNK, CHUNK), tl.float32)
    for start in tl.range(0, DIM, SLICE, disable_licm=True):
        channel = start + tl.arange(0, SLICE)
        at, inside = row[:, None] * DIM + channel[None, :], (token < seq)[:, None] & (channel < DIM)[None, :]
        q = tl.load(Q + at, inside, 0.0)
        k = tl.load(K + key_row[:, None] * DIM + channel[None, :], inside, 0.0)
        whole, terms = _load_gates(G + at, inside, dtype)
        since = _log_decay(terms, -1)
        tl.store(Decays + (lane * chunks + chunk) * DIM + channel, tl.exp2(whole), channel < DIM)
        tl.store(DecayedQ + at, q * tl.exp2(since), inside)
        if _is_mild(whole, dtype):
            until, centred = whole[None, :] - since, since - whole[None, :] / 2
            local = product(q * tl.exp2(centred), tl.trans((k * tl.exp2(-centred)).to(dtype)), local)
        else:
            until = _log_decay(terms, CHUNK)
            local += tl.where(index[:, None] == index[None, :], row_products(q, k)[:, None], 0.0)
            for level in tl.range(LEVELS, disable_licm=True):
                pivot, asks, parted = _halves(level, CHUNK)
                decayed = (tl.where(asks, q, k) * tl.exp2(_log_decay(terms, pivot))).to(dtype)
                local += tl.where(parted, product(decayed, tl.trans(decayed)), 0.0)
        tl.store(DecayedK + at, k * tl.exp2(until), inside)
    tl.store(Local + (lane * seq + token)[:, None] * CHUNK + index[None, :], local, (token < seq)[:, None])


@triton.jit
def _total_gate_gradient(QueryTotals, KeyTotals, chunk, chunks, channel, DIM: tl.constexpr):
    """The gradient of a chunk's total gate, from the pairs with a key before the chunk and a query after it."""
    total = tl.zeros((16, channel.shape[0]), tl.float32)
    for start in range(chunk, chunks, 16):
        other = start + tl.arange(0, 16)[:, None]
        at, inside = other * DIM + channel[None, :], (other < chunks) & (channel < DIM)[None, :] & (chunk > 0)
        total += tl.load(QueryTotals + at, inside & (other > chunk), 0.0) - tl.load(KeyTotals + at, inside, 0.0)
    return tl.sum(total, 0)


@Launcher
@triton.jit(do_not_specialize=["seq", "heads", "group"])
def _decay_gradient_kernel(
    Q, K, G, DLocal, QueryTotals, KeyTotals, DQ, DK, DG, seq, heads, group,
    DIM: tl.constexpr, SLICE: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    SLICES: tl.constexpr = (DIM + SLICE - 1) // SLICE
    chunks = tl.cdiv(seq, CHUNK)
    program = (tl.program_id(0) // SLICES).to(tl.int64)
    lane, chunk = program // heads // chunks * heads + program % heads, program // heads % chunks
    dtype: tl.constexpr = Q.dtype.element_ty
    index, channel = tl.arange(0, CHUNK), tl.program_id(0) % SLICES * SLICE + tl.arange(0, SLICE)
    token = chunk * CHUNK + index
    row = first_row(lane, seq, heads) + token * heads
    key_row = first_row(lane // group, seq, heads // group) + token * (heads // group)
    at, inside = row[:, None] * DIM + channel[None, :], (token < seq)[:, None] & (channel < DIM)[None, :]
    q = tl.load(Q + at, inside, 0.0)
    k = tl.load(K + key_row[:, None] * DIM + channel[None, :], inside, 0.0)
    whole, terms = _load_gates(G + at, inside, dtype)
    since, mild = _log_decay(terms, -1), _is_mild(whole, dtype)
    until = whole[None, :] - since if mild else _log_decay(terms, CHUNK)
    dq, dk = tl.load(DQ + at, inside, 0.0) * tl.exp2(since), tl.load(DK + at, inside, 0.0) * tl.exp2(until)
    QueryTotals, KeyTotals = QueryTotals + lane * chunks * DIM, KeyTotals + lane * chunks * DIM
    throughout = tl.sum(k * dk, 0) + _total_gate_gradient(QueryTotals, KeyTotals, chunk, chunks, channel, DIM)
    dsums = q * dq - k * dk

    # dsums takes the operands as they were rounded, so that the two ends of each pair cancel exactly in its sums.
    DLocal += (lane * seq + token) * CHUNK
    dlocal = tl.load(DLocal[:, None] + index[None, :], (token < seq)[:, None], 0.0)
    if mild:
        of_q, of_k = tl.exp2(since - whole[None, :] / 2), tl.exp2(whole[None, :] / 2 - since)
        faded_q, faded_k = (q * of_q).to(dtype), (k * of_k).to(dtype)
        dfaded_q, dfaded_k = product(dlocal, faded_k), product(tl.trans(dlocal), faded_q)
        dq, dk = dq + dfaded_q * of_q, dk + dfaded_k * of_k
        dsums += dfaded_q * faded_q - dfaded_k * faded_k
    else:
        own = tl.load(DLocal + index, token < seq, 0.0).to(tl.float32)[:, None]
        dq, dk = dq + own * k, dk + own * q
        both_ways = dlocal + tl.trans(dlocal)
        for level in tl.range(LEVELS, disable_licm=True):
            pivot, asks, parted = _halves(level, CHUNK)
            decay = tl.exp2(_log_decay(terms, pivot))
            decayed = (tl.where(asks, q, k) * decay).to(dtype)
            dfaded = product(tl.where(parted, both_ways, 0.0), decayed)
            dq += tl.where(asks, dfaded * decay, 0.0)
            dk += tl.where(asks, 0.0, dfaded * decay)
            dsums += tl.where(asks, dfaded, -dfaded) * decayed
    tl.debug_barrier()  # DQ and DK may have been read by other threads than those that write them
    tl.store(DQ + at, dq, inside)
    tl.store(DK + at, dk, inside)
    dg = tl.cumsum(dsums, 0, reverse=True) + throughout[None, :]
    tl.store(DG + at, tl.where(token[:, None] > 0, dg, 0.0), inside)


@tunable
def _slice_settings(width: int, itemsize: int, backward: bool) -> list[tuple[int, int]]:
    """Channels at a time, and warps."""
    sizes = (32,) if itemsize > 2 else (32, 64) if backward else (64, 32)
    return list(dict.fromkeys((min(width, size), 4) for size in sizes))


def _constants(q: Tensor, channels: int, chunk: int) -> tuple[int, ...]:
    return q.shape[3], channels, chunk, chunk.bit_length() - 1


def apply_decay(q: Tensor, k: Tensor, g: Tensor, chunk: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Decayed queries and keys, both in the shape of q; the unscaled scores within each chunk; each chunk's decay."""
    batch, seq, heads, dim = q.shape
    chunks = count_tiles(seq, chunk)
    local = q.new_empty((batch * heads, seq, chunk), dtype=torch.float32)
    decays = q.new_empty((batch * heads, chunks, dim), dtype=torch.float32)
    found = torch.empty_like(q), torch.empty_like(q), local, decays
    channels, warps = _slice_settings(q.get_device(), padded(dim), q.element_size(), False)
    sizes = seq, heads, heads // k.shape[2]
    _decay_kernel(batch * heads * chunks, warps, (q, k, g, *found), sizes, (), _constants(q, channels, chunk), 1)
    return found


def decay_gradients(
    q: Tensor, k: Tensor, g: Tensor, dlocal: Tensor, totals: tuple[Tensor, ...], dq: Tensor, dk: Tensor
) -> Tensor:
    """Turns the gradients of the decayed queries and keys into those of q and k, in place, and returns that of g.

    `totals` has each chunk's sum of decayed queries times their gradient, and the same for keys.
    """
    (batch, seq, heads, dim), chunk = q.shape, dlocal.shape[2]
    dg = torch.empty_like(g)
    channels, warps = _slice_settings(q.get_device(), padded(dim), q.element_size(), True)
    programs = batch * heads * count_tiles(seq, chunk) * count_tiles(dim, channels)
    tensors, sizes = (q, k, g, dlocal, *totals, dq, dk, dg), (seq, heads, heads // k.shape[2])
    _decay_gradient_kernel(programs, warps, tensors, sizes, (), _constants(q, channels, chunk), 1)
    return dg
