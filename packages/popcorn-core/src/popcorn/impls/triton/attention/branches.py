"""Launches the kernels of one branch of native sparse attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn._runtime.tuning import tunable
from popcorn.impls._layout import Tensors, multiprocessors
from popcorn.impls.triton.attention.branch_keys import band_key_kernel, chosen_key_kernel, collect_kernel
from popcorn.impls.triton.attention.branch_queries import branch_kernel, branch_query_kernel
from popcorn.impls.triton.attention.lists import list_blocks, list_tokens
from popcorn.impls.triton.attention.tiles import Tiling, count_tiles, full_side, padded, query_tilings

_PIECE_ROWS = 4096  # so many that a piece's partial gradient is a sixteenth of the bytes that it reads


class Selection(NamedTuple):
    chosen: Tensor
    block_count: int
    block_size: int


class Branch(NamedTuple):
    """Token i sees the last `window` of the first (i + 1) // stride keys, or those of them in its selection."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None
    scale: float
    stride: int = 1
    window: int | None = None
    selection: Selection | None = None

    def sizes(self) -> tuple[int, ...]:
        batch, kv_seq, heads, _ = self.k.shape
        seq = self.q.shape[1]
        return seq, kv_seq, batch * heads, min(self.stride, seq + 1), min(self.window or kv_seq, kv_seq)

    def constants(self) -> tuple[int, ...]:
        (heads, dim), value_dim = self.k.shape[2:], self.v.shape[3]
        return heads, dim, padded(dim), value_dim, padded(value_dim), self.q.shape[2] // heads

    def tiling(self, which: tunable[Tiling]) -> Tiling:
        width = padded(max(self.k.shape[3], self.v.shape[3]))
        rows, keys, warps, stages = which(self.q.get_device(), width, self.q.element_size(), bool(self.selection))
        return rows, min(keys, padded(self.selection.block_size)) if self.selection else keys, warps, stages


@tunable
def _forward_tiling(width: int, itemsize: int, selected: bool) -> list[Tiling]:
    return query_tilings(width, itemsize)


@tunable
def _query_tiling(width: int, itemsize: int, selected: bool) -> list[Tiling]:
    return query_tilings(width, itemsize)


@tunable
def _key_tiling(width: int, itemsize: int, selected: bool) -> list[Tiling]:
    if (side := full_side(width, itemsize)) < 64:
        return [(side, side, 4, 1)]
    if selected:
        return [(64, 64, 4, 3), (64, 64, 4, 5)]
    return [(64, 64, 4, 2), (32, 64, 4, 3), (64, 128, 8, 3)]


def _launch_queries(kernel: Any, tiling: tunable[Tiling], branch: Branch, others: Tensors, *flags: bool) -> None:
    rows, keys, warps, stages = branch.tiling(tiling)
    sizes, constants = branch.sizes(), branch.constants()
    lists: Tensors = None, None
    listed = block_size = 0
    if branch.selection:
        chosen, count, block_size = branch.selection
        lists = chosen, list_blocks(chosen, constants[-1], rows, count, block_size)
        listed = lists[1].shape[2]
    programs = sizes[2] * count_tiles(sizes[0] * constants[-1], rows)
    tensors, sizes = (*branch[:4], *lists, *others), (*sizes, listed, *map(int, flags))
    kernel(programs, warps, tensors, sizes, (branch.scale,), (*constants, rows, keys, block_size), stages)


def attend(
    branch: Branch, out: Tensor | None, y: Tensor | None = None, adds: bool = False, natural_lse: Tensor | None = None
) -> Tensor:
    """Writes the output to `out`, writes or adds it to `y` times the gate, and returns the base-2 log-sum-exp."""
    lse = branch.q.new_empty(branch.q.shape[:3], dtype=torch.float32)
    _launch_queries(branch_kernel, _forward_tiling, branch, (out, lse, y, natural_lse), adds)
    return lse


def query_gradients(
    branch: Branch, out: Tensor, lse: Tensor, dy: Tensor, dq: Tensor, adds: bool, wanted: bool
) -> tuple[Tensor | None, Tensors]:
    """Writes or adds to `dq` if it is wanted. Returns the gate's gradient, and the key kernels' terms."""
    dout, dgate = (None, None) if branch.gate is None else (torch.empty_like(dy), torch.empty_like(branch.gate))
    terms = lse.new_empty((*lse.shape, 2))
    _launch_queries(branch_query_kernel, _query_tiling, branch, (out, lse, dy, dout, terms, dgate, dq), adds, wanted)
    return dgate, (dy if dout is None else dout, terms)


def band_gradients(branch: Branch, terms: Tensors) -> tuple[Tensor, Tensor]:
    """The gradients of k and v in float32, as [batch, kv_seq, kv_heads, parts, ...]."""
    rows, keys, warps, stages = branch.tiling(_key_tiling)
    sizes, constants = branch.sizes(), branch.constants()
    seq, kv_seq, lanes, stride, window = sizes
    tiles, steps = lanes * count_tiles(kv_seq, keys), min(seq, (window + keys) * stride) * constants[-1] // rows
    # Enough programs for several waves, but none so short that writing its part takes much of its time.
    parts = max(1, min(8 * multiprocessors(branch.q.get_device()) // max(1, tiles), steps // 8))
    dk, dv = (x.new_empty((*x.shape[:3], parts, x.shape[3]), dtype=torch.float32) for x in (branch.k, branch.v))
    tensors, sizes = (*branch[:3], *terms, dk, dv), (*sizes, parts)
    band_key_kernel(tiles * parts, warps, tensors, sizes, (branch.scale,), (*constants, rows, keys), stages)
    return dk, dv


def chosen_gradients(branch: Branch, selection: Selection, terms: Tensors) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Each block's first piece, and the gradients of k and v in float32, as [lanes, pieces, block_size, ...]."""
    rows, keys, warps, stages = branch.tiling(_key_tiling)
    (seq, _, lanes, *_), (heads, dim, width, _, _, group) = branch.sizes(), branch.constants()
    chosen, count, block_size = selection
    lists = list_tokens(chosen, count_tiles(_PIECE_ROWS, group), count, block_size)
    _, pieces, piece_size = lists.tokens.shape
    dk, dv = (chosen.new_empty((lanes, pieces, block_size, dim), dtype=torch.float32) for _ in range(2))
    tensors, sizes = (*branch[:3], *terms, *lists, dk, dv), (seq, pieces, piece_size)
    programs = lanes * pieces * count_tiles(block_size, keys)
    constants = heads, dim, width, group, rows, keys, block_size
    chosen_key_kernel(programs, warps, tensors, sizes, (branch.scale,), constants, stages)
    return lists.firsts, (dk, dv)


def collect(x: Tensor, firsts: Tensor, pieces: Tensor, means: Tensor, window: Tensor | None) -> Tensor:
    """The gradient of x, which is k or v, from those of the three branches."""
    (batch, seq, heads, dim), block_size, out = x.shape, pieces.shape[2], torch.empty_like(x)
    programs = batch * heads * count_tiles(seq, block_size) * count_tiles(block_size, 16)
    tensors = firsts, pieces, means, means if window is None else window, out
    sizes = seq, heads, pieces.shape[1], 0 if window is None else window.shape[3]
    collect_kernel(programs, 4, tensors, sizes, (), (dim, padded(dim), 16, block_size))
    return out
