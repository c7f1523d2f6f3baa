"""Native sparse attention."""

from typing import Any

import torch
from torch import Tensor

from popcorn.plugin import Rule
from popcorn_fla._attention import attend
from popcorn_fla._backend import FLA, at_most, matrix_sides, on_grid_axis, power_of_two
from popcorn_fla._launch import Needs, Tensors, launcher, scale_of
from popcorn_fla._scans import mean_pooling

_LIMITS = (
    Rule(
        "needs 16, 32, 64 or 128 query heads for each key head, as they are a side of its tiles",
        lambda q_heads, kv_heads: q_heads // kv_heads in (16, 32, 64, 128),
    ),
    power_of_two("block_size"),
    matrix_sides("block_size", "head_dim"),
    at_most(256, "block_size", "head_dim"),
)


def _compression_fwd(needs: Needs, q: Tensor, k: Tensor, v: Tensor, block_size: int, scale: float) -> Any:
    from fla.ops.nsa.compression import parallel_nsa_compression_fwd

    y, lse = parallel_nsa_compression_fwd(q, k, v, q.shape[1], block_size, scale)
    return (y, lse), (q, k, v, y, lse)


def _compression_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.ops.nsa.compression import parallel_nsa_compression_bwd

    return parallel_nsa_compression_bwd(*saved, grads[0], *constants[3:])


_compression = launcher(_compression_fwd, _compression_bwd)


@FLA.implements(
    "nsa_compression",
    *_LIMITS,
    matrix_sides("value_dim"),
    at_most(256, "value_dim"),
    on_grid_axis("batch", "kv_heads"),
    Rule(
        "needs one key for each block of the queries, finished or not",
        lambda seq, kv_seq, block_size: kv_seq == -(-seq // block_size),
    ),
)
def nsa_compression(
    q: Tensor, k: Tensor, v: Tensor, block_size: int, softmax_scale: float | None
) -> tuple[Tensor, Tensor]:
    return _compression(q, k, v, block_size, scale_of(softmax_scale, q))


def _selection_fwd(needs: Needs, q: Tensor, k: Tensor, v: Tensor, means: Tensor, lse: Tensor, *options: Any) -> Any:
    from fla.ops.nsa.parallel import parallel_nsa_fwd, parallel_nsa_topk

    blocks = parallel_nsa_topk(q, means, q.shape[1], lse, *options)
    blocks[..., options[0] :] = -1  # FLA picks a power of two of them, best first, and would attend to all
    y, lse = parallel_nsa_fwd(q, k, v, blocks, *options)
    return y, (q, k, v, y, lse, blocks)


def _selection_bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Any:
    from fla.ops.nsa.parallel import parallel_nsa_bwd

    *residuals, blocks = saved
    return parallel_nsa_bwd(*residuals, grads[0], blocks, *constants[5:])


_selection = launcher(_selection_fwd, _selection_bwd)


@FLA.implements(
    "nsa",
    *_LIMITS,
    on_grid_axis("batch", "q_heads"),
    Rule(
        "sorts one tile of blocks, so needs block_count of at most half of block_size",
        lambda block_count, block_size: 2 * block_count <= block_size,
    ),
)
def nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor,
    g_swa: Tensor,
    block_count: int,
    block_size: int,
    window_size: int,
    softmax_scale: float | None,
) -> Tensor:
    """FLA's own attention serves the window, where its `parallel_nsa` needs the flash-attn package."""
    scale, means = scale_of(softmax_scale, q), mean_pooling(k, block_size)
    compressed, lse = _compression(q, means, mean_pooling(v, block_size), block_size, scale)
    selected = _selection(q, k, v, means.detach(), lse.detach(), block_count, block_size, scale)
    y = torch.addcmul(compressed * g_cmp[..., None], selected, g_slc[..., None])
    if window_size:
        y = torch.addcmul(y, attend(q, k, v, scale, window_size), g_swa[..., None])
    return y.to(q.dtype)
