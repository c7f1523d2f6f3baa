"""Cuts sequences, batched or packed, into chunks of one size, and joins the results."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import packed_lengths

_SMALLEST_FOR_SHORT_SEQUENCES = 16  # below this, one long sequence among them takes too many rounds


@dataclass(frozen=True)
class Chunks:
    """Where each token lies in [chunks, heads, size, ...].

    Chunks are ordered by round: the first chunk of every sequence, then the second of those that have one, and
    so on. Longer sequences come first, so those of a round are the leading ones of the round before. A sequence's
    last chunk is filled with zeros, and an empty sequence has one chunk of them.
    """

    batch: int
    seq: int
    size: int
    rounds: Sequence[int]  # how many chunks each round has
    slots: Tensor | None = None  # if packed, each token's index among all the chunks' positions
    order: Tensor | None = None  # the sequences from most chunks to fewest, unless they come that way

    def split(self, x: Tensor) -> Tensor:
        """[batch, seq, heads, ...] as [chunks, heads, size, ...]."""
        if self.slots is not None:
            count = sum(self.rounds)
            x = x.new_zeros(count * self.size, *x.shape[2:]).index_copy(0, self.slots, x.squeeze(0))
            return x.unflatten(0, (count, self.size)).transpose(1, 2).contiguous()
        count = len(self.rounds)
        if padding := count * self.size - self.seq:
            x = F.pad(x, [0, 0] * (x.ndim - 2) + [0, padding])
        if count == 1:
            return x.transpose(1, 2)
        return x.unflatten(1, (count, self.size)).transpose(0, 1).transpose(2, 3).contiguous().flatten(0, 1)

    def join(self, x: Tensor) -> Tensor:
        """The inverse of `split`. The result is contiguous."""
        x, count = x.transpose(1, 2), len(self.rounds)
        if self.slots is not None:
            return x.flatten(0, 1).index_select(0, self.slots)[None]
        if count > 1:
            x = x.unflatten(0, (count, self.batch)).transpose(0, 1).flatten(1, 2)
        return (x if x.shape[1] == self.seq else x[:, : self.seq]).contiguous()


def _fitted(size: int, length: int) -> int:
    """`size`, halved for as long as it holds `length`."""
    while size > 1 and size // 2 >= length:
        size //= 2
    return size


def _cut_batch(batch: int, seq: int, size: int, exact: bool) -> Chunks:
    size = size if exact else _fitted(size, seq)
    return Chunks(batch, seq, size, [batch] * max(1, -(-seq // size)))


def _cut_packed(cu_seqlens: Tensor, seq: int, size: int, exact: bool) -> Chunks:
    offsets = cu_seqlens.to("cpu", torch.int64)
    lengths = offsets.new_tensor(packed_lengths(offsets, seq))
    if not exact:
        typical = max(_SMALLEST_FOR_SHORT_SEQUENCES, seq // len(lengths))
        size = _fitted(size, min(int(lengths.max()), typical))
    counts = ((lengths + size - 1) // size).clamp_min(1)
    order = counts.argsort(descending=True, stable=True)
    rounds = len(counts) - counts.bincount().cumsum(0)[:-1]
    owner = torch.repeat_interleave(lengths)
    position = torch.arange(seq, device="cpu") - offsets[owner]
    chunk = (rounds.cumsum(0) - rounds)[position // size] + order.argsort()[owner]
    slots = (chunk * size + position % size).to(cu_seqlens.device)
    in_order = bool((counts.diff() <= 0).all())
    return Chunks(1, seq, size, rounds.tolist(), slots, None if in_order else order.to(cu_seqlens.device))


def is_launch_bound(x: Tensor) -> bool:
    """On an accelerator a small operation costs its launch, so more arithmetic in fewer steps pays."""
    return x.device.type != "cpu"


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def chunkwise(
    mix: Callable[..., Sequence[Tensor]],
    state: Tensor,
    tokens: Sequence[Tensor],
    cu_seqlens: Tensor | None,
    size: int | None = None,
    exact: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run `outputs, state = mix(chunks, state, *tokens)` on tokens cut into chunks, as `scan` does on single ones.

    `state` is [states, heads, ...] and sets the working precision; each of `tokens` is [batch, seq, heads, ...].
    A token of zeros must leave the state as it is. `size` is a power of two, and short sequences get a smaller
    one, down to 1 when decoding. An `exact` size may be any number, and is kept.
    """
    batch, seq = tokens[0].shape[:2]
    size = size or (64 if is_launch_bound(state) else 32)
    chunks = _cut_batch(batch, seq, size, exact) if cu_seqlens is None else _cut_packed(cu_seqlens, seq, size, exact)
    if chunks.order is not None:
        state = state.index_select(0, chunks.order)
    with without_autocast(state.device):
        outputs, state = mix(chunks, state, *(chunks.split(x).to(state.dtype) for x in tokens))
    if chunks.order is not None:
        state = state.index_select(0, chunks.order.argsort())
    return chunks.join(outputs), state.contiguous()


def spread_heads(x: Tensor, heads: int) -> Tensor:
    """Repeat each head of [chunks, heads, ...] for the consecutive heads that share it."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def add_product(x: Tensor, left: Tensor, right: Tensor, sign: int = 1) -> Tensor:
    """x ± left @ right in one pass, for [chunks, heads, rows, columns]."""
    flat = torch.baddbmm(x.flatten(0, 1), left.flatten(0, 1), right.flatten(0, 1), alpha=sign)
    return flat.view(x.shape)
