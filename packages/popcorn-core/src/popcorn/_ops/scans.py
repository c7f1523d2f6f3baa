"""Scans and chunk utilities: the parts that chunked linear attention is built from.

Chunks are counted from the first position, so only the last can be short. Every op here is evaluated in
float32, and its result has the dtype of its input.
"""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import positive, wide
from popcorn._ops._shapes import sequences
from popcorn.spec import Float, Size, Tries, Values
from popcorn.spec._contract import declare

Heads = Float[Tensor, "batch seq heads head_dim"]
ChunkSize = Annotated[int, Size(64)]
Factor = Annotated[float | None, Tries(1.44, -0.5, apart=(None,))]

LENGTHS = [(1, 1), (2, 64), (4, 512), (1, 8192)]
SHAPES = sequences({"heads": 4, "head_dim": 64}, {"heads": 16, "head_dim": 128}, lengths=LENGTHS)
CUMSUM_SHAPES = [
    *sequences({"heads": 32, "head_dim": 1}, lengths=LENGTHS),
    *SHAPES,
    # With `head_first`, the axis named heads is the one that is summed, so it must be long somewhere.
    *sequences({"heads": 1000, "head_dim": 64}, lengths=[(1, 4), (2, 16)]),
]


def in_chunks(x: Tensor, chunk_size: int) -> Tensor:
    """[batch, seq, heads, dim] as wide [batch, chunks, positions, heads, dim], with zeros after the end."""
    seq = x.shape[1]
    size = max(1, min(chunk_size, seq))
    return F.pad(wide(x), (0, 0, 0, 0, 0, -seq % size)).unflatten(1, (-(-seq // size), size))


@declare(requires=[positive("chunk_size")], shapes=CUMSUM_SHAPES)
def chunk_local_cumsum(
    g: Heads, chunk_size: ChunkSize, reverse: bool = False, scale: Factor = None, head_first: bool = False
) -> Heads:
    """Running sums that start again in each chunk of `chunk_size` positions.

        y_t = c · Σ g_j        over the j ≤ t of t's chunk, or its j ≥ t with `reverse`

    c is `scale`, or 1 if that is None. With `head_first` the layout is [batch, heads, seq, head_dim]. The result
    has the shape of g.

    Source: `chunk_local_cumsum` in flash-linear-attention, https://github.com/fla-org/flash-linear-attention
    """
    h = g.transpose(1, 2) if head_first else g
    chunks = in_chunks(h, chunk_size)
    sums = chunks.flip(2).cumsum(2).flip(2) if reverse else chunks.cumsum(2)
    y = sums.flatten(1, 2)[:, : h.shape[1]]
    y = y if scale is None else scale * y
    return (y.transpose(1, 2) if head_first else y).to(g.dtype).contiguous()


@declare(shapes=CUMSUM_SHAPES)
def chunk_global_cumsum(s: Heads, reverse: bool = False, scale: Factor = None, head_first: bool = False) -> Heads:
    """Running sums over the whole sequence.

        y_t = c · Σ s_j        over j ≤ t, or j ≥ t with `reverse`

    c is `scale`, or 1 if that is None. With `head_first` the layout is [batch, heads, seq, head_dim]. The result
    has the shape of s.

    Source: `chunk_global_cumsum` in flash-linear-attention, https://github.com/fla-org/flash-linear-attention
    """
    return chunk_local_cumsum(s, s.shape[2 if head_first else 1], reverse, scale, head_first)


@declare(requires=[positive("chunk_size")], shapes=SHAPES)
def mean_pooling(x: Heads, chunk_size: ChunkSize) -> Tensor:
    """The mean of each chunk of `chunk_size` positions.

        y_n = mean of x_t        over n · chunk_size ≤ t < min((n + 1) · chunk_size, seq)

    The result is [batch, ⌈seq / chunk_size⌉, heads, head_dim].

    Source: `mean_pooling` in flash-linear-attention, https://github.com/fla-org/flash-linear-attention
    """
    lengths = in_chunks(x.new_ones(1, x.shape[1], 1, 1), chunk_size).sum(2)
    return (in_chunks(x, chunk_size).sum(2) / lengths).to(x.dtype).contiguous()


SMALL = Values(
    "is small enough that the inverse, which can grow exponentially with block_dim, stays in range",
    lambda z: 0.05 * z,
    # Repeated keys give the delta rule entries near 1. The inverse stays small, but the powers of L are huge.
    {"large": lambda z: 0.2 * z, "repeated key": lambda z: 0.9 + 0.01 * z},
)
Blocks = Float[Tensor, "batch seq heads block_dim", SMALL]


@declare(
    requires=[positive("block_dim")],
    shapes=sequences(
        {"heads": 4, "block_dim": 16}, {"heads": 8, "block_dim": 32}, {"heads": 32, "block_dim": 64}, lengths=LENGTHS
    ),
    flops=lambda batch, seq, heads, block_dim: batch * seq * heads * block_dim**2 / 3,
)
def solve_tril(A: Blocks) -> Blocks:
    """Inverts a unit lower-triangular matrix for each head and each chunk of block_dim positions.

        X = (I + L)⁻¹,    L_ij = A[start + i, j] for j < i, and 0 elsewhere

    `start` is the chunk's first position. Entries of A on or above a chunk's diagonal are not read. The result
    holds each X where A holds its L, with zeros in the columns that a short last chunk lacks.

    Source: Parallelizing Linear Transformers with the Delta Rule, https://arxiv.org/abs/2406.06484
    """
    chunks = in_chunks(A, A.shape[3]).transpose(2, 3)
    size = chunks.shape[3]
    identity = torch.eye(size, A.shape[3], dtype=chunks.dtype, device=A.device)
    X = torch.linalg.solve_triangular(chunks[..., :size].tril(-1), identity, upper=False, unitriangular=True)
    return X.transpose(2, 3).flatten(1, 2)[:, : A.shape[1]].to(A.dtype).contiguous()
