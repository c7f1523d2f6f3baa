# mypy: allow-untyped-defs, allow-incomplete-defs
"""The features of polynomial attention, and their weighted sums over each span of tokens.

A feature is a factor times two entries of x, or of (1, x) for the Taylor series. Matrix units pick those entries,
which leaves them laid out for the next product. A row of sums has the normalizer in the column before `VALUES_AT`.
"""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.recurrences.tiles import find_chunk, load_tile, product

VALUES_AT = tl.constexpr(8)


@triton.jit
def describe(feature, KEY_DIM: tl.constexpr, FEATURES: tl.constexpr, TAYLOR: tl.constexpr):
    """Each feature's two entries of x, where −1 stands for the constant, and its factor, which is 0 past the last."""
    from_end = tl.maximum(FEATURES - 1 - feature, 0)
    row = ((tl.sqrt(8.0 * from_end + 5.0) - 1) / 2).to(tl.int32)  # of the triangle, from its tip
    i, j = KEY_DIM - 1 - row, KEY_DIM - 1 - (from_end - row * (row + 1) // 2)
    if TAYLOR:
        factor = tl.where((i == j) & (i >= 0), 0.7071067811865476, 1.0)
    else:
        factor = tl.where(i == j, 1.0, 1.4142135623730951)
    return i, j, tl.where(feature < FEATURES, factor, 0.0)


@triton.jit
def picker(entry, KEYS: tl.constexpr, dtype: tl.constexpr):
    """[features, KEYS], with a 1 at each feature's entry."""
    return (entry[:, None] == tl.arange(0, KEYS)[None, :]).to(dtype)


@triton.jit
def picked(x, entry, scale):
    """[tokens, features]: that entry of scale · x."""
    return product(x, tl.trans(picker(entry, x.shape[1], x.dtype))) * scale + (entry < 0).to(tl.float32)[None, :]


@triton.jit
def sums_tile(
    place, feature, value, FEATURES: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr
):  # fmt: skip
    """The offsets of the features' normalizers, then the offsets and mask of their sums of values."""
    row = (place * FEATURES + feature) * WIDTH + VALUES_AT
    return row - 1, row[:, None] + value, (feature[:, None] < FEATURES) & (value < VALUE_DIM)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences", "span", "tokens"])
def moments_kernel(
    X, Y, Stats, Offsets, Sums, seq, sequences, span, tokens, scale,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, FEATURES: tl.constexpr, WIDTH: tl.constexpr,
    TAYLOR: tl.constexpr, NORMALIZE: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Sums φ(scale · x) (1, y)ᵀ. With Stats, which holds w and u for each token, it sums w · φ(scale · x) (u, y)ᵀ."""
    TILES: tl.constexpr = (FEATURES + CHUNK - 1) // CHUNK
    dtype: tl.constexpr = Sums.dtype.element_ty
    place = tl.program_id(0) // TILES
    start, count = find_chunk(Offsets, place // HEADS, seq, sequences, span)
    if count <= 0:
        return
    head, token, value = place % HEADS, tl.arange(0, CHUNK), tl.arange(0, VALUES)[None, :]
    feature = tl.program_id(0) % TILES * CHUNK + token
    i, j, factor = describe(feature, KEY_DIM, FEATURES, TAYLOR)
    left, right = picker(i, KEYS, X.dtype.element_ty), picker(j, KEYS, X.dtype.element_ty)
    sums, totals = tl.zeros((CHUNK, VALUES), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for done in range(0, count, CHUNK):
        first, inside = (start + done) * HEADS + head, token < count - done
        x = tl.trans(load_tile(X, first, count - done, token[:, None], tl.arange(0, KEYS)[None, :], HEADS, KEY_DIM))
        y = load_tile(Y, first, count - done, token[:, None], value, HEADS, VALUE_DIM)
        features = product(left, x) * scale + (i < 0).to(tl.float32)[:, None]
        features *= product(right, x) * scale + (j < 0).to(tl.float32)[:, None]
        extra = inside.to(tl.float32)
        if Stats is not None:
            Own = Stats + head.to(tl.int64) * 2 * tokens + start + done + token
            features, extra = features * tl.load(Own, inside, 0.0)[None, :], tl.load(Own + tokens, inside, 0.0)
        sums = product(features.to(dtype), y.to(dtype), sums)
        if NORMALIZE:
            totals += tl.sum(features * extra[None, :], 1)
    total_at, at, exists = sums_tile(place.to(tl.int64), feature, value, FEATURES, VALUE_DIM, WIDTH)
    tl.store(Sums + at, sums * factor[:, None], exists)
    tl.store(Sums + total_at, totals * factor, feature < FEATURES)
