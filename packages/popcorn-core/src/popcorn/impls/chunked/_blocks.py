"""Computes a result block by block, and each block again in backward, so that only one is ever held."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn._autograd import differentiable


class Block(NamedTuple):
    """result[writes] = compute(*(x[index] for each tensor and its index in reads)). Indices must give views."""

    compute: Callable[..., Tensor]
    writes: Any
    reads: Sequence[Any]


def _pieces(block: Block, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [x if x is None else x.detach()[index] for x, index in zip(tensors, block.reads, strict=True)]


def _fwd(
    needs: Sequence[bool], blocks: Sequence[Block], shape: Sequence[int], dtype: torch.dtype, *tensors: Any
) -> tuple[Tensor, Sequence[Tensor | None]]:
    result = tensors[0].new_zeros(shape, dtype=dtype)
    with torch.autocast(result.device.type, enabled=False):
        for block in blocks:
            result[block.writes] = block.compute(*_pieces(block, tensors))
    return result, tensors


def _bwd(
    needs: Sequence[bool], grads: Sequence[Tensor], tensors: Sequence[Any], blocks: Sequence[Block], *_: Any
) -> list[Tensor | None]:
    totals = {
        i: torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        for i, x in enumerate(tensors)
        if needs[3 + i]
    }
    with torch.autocast(grads[0].device.type, enabled=False):
        for block in blocks:
            found = _block_gradients(block, tensors, list(totals), grads[0])
            for (i, total), grad in zip(totals.items(), found, strict=True):
                if grad is not None:
                    total[block.reads[i]].add_(grad)
    return [None, None, None, *map(totals.get, range(len(tensors)))]


def _block_gradients(
    block: Block, tensors: Sequence[Tensor | None], wanted: Sequence[int], upstream: Tensor
) -> Sequence[Tensor | None]:
    pieces: list[Any] = _pieces(block, tensors)
    leaves = [pieces[i].requires_grad_() for i in wanted]
    with torch.enable_grad():
        part = block.compute(*pieces)
    if not part.requires_grad:
        return [None] * len(leaves)
    return torch.autograd.grad(part, leaves, upstream[block.writes].to(part.dtype), allow_unused=True)


_blockwise = differentiable(_fwd, _bwd)


def blockwise(blocks: Sequence[Block], shape: Sequence[int], dtype: torch.dtype, *tensors: Tensor | None) -> Tensor:
    """A new tensor that is zero wherever no block writes. Blocks run without autocast and must not overlap."""
    return _blockwise(blocks, shape, dtype, *tensors)
