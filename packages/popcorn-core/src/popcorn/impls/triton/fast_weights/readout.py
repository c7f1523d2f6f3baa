# mypy: allow-untyped-defs, allow-incomplete-defs
"""o = y + w ⊙ N(y) + b for all blocks at once, and all of the backward pass that comes before the sweep."""

import triton
import triton.language as tl

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.fast_weights.blocks import columns_at, load_channels, load_columns, own_block, store_columns
from popcorn.impls.triton.fast_weights.errors import back_through_norm, effective, inner_gradient, standardise


@triton.jit
def load_kept(X, place, count, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """A tile that a sweep has left, or zeros in a slot that no block uses."""
    return tl.load(columns_at(X, place, WIDTH, TILE), count > 0, 0.0)


@triton.jit
def put_norm_gradients(Parts, part, head, dw, db, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Sums a block's terms of the gradients of w and b into one of its slot's two rows of Parts."""
    channel, slot = tl.arange(0, dw.shape[0]), (tl.program_id(0) // HEADS).to(tl.int64)
    Own = Parts + (2 * slot + part) * (2 * HEADS * DIM) + head * DIM + channel
    tl.store(Own, tl.sum(dw, 1), channel < DIM)
    tl.store(Own + HEADS * DIM, tl.sum(db, 1), channel < DIM)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def output_kernel(
    Y, W, B, Offsets, Out, seq, sequences, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    place, head, first, count = own_block(Offsets, seq, sequences, HEADS, SIZE)
    y = load_kept(Y, place, count, WIDTH, TILE)
    out = y + load_channels(W, head, DIM, WIDTH) * standardise(y, eps, DIM)[0] + load_channels(B, head, DIM, WIDTH)
    store_columns(Out, first, count, HEADS, DIM, out)


@Launcher
@triton.jit(do_not_specialize=["seq", "sequences"])
def errors_kernel(
    K, V, W, B, Offsets, First, X, Y, DOut, U, Normed, E, Moments, DY, Parts, seq, sequences, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, SIZE: tl.constexpr, MOMENTUM: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Finds the gradient of y, and again what `inner_gradient` gave, so that the sweep waits for fewer sums."""
    place, head, first, count = own_block(Offsets, seq, sequences, HEADS, SIZE)
    w, b = load_channels(W, head, DIM, WIDTH), load_channels(B, head, DIM, WIDTH)
    d_out = load_columns(DOut, first, count, HEADS, DIM, WIDTH, TILE).to(tl.float32)
    normed, inverse = standardise(load_kept(Y, place, count, WIDTH, TILE), eps, DIM)
    dy = effective(d_out, First, DIM, MOMENTUM) + back_through_norm(w * d_out, normed, inverse, DIM)
    tl.store(columns_at(DY, place, WIDTH, TILE), dy)
    put_norm_gradients(Parts, 0, head, d_out * normed, d_out, HEADS, DIM)

    target = load_columns(V, first, count, HEADS, DIM, WIDTH, TILE).to(tl.float32)
    target -= load_columns(K, first, count, HEADS, DIM, WIDTH, TILE).to(tl.float32)
    x = load_kept(X, place, count, WIDTH, TILE)
    u, normed, e, inverse, level, slope = inner_gradient(x, target, w, b, eps, DIM, MOMENTUM)
    tl.store(columns_at(U, place, WIDTH, TILE), u)
    tl.store(columns_at(Normed, place, WIDTH, TILE), normed)
    tl.store(columns_at(E, place, WIDTH, TILE), e)
    Own = Moments + place * (3 * TILE) + tl.arange(0, TILE)[None, :]
    tl.store(Own, inverse)
    tl.store(Own + TILE, level)
    tl.store(Own + 2 * TILE, slope)
