"""Runs the layers once on the tokens that several rows begin with, as the answers to one prompt do.

The rows form a tree. Each token of it is a query once, and a row attends to copies of its ancestors' keys and values.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Dropout, Module

from popcorn._models.host import upload
from popcorn._models.padding import Route
from popcorn._models.structure import Causal, Kept, Keys, Recurrence, round_up
from popcorn._runtime.offsets import known_offsets

# Sharing spares the products of the repeated tokens, but copies the keys and values of all tokens. On an H100 it
# breaks even where the number of repeated tokens times hidden² is this.
_WORTH_SHARING = 2**30
_LEAST_SHARE = 0.05  # the smallest fraction of the real tokens that must be repeats
# The attributes in which families keep the rates of noise that they add without a `Dropout` module.
_NOISES = ("residual_dropout", "embedding_dropout", "jitter_noise", "input_jitter_noise", "router_jitter_noise")


@dataclass(frozen=True)
class Shared(Kept):
    places: Tensor  # of the real tokens in the flattened batch
    sources: Tensor  # the kept token that stands for each of those

    def restore(self, x: Tensor) -> Tensor:
        real = x.flatten(0, 1).index_select(0, self.sources.to(x.device))
        whole = real.new_zeros(self.batch * self.seq, *real.shape[1:])
        return whole.index_put_((self.places.to(x.device),), real).unflatten(0, (self.batch, -1))


def adds_noise(module: Module) -> bool:
    """Whether the module draws random numbers, which rows that share tokens would share too."""
    if not module.training:
        return False
    return bool(module.p) if isinstance(module, Dropout) else any(map(vars(module).get, _NOISES))


def through_prefixes(ids: Tensor, real: Tensor, hidden: int, device: torch.device) -> Route | None:
    """None if too little is shared, or a row has a hole. `ids` and `real` are on the host, and no pad is read."""
    (batch, seq), lengths = real.shape, real.sum(1)
    texts = ids.masked_fill(~real, -1)  # pads are compared too, as a token's position is its column
    order = torch.tensor(sorted(range(batch), key=texts.tolist().__getitem__), device="cpu")
    texts, real, lengths = texts[order], real[order], lengths[order]
    # In this order, no earlier row has more in common with a row than the one just before it.
    repeats = F.pad((texts[1:] == texts[:-1]).cummin(1).values, (0, 0, 1, 0))
    own = real & ~repeats
    queries = own.sum(1)
    count, total = int(queries.sum()), int(lengths.sum())
    if (total - count) * hidden**2 < _WORTH_SHARING or total - count < _LEAST_SHARE * total:
        return None
    tokens = round_up(count + 1)  # at least one filler token, as in any batch without its padding
    if (F.pad(real, (1, 1)).diff().sum(1) > 2).any() or tokens > batch * seq:
        return None
    slots = (own.flatten().cumsum(0).view(batch, seq) - 1).masked_fill(~own, 0).cummax(0).values
    places = order[:, None] * seq + torch.arange(seq, device="cpu")
    asks = queries > 0  # a row that repeats another in full has no queries
    keys = slots[real & asks[:, None]]
    spare = round_up(len(keys) + tokens - count) - len(keys)  # the filler's keys round up their number too
    keys = torch.cat([keys, count + torch.arange(spare, device="cpu") % (tokens - count)])
    offsets, key_offsets = (
        known_offsets([0, *accumulate([*sizes[asks].tolist(), filler])], device)
        for sizes, filler in ((queries, tokens - count), (lengths, spare))
    )
    rows = torch.cat([places[own], places[~own][: tokens - count]])
    kept = Shared(upload(rows, device), count, batch, seq, upload(places[real], device), upload(slots[real], device))
    return Route(Causal(visible=Keys(upload(keys, device), key_offsets), offsets=offsets), Recurrence(), kept)
