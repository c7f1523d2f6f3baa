# mypy: allow-untyped-defs, allow-incomplete-defs
"""What gates for each channel do within a chunk of tokens.

The decay between a key and a query is split at a pivot that lies between them, so that neither factor exceeds 1
however strong the gates are. Halving a chunk again and again gives every pair a pivot, with one product for each
level. For pairs in different chunks, queries are faded back to their chunk's start and keys on to its end.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn._runtime.tuning import tunable
from popcorn.impls._attention_tl._scalar_gates import CLOSED
from popcorn.impls._attention_tl._softmax import LOG2_E
from popcorn.impls._attention_tl._tiles import count_tiles, first_row, padded, product, row_products


@triton.jit
def _load_gates(G, inside, dtype: tl.constexpr):
    """The gates as two terms in the dtype of the products."""
    g = tl.load(G, inside, 0.0).to(tl.float32)
    g = tl.where(g < CLOSED, CLOSED, g)
    coarse = g.to(dtype)
    return coarse, (g - coarse.to(tl.float32)).to(dtype)


@triton.jit
def _fade(coarse, fine, pivot, SPLIT: tl.constexpr):
    """The decay between each token and the end of its pivot token. The product sums just the gates in between."""
    token = tl.arange(0, coarse.shape[0])
    between = (token[None, :] > token[:, None]) != (token[None, :] > pivot[:, None])
    between = tl.where(between, 1.0, 0.0)
    sums = product(between, coarse)
    if SPLIT:
        sums = product(between, fine, sums)
    return tl.exp2(sums * LOG2_E)


@triton.jit
def _halves(level, CHUNK: tl.constexpr):
    """Each token's pivot, whether it comes after it and so acts as a query, and the pairs that the pivots part."""
    token = tl.arange(0, CHUNK)
    pivot = (token >> (level + 1) << (level + 1)) + (1 << level) - 1
    return pivot, (token > pivot)[:, None], ((token[:, None] ^ token[None, :]) >> level) == 1


@Launcher
@triton.jit(do_not_specialize=["seq", "heads", "group"])
def _fade_kernel(
    Q, K, G, FadedQ, FadedK, Local, Decays, seq, heads, group,
    DIM: tl.constexpr, SLICE: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    chunks = tl.cdiv(seq, CHUNK)
    program = tl.program_id(0).to(tl.int64)
    lane, chunk = program // heads // chunks * heads + program % heads, program // heads % chunks
    dtype: tl.constexpr = Q.dtype.element_ty
    index = tl.arange(0, CHUNK)
    token = chunk * CHUNK + index
    row = first_row(lane, seq, heads) + token * heads
    key_row = first_row(lane // group, seq, heads // group) + token * (heads // group)
    local = tl.zeros((CHUNK, CHUNK), tl.float32)
    for start in range(0, DIM, SLICE):
        channel = start + tl.arange(0, SLICE)
        at, inside = row[:, None] * DIM + channel[None, :], (token < seq)[:, None] & (channel < DIM)[None, :]
        q = tl.load(Q + at, inside, 0.0)
        k = tl.load(K + key_row[:, None] * DIM + channel[None, :], inside, 0.0)
        coarse, fine = _load_gates(G + at, inside, dtype)
        whole = tl.sum(coarse.to(tl.float32) + fine.to(tl.float32), 0)
        tl.store(Decays + (lane * chunks + chunk) * DIM + channel, tl.exp2(whole * LOG2_E), channel < DIM)
        tl.store(FadedQ + at, q * _fade(coarse, fine, tl.full((CHUNK,), -1, tl.int32), SPLIT), inside)
        tl.store(FadedK + at, k * _fade(coarse, fine, tl.full((CHUNK,), CHUNK, tl.int32), SPLIT), inside)
        local += tl.where(index[:, None] == index[None, :], row_products(q, k)[:, None], 0.0)
        for level in range(LEVELS):
            pivot, asks, parted = _halves(level, CHUNK)
            faded = (tl.where(asks, q, k) * _fade(coarse, fine, pivot, SPLIT)).to(dtype)
            local += tl.where(parted, product(faded, tl.trans(faded)), 0.0)
    tl.store(Local + (lane * seq + token)[:, None] * CHUNK + index[None, :], local, (token < seq)[:, None])


@triton.jit
def _passing_over(QueryTotals, KeyTotals, chunk, chunks, channel, DIM: tl.constexpr):
    """The gradient of a chunk's total gate, from the pairs with a key before the chunk and a query after it."""
    total = tl.zeros((16, channel.shape[0]), tl.float32)
    for start in range(chunk, chunks, 16):
        other = start + tl.arange(0, 16)[:, None]
        at, inside = other * DIM + channel[None, :], (other < chunks) & (channel < DIM)[None, :] & (chunk > 0)
        total += tl.load(QueryTotals + at, inside & (other > chunk), 0.0) - tl.load(KeyTotals + at, inside, 0.0)
    return tl.sum(total, 0)


@Launcher
@triton.jit(do_not_specialize=["seq", "heads", "group"])
def _unfade_kernel(
    Q, K, G, DLocal, QueryTotals, KeyTotals, DQ, DK, DG, seq, heads, group,
    DIM: tl.constexpr, SLICE: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr, SPLIT: tl.constexpr,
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
    coarse, fine = _load_gates(G + at, inside, dtype)
    dq = tl.load(DQ + at, inside, 0.0) * _fade(coarse, fine, tl.full((CHUNK,), -1, tl.int32), SPLIT)
    dk = tl.load(DK + at, inside, 0.0) * _fade(coarse, fine, tl.full((CHUNK,), CHUNK, tl.int32), SPLIT)
    totals = lane * chunks * DIM
    throughout = tl.sum(k * dk, 0) + _passing_over(
        QueryTotals + totals, KeyTotals + totals, chunk, chunks, channel, DIM
    )
    dsums = q * dq - k * dk

    DLocal += (lane * seq + token) * CHUNK
    own = tl.load(DLocal + index, token < seq, 0.0).to(tl.float32)[:, None]
    dq, dk = dq + own * k, dk + own * q
    dlocal = tl.load(DLocal[:, None] + index[None, :], (token < seq)[:, None], 0.0)
    dlocal += tl.trans(dlocal)
    for level in range(LEVELS):
        pivot, asks, parted = _halves(level, CHUNK)
        decay = _fade(coarse, fine, pivot, SPLIT)
        faded = (tl.where(asks, q, k) * decay).to(dtype)
        dfaded = product(tl.where(parted, dlocal, 0.0), faded)
        dq += tl.where(asks, dfaded * decay, 0.0)
        dk += tl.where(asks, 0.0, dfaded * decay)
        # With the operand as it was rounded, the two ends of each pair cancel exactly in the sum below.
        dsums += tl.where(asks, dfaded, -dfaded) * faded
    tl.debug_barrier()  # DQ and DK may have been read by other threads than those that write them
    tl.store(DQ + at, dq, inside)
    tl.store(DK + at, dk, inside)
    dg = tl.cumsum(dsums, 0, reverse=True) + throughout[None, :]
    tl.store(DG + at, tl.where(token[:, None] > 0, dg, 0.0), inside)


@tunable
def _slicing(width: int, itemsize: int, backward: bool) -> list[tuple[int, int]]:
    """Channels at a time, and warps."""
    sizes = (32,) if itemsize > 2 else (32, 64, 16) if backward else (64, 32)
    return list(dict.fromkeys((min(width, size), 4) for size in sizes))


def _constants(q: Tensor, g: Tensor, channels: int, chunk: int) -> tuple[int, ...]:
    return q.shape[3], channels, chunk, chunk.bit_length() - 1, q.element_size() == 2 and g.dtype != q.dtype


def fade(q: Tensor, k: Tensor, g: Tensor, chunk: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Faded queries and keys, both in the shape of q; the unscaled scores within each chunk; each chunk's decay."""
    batch, seq, heads, dim = q.shape
    chunks = count_tiles(seq, chunk)
    local = q.new_empty((batch * heads, seq, chunk), dtype=torch.float32)
    decays = q.new_empty((batch * heads, chunks, dim), dtype=torch.float32)
    found = torch.empty_like(q), torch.empty_like(q), local, decays
    channels, warps = _slicing(q.get_device(), padded(dim), q.element_size(), False)
    sizes = seq, heads, heads // k.shape[2]
    _fade_kernel(batch * heads * chunks, warps, (q, k, g, *found), sizes, (), _constants(q, g, channels, chunk), 1)
    return found


def unfade(
    q: Tensor, k: Tensor, g: Tensor, dlocal: Tensor, totals: tuple[Tensor, ...], dq: Tensor, dk: Tensor
) -> Tensor:
    """Turns the gradients of the faded queries and keys into those of q and k, in place, and returns that of g.

    `totals` has each chunk's sum of faded queries times their gradient, and the same for keys.
    """
    (batch, seq, heads, dim), chunk = q.shape, dlocal.shape[2]
    dg = torch.empty_like(g)
    channels, warps = _slicing(q.get_device(), padded(dim), q.element_size(), True)
    programs = batch * heads * count_tiles(seq, chunk) * count_tiles(dim, channels)
    tensors, sizes = (q, k, g, dlocal, *totals, dq, dk, dg), (seq, heads, heads // k.shape[2])
    _unfade_kernel(programs, warps, tensors, sizes, (), _constants(q, g, channels, chunk), 1)
    return dg
