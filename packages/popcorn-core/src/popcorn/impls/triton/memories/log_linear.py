"""Log-linear attention: pairs within a chunk, a tree of sums between chunks, and level memories between calls."""

from typing import Any

import torch
from torch import Tensor

from popcorn._ops._sequences import Result
from popcorn._ops.log_linear_attention import level
from popcorn.impls._layout import Needs, Tensors, block_for, count_slots, dense_if_given
from popcorn.impls.triton.memories.level_memories import read_levels, write_levels
from popcorn.impls.triton.memories.steps import is_step, step_levels
from popcorn.impls.triton.memories.tree import LEVELS_REACHED, PIECE, decays_kernel, nodes_kernel, pieces_kernel
from popcorn.impls.triton.memories.tree_reads import gates_kernel, gradients_kernel, output_kernel
from popcorn.impls.triton.recurrences.decay import HEAD_ROWS
from popcorn.impls.triton.scans.hgrn import hgrn
from popcorn.plugin import dense, differentiable


def _settings(q: Tensor, v: Tensor, scales: Tensor, offsets: Tensor | None, starts: Tensor | None) -> tuple[Any, ...]:
    """The slots, the kernels' integers, and their constants."""
    (_, seq, heads, key_dim), value_dim, chunk = q.shape, v.shape[3], 128 // q.element_size()
    sequences, slots = count_slots(q, offsets, chunk)
    keys, values = max(chunk, block_for(key_dim)), chunk if value_dim <= chunk else 2 * chunk
    constants = heads, key_dim, value_dim, scales.shape[3], chunk, keys, values, max(1, -(-value_dim // values))
    return slots + (0 if starts is None else sequences), (seq, sequences), constants


def _nodes(
    x: Tensor, y: Tensor, scales: Tensor | None, shared: Tensors, integers: tuple[int, int], constants: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    (_, key_dim, value_dim, _, chunk), (_, starts, decays) = constants[:5], shared
    chunks, places = -(-integers[0] // chunk) + (starts is not None), len(decays)
    kinds = 2 if chunks > PIECE.value + 1 else 1  # nodes, and their other pieces
    nodes, across = x.new_empty((kinds * places, key_dim, value_dim)), decays.new_empty(kinds * places)
    if chunks > 1:
        programs = len(nodes) * -(-key_dim // chunk) * max(1, -(-value_dim // chunk))
        nodes_kernel(programs, 4, (x, y, scales, *shared, nodes, across), (*integers, places), (), constants[:5])
    if kinds == 1:
        return nodes, across
    whole, constants = decays.new_empty(places), (x.shape[2], key_dim * value_dim, scales is not None, chunk, 2048)
    pieces_kernel(places, 8, (*shared[:2], nodes, across, whole), (*integers, places), (), constants)
    return nodes, whole


def _fwd(
    needs: Needs, q: Tensor, k: Tensor, v: Tensor, g: Tensor, scales: Tensor, offsets: Tensor | None,
    starts: Tensor | None,
) -> tuple[Tensor, Tensors]:  # fmt: skip
    q, k, v, g, scales = map(dense, (q, k, v, g, scales))
    slots, integers, constants = _settings(q, v, scales, offsets, starts)
    heads, chunk = constants[0], constants[4]
    decays, out = q.new_empty((slots * heads, HEAD_ROWS.value * chunk), dtype=torch.float32), torch.empty_like(v)
    shared = offsets, starts, decays
    decays_kernel(len(decays), 1, (g, *shared), integers, (), (heads, chunk))
    tensors = q, k, v, scales, *shared, *_nodes(k, v, None, shared, integers, constants)
    output_kernel(len(decays) * constants[-1], 4, (*tensors, out), integers, (), constants)
    return out, (*tensors, g)


def _bwd(needs: Needs, grads: Tensors, saved: Tensors, *given: Any) -> Tensors:
    (q, k, v, scales, offsets, starts, decays, _, _, g), d_out = saved, dense(grads[0])
    slots, integers, constants = _settings(q, v, scales, offsets, starts)
    heads, chunk, programs = constants[0], constants[4], len(decays)
    dq, dk, dv, dg = map(torch.empty_like, (q, k, v, g))
    d_scales = torch.empty_like(scales) if scales.shape[3] <= LEVELS_REACHED.value else torch.zeros_like(scales)
    sums = decays.new_empty((programs, 2, chunk)), decays.new_empty((heads, LEVELS_REACHED.value, slots))
    d_nodes = _nodes(q, d_out, scales, saved[4:7], integers, constants)
    tensors = *saved[:-1], d_out, *d_nodes, dq, dk, dv, d_scales, *sums
    gradients_kernel(programs * (2 + constants[-1]), 4, tensors, (*integers, slots), (), constants)
    gates_kernel(programs, 4, (offsets, starts, *sums, dg), (*integers, slots), (), (heads, chunk))
    return dq, dk, dv, dg, d_scales


_within_call = differentiable(_fwd, _bwd)


def _running_sums(g: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """The sums up to each token, and over each sequence."""
    return hgrn(g, torch.zeros_like(g), None, True, offsets)  # type: ignore[return-value]


def log_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    level_scales: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    offsets = dense_if_given(cu_seqlens)
    if initial_state is None and not output_final_state:
        return _within_call(q, k, v, g, level_scales, offsets, None)
    if initial_state is not None and is_step(offsets, q, k, v, g, level_scales, initial_state):
        return step_levels(q, k, v, g, level_scales, initial_state, output_final_state)

    batch, seq, heads, levels = level_scales.shape
    token, every = torch.arange(seq, device=q.device), torch.arange(levels, device=q.device)
    if offsets is None:
        lengths, owner = token.new_full((batch,), seq), torch.arange(batch, device=q.device)[:, None]
    else:
        lengths, owner = offsets.diff(), torch.bucketize(token, offsets[1:-1].long(), right=True)[None]
        token = token - offsets[owner]
    seen = q.new_zeros(len(lengths), dtype=torch.float32) if initial_state is None else initial_state[:, 0].float()
    start = seen.detach().round().long().clamp_min(0)
    before, last, position = (start - 1).clamp_min(0), (start + lengths - 1).clamp_min(0), start[owner] + token
    gates = g.float().clamp_min(-200)  # which keeps the sums finite

    out = _within_call(q, k, v, g, level_scales, offsets, None if initial_state is None else (start % 2**30).int())
    if initial_state is not None:
        memories = initial_state[:, 1:].float().reshape(len(lengths), heads, levels, q.shape[3], v.shape[3])
        from_start, across = _running_sums(gates, offsets)
        lowest = level(position, before[owner], levels)[..., None, None]
        scales = level_scales.where(every > lowest, (level_scales * (every == lowest)).sum(-1, keepdim=True))
        out = out + read_levels(q, scales * from_start.exp()[..., None], memories, offsets)
    if not output_final_state:
        return out

    later = gates.roll(-1, 1).where((position < last[owner])[..., None], 0)
    to_end = _running_sums(later.flip(1), None if offsets is None else seq - offsets.flip(0))[0].flip(1)
    places = level(last[owner], position, levels)[..., None, None] == every
    written = write_levels(k, places * to_end.exp()[..., None], v, offsets)
    if initial_state is not None:
        # The levels up to `joined` now lie in one block, as the last token sees them.
        joined, every = level(last, before, levels)[:, None, None, None, None], every[:, None, None]
        moved = memories.where(every <= joined, 0).sum(2, keepdim=True)
        kept = memories.where(every > joined, moved * (every == joined))
        written = torch.addcmul(written, across.exp()[..., None, None, None], kept)
    return out, torch.cat([(seen + lengths)[:, None], written.flatten(1)], 1)
