"""All that a step reads and writes, at fixed addresses and with its lengths on the device.

A row's real tokens fill its slots from the first, so padding takes no room. A sliding layer's slots form a ring.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_PROMPT_TOKENS = 512
COUNTER = "cumulative_length_linear"  # of a recurrent cache layer, in newer versions of `transformers`
_FIRST_BYTES, _FEWEST_SLOTS, _MOST_FIRST_SLOTS = 2**26, 256, 2048


def windows_of(cache: Any) -> tuple[int | None, ...]:
    return tuple(map(_window, cache.layers))


def rows_for(batch: int) -> int:
    """Powers of two up to 16, then multiples of 8."""
    return 1 << (batch - 1).bit_length() if batch <= 16 else -(-batch // 8) * 8


@dataclass
class Ring:
    keys: Tensor  # [rows, slots, heads, width]
    values: Tensor
    window: int | None
    dtypes: tuple[torch.dtype, ...]  # of the keys and values that were loaded, which autocast leaves wider


@dataclass
class States:
    """Of a recurrent layer. One that is only a convolution has no recurrence, and an MLP alone has neither."""

    convolution: Any
    recurrence: Any

    def give(self, layer: Any, batch: int, tokens: int) -> None:
        """Writes the first rows into a cache layer of `transformers`, which has then seen so many tokens."""
        if self.convolution is None:
            return
        layer.update_conv_state(self.convolution[:batch])  # as long as the convolution, so it replaces the state
        if self.recurrence is not None:
            layer.update_recurrent_state(self.recurrence[:batch])
        if hasattr(layer, COUNTER):
            getattr(layer, COUNTER).fill_(tokens)

    def beside(self, layer: Any) -> Iterator[tuple[Tensor, Tensor]]:
        pairs = zip((self.convolution, self.recurrence), _tensors(layer), strict=True)
        return (pair for pair in pairs if pair[0] is not None)


def states_of(layer: Any) -> States:
    return States(*_tensors(layer))


def _attends(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def _window(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)


def _tensors(layer: Any) -> tuple[Any, Any]:
    if hasattr(layer, "conv_states"):
        return layer.conv_states[0], layer.recurrent_states[0]
    return layer.keys, layer.values


def layout_of(cache: Any) -> Hashable:
    """What the caches of `transformers` that one `StepCache` can load have in common."""
    return tuple(
        (_window(layer), x is not None and (x.dtype, x.shape[1], x.shape[2 + _attends(layer) :]))
        for layer in cache.layers
        for x in _tensors(layer)
    )


class StepCache:
    """Rows past the batch are never `active`. A step changes nothing that will be read again in a row that is not."""

    def __init__(self, cache: Any, rows: int, logits: Tensor, product_dtype: torch.dtype | None) -> None:
        self.rows, self.slots, self.layout, device = rows, 0, layout_of(cache), logits.device
        self.tokens = torch.zeros(rows, 1, dtype=torch.int64, device=device)
        self.prompt = torch.zeros(1, MOST_PROMPT_TOKENS, dtype=torch.int64, device=device)
        self.logits = logits.new_zeros(rows, logits.shape[-1])
        self.active = torch.zeros(rows, dtype=torch.bool, device=device)
        # Each row of this starts on a 16-byte boundary, or kernels would copy it.
        self._counters = torch.zeros(4, max(rows, 4), dtype=torch.int32, device=device)[:, :rows]
        self.starts, self.positions, self.counts, self.ends = self._counters  # `ends` counts the step's own token too
        self.layers: list[Ring | States] = []
        for layer in cache.layers:
            if _attends(layer):
                empty = (x.new_zeros(rows, 0, x.shape[1], x.shape[3], dtype=product_dtype) for x in _tensors(layer))
                self.layers.append(
                    Ring(next(empty), next(empty), _window(layer), tuple(x.dtype for x in _tensors(layer)))
                )
            else:
                self.layers.append(
                    States(*(x if x is None else x.new_zeros(rows, *x.shape[1:]) for x in _tensors(layer)))
                )

    def _rings(self) -> Iterator[Ring]:
        return (layer for layer in self.layers if isinstance(layer, Ring))

    @property
    def nbytes(self) -> int:
        tensors = (x for layer in self.layers for x in vars(layer).values() if isinstance(x, Tensor))
        return self.logits.nbytes + sum(x.nbytes for x in tensors)

    def reserve(self, tokens: int, before_moving: Callable[[], None]) -> bool:
        """Makes room for so many tokens in each row, and at most a quarter more. Returns whether anything has moved.

        Memory may run out when only some layers have moved, so graphs must be dropped in `before_moving`.
        """
        if tokens <= self.slots:
            return False
        slot_bytes = sum(x.shape[2:].numel() * x.itemsize for ring in self._rings() for x in (ring.keys, ring.values))
        cheap = min(_FIRST_BYTES // max(self.rows * slot_bytes, 1), _MOST_FIRST_SLOTS)
        step = max(_FEWEST_SLOTS, 1 << max(tokens.bit_length() - 3, 0))
        slots, moved = max(-(-tokens // step) * step, cheap // _FEWEST_SLOTS * _FEWEST_SLOTS), False
        for ring in self._rings():
            if (more := min(slots, ring.window or slots) - ring.keys.shape[1]) > 0:
                before_moving()
                ring.keys, ring.values = (F.pad(x, (0, 0, 0, 0, 0, more)) for x in (ring.keys, ring.values))
                moved = True
        self.slots = slots
        return moved

    def start_after(self, length: int) -> None:
        """For one row, whose keys and values are already in the first slots."""
        self._counters[1:3], self._counters[3] = length, length + 1

    def advance(self) -> None:
        self._counters[1:] += self.active

    def _places(self, real: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each layer, the row and the slot of each token. Pads get the slot that the next step overwrites."""
        seen, rows = real.cumsum(1), torch.arange(len(real), device=real.device)[:, None]
        places = torch.where(real, seen - 1, seen[:, -1:])
        sizes = [layer.keys.shape[1] if isinstance(layer, Ring) else self.slots for layer in self.layers]
        slots = {size: places % size for size in set(sizes)}
        return ((rows, slots[size]) for size in sizes)

    def load(self, cache: Any, real: Tensor, positions: Tensor) -> None:
        """`real` marks the cache's tokens that are not pads, and `positions` are those of the next ones."""
        batch = len(real)
        for x in (self._counters, self.active, self.tokens):
            x.zero_()
        self.positions[:batch], self.counts[:batch] = positions, real.sum(1)
        torch.add(self.counts, 1, out=self.ends)
        for own, layer, (rows, slots) in zip(self.layers, cache.layers, self._places(real), strict=True):
            if isinstance(own, States):
                for state, given in own.beside(layer):
                    state[:batch] = given
                continue
            place = rows, slots[:, -layer.keys.shape[2] :]
            for ring, x in zip((own.keys, own.values), _tensors(layer), strict=True):
                ring.index_put_(place, x.transpose(1, 2).to(ring.dtype))

    def store(self, cache: Any, real: Tensor) -> None:
        """Gives the cache that was loaded the state that the active steps have left. Pads hold zeros."""
        batch, steps = len(real), int(self.counts[0] - real[0].sum())
        real = F.pad(real, (0, steps), value=True)
        for own, layer, (rows, slots) in zip(self.layers, cache.layers, self._places(real), strict=True):
            if isinstance(own, States):
                own.give(layer, batch, real.shape[1])
                continue
            kept = slice(1 - own.window if own.window else 0, None)
            k, v = (
                x[rows, slots[:, kept]].masked_fill_(~real[:, kept, None, None], 0).transpose(1, 2).to(dtype)
                for x, dtype in zip((own.keys, own.values), own.dtypes, strict=True)
            )
            if not layer.is_initialized:
                layer.lazy_initialization(k, v)
            layer.keys, layer.values = k.contiguous(), v.contiguous()
            if own.window:
                layer.cumulative_length = real.shape[1]


def empty_out(cache: Any) -> None:
    """Frees the keys and values of a cache that has been loaded."""
    for layer in filter(_attends, cache.layers):
        layer.keys, layer.values = layer.keys.new_empty(0), layer.values.new_empty(0)
