"""The sizes of a call, and those of the chunks that follow from them."""

from typing import NamedTuple

from torch import Tensor

from popcorn.impls._layout import block_for


class Sizes(NamedTuple):
    device: int
    itemsize: int
    seq: int
    sequences: int
    slots: int
    heads: int
    v_heads: int
    key_dim: int
    value_dim: int
    per_channel: bool
    chunk: int
    key_block: int  # holds a whole key

    @property
    def model(self) -> tuple[int, int, int, int, bool]:
        """The constants that every kernel starts with."""
        return self.heads, self.v_heads, self.key_dim, self.value_dim, self.per_channel


def sizes_of(q: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, offsets: Tensor | None) -> Sizes:
    (batch, seq, heads, key_dim), (_, _, v_heads, value_dim), itemsize = q.shape, v.shape, q.element_size()
    per_channel = g is not None and g.ndim == 4
    key_block = max(block_for(key_dim), 64 if itemsize == 2 else 32)
    # Shared memory must hold two chunks' keys and queries, and the keys a second time if they decay by channel.
    crowded = key_block > 128 and (itemsize == 4 or (per_channel and beta is not None))
    chunk = 128 // itemsize // (2 if crowded else 1)
    sequences = batch if offsets is None else offsets.shape[0] - 1
    slots = batch * -(-seq // chunk) if offsets is None else seq // chunk + sequences
    return Sizes(
        q.get_device(),
        itemsize,
        seq,
        sequences,
        slots,
        heads,
        v_heads,
        key_dim,
        value_dim,
        per_channel,
        chunk,
        key_block,
    )
