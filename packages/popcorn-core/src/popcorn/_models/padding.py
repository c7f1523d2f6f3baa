"""Chooses the cheapest way through a padded batch that gives every position that is read its stock value."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._models.host import HostCopy, upload
from popcorn._models.structure import (
    Causal,
    Kept,
    Recurrence,
    offsets_of,
    round_up,
    same_document,
    split_at_pads,
    wanted_first,
)

# The positions whose outputs the caller uses, beside the real ones: those with a label, each row's last, or all.
# Without any such word, a pad counts if a real token follows it, since the caller may have a loss of its own.
Reads = HostCopy | Literal["last", "all"] | None

# Rows that are padded on the right need no mask. Dropping a smaller share of them would gain less than it loses
# by copying, and by trading the dense attention kernels for the packed ones.
_WORTH_DROPPING = 0.04


@dataclass(frozen=True)
class Needs:
    """What the model and its caller demand of a way through the batch."""

    reads: Reads
    fixed_layout: bool  # compiled layers would compile again for each number of tokens
    counts_pads: bool  # a window or a recurrence, for which a pad between real tokens takes up a place
    caches: bool


@dataclass(frozen=True)
class Route:
    causal: Causal
    recurrence: Recurrence
    kept: Kept | None = None
    reads_pads: bool = False


def masked(real: Tensor, starts: Tensor | None, offsets: Tensor | None, seq: int) -> Route:
    """The route that hides pads by a mask. It needs no values, and gives pads their stock outputs too."""
    visible = real[:, None, None]
    if starts is not None:
        visible = visible & same_document(starts.cumsum(1))
    return Route(Causal(visible=visible), Recurrence(real[:, -seq:] if seq > 1 else None, offsets), reads_pads=True)


def read_pads(real: Tensor, reads: Reads) -> Tensor:
    if isinstance(reads, HostCopy):
        return reads.read() & ~real
    if reads == "all":
        return ~real
    return F.pad(real[:, 1:], (0, 1), value=reads == "last") & ~real


def through_padding(real: Tensor, starts: Tensor | None, needs: Needs, device: torch.device) -> Route:
    """For a batch with pads and no past. `real` and `starts` are on the host, and the route's tensors on `device`."""
    (batch, seq), read = real.shape, read_pads(real, needs.reads)
    before = real.cumsum(1)
    leading = before == 0
    has_holes = bool((~real & ~leading & (before < before[:, -1:])).any())
    wanted = (real | read).flatten()
    count = int(wanted.sum())
    tokens = round_up(count + 1)  # at least one filler token, which carries the batch's highest position
    only_trailing = not (has_holes or (leading[:, 0] & ~leading[:, -1]).any() or read.any())
    drops = count > 0 and not needs.fixed_layout and tokens <= batch * seq * (1 - _WORTH_DROPPING * only_trailing)
    reads_pads = bool(read.any())

    def in_layout() -> tuple[Tensor, Tensor | None]:
        return upload(real, device), None if starts is None else offsets_of(starts, device)

    if (read & ~leading).any() or (has_holes and (needs.counts_pads or not drops)):
        on_device, offsets = in_layout()
        route = masked(on_device, None if starts is None else upload(starts, device), offsets, seq)
        return Route(route.causal, Recurrence(on_device, offsets), reads_pads=reads_pads)
    if only_trailing and not drops:
        recurrence = Recurrence(*in_layout())
        return Route(Causal(offsets=recurrence.offsets), recurrence)
    if not drops:
        split = offsets_of(split_at_pads(real, starts, torch.arange(batch * seq, device="cpu")), device)
        blind = upload(~real.reshape(-1, 1, 1), device)
        return Route(Causal(offsets=split, blind=blind), Recurrence(*in_layout()), reads_pads=reads_pads)
    rows = wanted_first(wanted, tokens)
    split = offsets_of(split_at_pads(real, starts, rows[:count]), device, tokens - count)
    kept = Kept(upload(rows, device), count, batch, seq)
    pads = upload(~real.flatten()[rows], device) if reads_pads else None
    causal = Causal(None, None, split, None if pads is None else pads[:, None, None], kept if needs.caches else None)
    if needs.caches:
        return Route(causal, Recurrence(*in_layout(), kept), kept, reads_pads)
    return Route(causal, Recurrence(None if pads is None else ~pads[None], split), kept, reads_pads)
