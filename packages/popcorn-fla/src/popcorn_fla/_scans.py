"""Sums, means and inverses along the sequence."""

from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import Rule
from popcorn_fla._backend import FLA, GRID_AXIS, NO_BACKWARD, at_most, on_grid_axis, power_of_two
from popcorn_fla._launch import Needs, Tensors, launcher

_CHUNK_IN_REGISTERS = (power_of_two("chunk_size"), at_most(1024, "chunk_size"))


def _running_sums(x: Tensor, chunk: int | None, reverse: bool, scale: float | None) -> Tensor:
    from fla.ops.utils import chunk_global_cumsum, chunk_local_cumsum

    options = {"reverse": reverse, "scale": scale, "output_dtype": x.dtype}
    gates = x.squeeze(3)  # one number for each head has kernels of its own
    sums = chunk_global_cumsum(gates, **options) if chunk is None else chunk_local_cumsum(gates, chunk, **options)
    return sums.view(x.shape)


def _sums_fwd(needs: Needs, *arguments: Any) -> Any:
    return _running_sums(*arguments), ()


def _sums_bwd(
    needs: Needs, grads: Tensors, saved: Tensors, _: None, chunk: int | None, reverse: bool, scale: float | None
) -> Any:
    return (_running_sums(grads[0], chunk, not reverse, scale),)


_sums = launcher(_sums_fwd, _sums_bwd)


def _cumsum(x: Tensor, chunk: int | None, reverse: bool, scale: float | None, head_first: bool) -> Tensor:
    tokens = x.flatten(0, 1)[:, :, None] if head_first else x  # each head becomes a batch entry
    return _sums(tokens, chunk, reverse, scale if scale is None else float(scale)).reshape(x.shape)


@FLA.implements(
    "chunk_local_cumsum",
    *_CHUNK_IN_REGISTERS,
    Rule(  # with head_first, the axis that the op calls seq holds the heads
        f"needs batch × heads of at most {GRID_AXIS}, the length of a grid axis",
        lambda batch, seq, heads, head_first: batch * (seq if head_first else heads) <= GRID_AXIS,
    ),
)
def chunk_local_cumsum(g: Tensor, chunk_size: int, reverse: bool, scale: float | None, head_first: bool) -> Tensor:
    return _cumsum(g, chunk_size, reverse, scale, head_first)


@FLA.implements("chunk_global_cumsum")
def chunk_global_cumsum(s: Tensor, reverse: bool, scale: float | None, head_first: bool) -> Tensor:
    return _cumsum(s, None, reverse, scale, head_first)


def _pooling_fwd(needs: Needs, x: Tensor, seq: int, chunk: int) -> Any:
    from fla.ops.utils.pooling import mean_pooling_fwd

    return mean_pooling_fwd(x, chunk), ()


def _pooling_bwd(needs: Needs, grads: Tensors, saved: Tensors, _: None, seq: int, chunk: int) -> Any:
    from fla.ops.utils.pooling import mean_pooling_bwd

    return (mean_pooling_bwd(grads[0], len(grads[0]), seq, chunk),)


_pooling = launcher(_pooling_fwd, _pooling_bwd)


@FLA.implements("mean_pooling", *_CHUNK_IN_REGISTERS, on_grid_axis("batch", "heads"))
def mean_pooling(x: Tensor, chunk_size: int) -> Tensor:
    return _pooling(x, x.shape[1], chunk_size)


def _inverse_fwd(needs: Needs, A: Tensor) -> Any:
    from fla.ops.utils.solve_tril import solve_tril

    # Some of FLA's kernels read the entries on and above a chunk's diagonal.
    seq, size = A.shape[1], A.shape[3]
    below = torch.arange(seq, device=A.device)[:, None, None] % size > torch.arange(size, device=A.device)
    return solve_tril(A.where(below, 0), output_dtype=A.dtype), ()


_inverse = launcher(_inverse_fwd)


@FLA.implements(
    "solve_tril",
    NO_BACKWARD,
    Rule("needs block_dim of 16, 32 or 64", lambda block_dim: block_dim in (16, 32, 64)),
    on_grid_axis("batch", "heads"),
)
def solve_tril(A: Tensor) -> Tensor:
    return _inverse(A)
