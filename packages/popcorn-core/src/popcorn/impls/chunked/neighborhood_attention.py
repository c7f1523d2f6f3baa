"""Neighborhood attention on many small tiles at once, each with the keys around it."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import default_scale
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._blocks import Block, blockwise
from popcorn.impls.chunked._products import operand_dtype, product
from popcorn.impls.chunked._softmax import attend, hide


def _deinterleave(x: Tensor, strands: int, length: int, margin: int = 0) -> Tensor:
    """[..., seq, dim] as [..., strands, margin + length + margin, dim], each strand with every strands-th token."""
    filled = F.pad(x, (0, 0, margin * strands, (length + margin) * strands - x.shape[-2]))
    return filled.unflatten(-2, (length + 2 * margin, strands)).transpose(-2, -3)


@CHUNKED.implements("neighborhood_attn")
def neighborhood_attn(
    q: Tensor, k: Tensor, v: Tensor, kernel_size: int = 7, dilation: int = 1, softmax_scale: float | None = None
) -> Tensor:
    batch, heads, seq, dim = q.shape
    dtype, scale = operand_dtype(q), default_scale(softmax_scale, q)
    # Tokens that are `dilation` apart form a strand, within which the window is an ordinary one.
    strands = max(1, min(dilation, seq))
    longest = max(1, -(-seq // strands))
    reach = min(kernel_size // 2, longest - 1)
    margin = reach + -reach % 4  # cuBLAS takes slower kernels unless widths are multiples of 8
    tile = min(longest, 128, max(32, 2 * margin))
    length, width, lanes = longest + -longest % tile, tile + 2 * margin, batch * heads
    absent = ~_deinterleave(q.new_ones(seq, 1, dtype=torch.bool), strands, length, margin)[..., 0]
    far = (torch.arange(width, device=q.device) - margin - torch.arange(tile, device=q.device)[:, None]).abs() > reach

    def compute(keys: slice, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        tiles = (q.shape[2] // tile, tile)
        k, v = (x.unfold(2, width, tile).mT.flatten(1, 2) for x in (k, v))
        scores = product(q.unflatten(2, tiles).flatten(1, 2), k.mT, dtype, scale)
        hide(scores, absent[:, keys].unfold(1, width, tile).flatten(0, 1)[:, None] | far)
        return attend(scores, v, dtype, blind=True).transpose(1, 2).reshape(q.shape)

    held = 2**19 if q.device.type == "cpu" else 2**26  # elements of scores and keys at a time
    step = tile * max(1, held // max(1, lanes * strands * width * (tile + dim)))
    blocks = []
    for start in range(0, length, step):
        keys, own = slice(start, start + step + 2 * margin), (..., slice(start, start + step), slice(None))
        blocks.append(Block(partial(compute, keys), own, (own, *[(..., keys, slice(None))] * 2)))
    queries = _deinterleave(q.flatten(0, 1), strands, length)
    others = (_deinterleave(x.flatten(0, 1).to(dtype), strands, length, margin) for x in (k, v))
    y = blockwise(blocks, queries.shape, q.dtype, queries, *others)
    return y.transpose(1, 2).flatten(1, 2)[:, :seq].unflatten(0, (batch, heads)).contiguous()
