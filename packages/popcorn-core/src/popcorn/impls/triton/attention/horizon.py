# mypy: allow-untyped-defs, allow-incomplete-defs
"""Skips the keys that scalar gates have decayed to nothing. A token's horizon is the farthest key that counts.

No score exceeds the product of a lane's longest query and longest key, and a token always sees itself. So beyond some
sum of gates, all further keys together have under 2**-30 of a token's weight, which float32 cannot show. Those chunks
are skipped. The idea is from Adaptive Computation Pruning for the Forgetting Transformer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls.triton.attention.tiles import count_tiles, first_row, load_rows, padded, row_products
from popcorn.impls.triton.common.activation_functions import LOG2_E

_TOKENS = tl.constexpr(128)
_SCAN = tl.constexpr(128)


@Launcher
@triton.jit(do_not_specialize=["seq", "heads", "group"])
def _lengths_kernel(Q, K, Squares, seq, heads, group, DIM: tl.constexpr, WIDTH: tl.constexpr):
    tiles, program = tl.cdiv(seq, _TOKENS), tl.program_id(0).to(tl.int64)
    lane, tile = program // heads // tiles * heads + program % heads, program // heads % tiles
    token = tile * _TOKENS + tl.arange(0, _TOKENS)
    q = load_rows(Q, first_row(lane, seq, heads) + token * heads, token < seq, DIM, WIDTH)
    k = load_rows(K, first_row(lane // group, seq, heads // group) + token * (heads // group), token < seq, DIM, WIDTH)
    tl.store(Squares + 2 * lane * tiles + tile, tl.max(row_products(q, q), 0))
    tl.store(Squares + (2 * lane + 1) * tiles + tile, tl.max(row_products(k, k), 0))


@triton.jit
def least_sum(Squares, lane, seq, scale):
    """The base-2 sum of gates below which a lane's keys don't count."""
    tiles, side = tl.cdiv(seq, _TOKENS), tl.arange(0, 2)[:, None]
    squares = tl.zeros((2, _SCAN), tl.float32)
    for start in range(0, tiles, _SCAN):
        tile = start + tl.arange(0, _SCAN)[None, :]
        squares = tl.maximum(squares, tl.load(Squares + (2 * lane + side) * tiles + tile, tile < tiles, 0.0))
    of_q, of_k = tl.split(tl.sqrt(tl.max(squares, 1)))
    return -(2 * of_q * of_k * scale * LOG2_E + tl.log2(seq.to(tl.float32)) + 30)


@triton.jit
def within_horizon(chunks, Sums, Least, lane, seq, nearest, STRIDE: tl.constexpr):
    """How many of the other `chunks` count for a resident one. Their tokens that are nearest to it lie STRIDE apart."""
    if Sums is not None:
        Sums += lane * seq + nearest
        origin, least, counted = tl.load(Sums, chunks > 0, 0.0), tl.load(Least + lane), 0
        for start in range(0, chunks, _SCAN):
            step = start + tl.arange(0, _SCAN)
            between = (tl.load(Sums + step * STRIDE, step < chunks, 0.0) - origin) * (1 if STRIDE > 0 else -1)
            counted = tl.maximum(counted, tl.max(tl.where((step >= chunks) | (between < least), 0, step + 1), 0))
        chunks = counted
    return chunks


def longest_squares(q: Tensor, k: Tensor) -> Tensor:
    """The greatest squared length of a query, and of a key, in each lane and tile of tokens."""
    batch, seq, heads, dim = q.shape
    squares = q.new_empty((batch * heads, 2, count_tiles(seq, _TOKENS.value)), dtype=torch.float32)
    sizes = seq, heads, heads // k.shape[2]
    _lengths_kernel(batch * heads * squares.shape[2], 8, (q, k, squares), sizes, (), (dim, padded(dim)))
    return squares
