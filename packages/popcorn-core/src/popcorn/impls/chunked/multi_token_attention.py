"""Multi-token attention in strips of rows, which skips the upper triangle and keeps no attention maps."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import wide
from popcorn.impls.chunked._backend import CHUNKED
from popcorn.impls.chunked._blocks import Block, blockwise
from popcorn.impls.chunked._products import operand_dtype
from popcorn.impls.chunked._softmax import queries_per_block


@CHUNKED.implements("multi_token_attention")
def multi_token_attention(
    scores: Tensor, weight: Tensor, bias: Tensor | None = None, padding: int = 0, sparse: bool = False
) -> Tensor:
    (batch, heads, seq, _), (out_heads, _, size, _) = scores.shape, weight.shape
    dtype, side = operand_dtype(scores), seq + 2 * padding - size + 1

    def compute(start: int, pads: tuple[int, ...], scores: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows, columns = scores.shape[2:]
        later = torch.ones(rows, columns, dtype=torch.bool, device=scores.device).triu_(columns - rows + 1)
        maps = wide(scores).masked_fill(later, -torch.inf).softmax(-1).to(scores.dtype).to(dtype)
        return F.conv2d(F.pad(maps, pads), weight.to(dtype), None if bias is None else bias.to(dtype)).tril(start)

    blocks, step = [], queries_per_block(batch * max(heads, out_heads), seq, scores.device)
    for start in range(0, side, step):
        stop = min(side, start + step)
        # The strip needs the rows from top to end and the columns from −padding to end; the map has only some.
        top, end = start - padding, stop - padding + size - 1
        first, last = (min(seq, max(0, edge)) for edge in (top, end))
        left, above = min(padding, end + padding), min(max(0, -top), end - top)
        pads = (left, end + padding - left - last, above, end - top - above - (last - first))
        writes, reads = (..., slice(start, stop), slice(stop)), (..., slice(first, last), slice(last))
        blocks.append(Block(partial(compute, start, pads), writes, (reads, ..., ...)))
    return blockwise(blocks, (batch, out_heads, side, side), scores.dtype, scores, weight, bias)
