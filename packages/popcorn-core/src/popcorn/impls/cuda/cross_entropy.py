"""`cross_entropy` in CUDA C++. Where tokens are few, a cluster of blocks shares each one's logits."""

from typing import Any

import torch
from torch import Tensor

from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Needs, Tensors, as_rows, block_for, empty_rows
from popcorn.impls.cuda.common.kernel import is_aligned, kernel, packs_in_row
from popcorn.impls.cuda.common.teams import MOST_THREADS, WARP, Teams, hold_rows
from popcorn.plugin import dense, differentiable

_forward_kernel = kernel("cross_entropy.cu", "cross_entropy_forward", "PPPPqqqiiifff")
_reduce_kernel = kernel("cross_entropy.cu", "cross_entropy_reduce", "PPPPqqi")
_backward_kernel = kernel("cross_entropy.cu", "cross_entropy_backward", "PPPPPqqqiiifff")
_ONE_BLOCK = Teams(MOST_THREADS, 1, 1)


@tunable
def _forward_setting(block: int, itemsize: int) -> list[tuple[int, int, int]]:
    """Packs for each thread, threads for each block, and packs that a thread fetches at once."""
    return [(32, 256, 8), (16, 256, 8), (64, 256, 8), (32, 512, 4)]


@tunable
def _backward_setting(itemsize: int) -> list[tuple[int, int]]:
    """Packs for each thread, and threads for each block."""
    return [(4, 128), (2, 256), (4, 256), (2, 128)]


def _fwd(
    needs: Needs, logits: Tensor, labels: Tensor, ignore: int, smoothing: float, reduction: str, cap: float, z: float
) -> tuple[Tensor, Tensors]:
    (tokens, vocab), itemsize, device = logits.shape, logits.element_size(), logits.get_device()
    (rows, stride), labels = as_rows(logits), dense(labels)
    losses, stats = (labels.new_empty(size, dtype=torch.float32) for size in (tokens, 2 * tokens + 1))
    setting = _forward_setting(device, block_for(vocab), itemsize)
    teams, held = hold_rows(device, tokens, packs_in_row(vocab, itemsize), 1, *setting)
    variant = rows.dtype, labels.dtype, is_aligned(rows, vocab, stride), cap > 0, smoothing > 0
    _forward_kernel(device, variant, teams.threads, teams.shared(held), teams.cluster)(
        -(-tokens // teams.per_block) * teams.cluster,
        (rows, labels, losses, stats),
        (tokens, stride, ignore, vocab, teams.lanes, held, smoothing, cap, z),
    )
    if reduction == "none":
        return losses, (logits, labels, stats)
    loss = losses.new_empty(())
    launch = _reduce_kernel(device, (labels.dtype,), _ONE_BLOCK.threads, _ONE_BLOCK.shared(0))
    launch(1, (losses, labels, stats, loss), (tokens, ignore, int(reduction == "mean")))
    return loss, (logits, labels, stats)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *constants: Any) -> Tensors:
    (logits, labels, stats), (ignore, smoothing, reduction, cap, z) = saved, constants[2:]
    (tokens, vocab), itemsize, device = logits.shape, logits.element_size(), logits.get_device()
    (rows, stride), dlogits = as_rows(logits), empty_rows(logits)
    packs, threads = _backward_setting(device, itemsize)
    row_packs = packs_in_row(vocab, itemsize)
    threads = min(threads, -(-row_packs // (packs * WARP)) * WARP)
    pieces = -(-row_packs // (packs * threads))
    variant = rows.dtype, labels.dtype, is_aligned(rows, vocab, stride), cap > 0, packs
    _backward_kernel(device, variant, threads)(
        tokens * pieces,
        (rows, labels, stats, dense(grads[0]), dlogits),
        (tokens, stride, ignore, vocab, pieces, int(reduction != "none"), smoothing, cap, z),
    )
    return (dlogits,)


_apply = differentiable(_fwd, _bwd)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    return _apply(logits, labels, ignore_index, label_smoothing, reduction, softcap or 0.0, z_loss)
