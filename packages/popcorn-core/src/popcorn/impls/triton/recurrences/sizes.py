"""The variant and the sizes of a call, and the sizes of the chunks that follow from them."""

from typing import NamedTuple

from torch import Tensor

from popcorn.impls._layout import block_for, count_slots


class Variant(NamedTuple):
    """The further tensors of a recurrence that reads its state before the token's decay."""

    p: Tensor | None = None  # reads in place of k, for the delta rule or for `b`
    b: Tensor | None = None  # writes what `p` read, beside the token's own write
    bonus: Tensor | None = None  # [heads, key_dim]: q reads early, and sees its own token's key times this


PLAIN = Variant()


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
    chunk: int  # in rows
    key_block: int  # holds a whole key
    steps: int = 1  # rows for each token
    paired: bool = False  # whether a token's rows are those of (p, b) and of (q, k)

    @property
    def model(self) -> tuple[int, int, int, int, bool]:
        """The constants that every kernel starts with."""
        return self.heads, self.v_heads, self.key_dim, self.value_dim, self.per_channel


def sizes_of(
    q: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, offsets: Tensor | None, variant: Variant = PLAIN
) -> Sizes:
    (_, seq, heads, key_dim), (_, writes, v_heads, value_dim), itemsize = q.shape, v.shape, q.element_size()
    per_channel, paired = g is not None and g.ndim == 4, variant.b is not None
    steps = 2 if paired else writes // seq if seq else 1
    key_block = max(block_for(key_dim), 64 if itemsize == 2 else 32)
    # Shared memory must hold two chunks' keys and queries, and a third tile if the delta rule has its own reads.
    own_reads = beta is not None and (per_channel or variant.p is not None)
    chunk = 128 // itemsize // (2 if key_block > 128 and (itemsize == 4 or own_reads) else 1)
    sequences, slots = count_slots(q, offsets, chunk // steps)
    model = heads, v_heads, key_dim, value_dim, per_channel
    return Sizes(q.get_device(), itemsize, seq, sequences, slots, *model, chunk, key_block, steps, paired)
