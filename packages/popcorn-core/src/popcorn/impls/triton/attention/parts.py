# mypy: allow-untyped-defs, allow-incomplete-defs
"""Adding up, in a fixed order, the parts of a gradient that several programs found."""

import triton
import triton.language as tl
from torch import Tensor

from popcorn._runtime.launch import Launcher
from popcorn.impls._layout import count_rows
from popcorn.impls.triton.attention.tiles import count_tiles, padded


@Launcher
@triton.jit(do_not_specialize=["rows", "parts"])
def _sum_kernel(
    Parts, Out, rows, parts, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (channel < DIM)
    total = tl.zeros((PARTS, ROWS, WIDTH), tl.float32)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)[:, None, None]
        total += tl.load(Parts + (row * parts * DIM + channel)[None] + part * DIM, inside[None] & (part < parts), 0.0)
    tl.store(Out + row * DIM + channel, tl.sum(total, 0), inside)


def sum_parts(parts: Tensor, count: int, out: Tensor, many: bool = False) -> Tensor:
    """Fills each row of `out` with the sum of `count` consecutive rows of `parts`. `many` suits few, long sums."""
    rows, dim = count_rows(out), out.shape[-1]
    tile = (1, 32) if many else (2048 // padded(dim), 1)
    _sum_kernel(count_tiles(rows, tile[0]), 4, (parts, out), (rows, count), (), (dim, padded(dim), *tile))
    return out
