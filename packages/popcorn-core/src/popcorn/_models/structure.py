"""The structure of a batch: its real tokens, its documents and the positions whose outputs are read.

It is worked out once for a step. Attention and the recurrences then get offsets and a window in place of a mask.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._compat import assert_async, unbacked_size
from popcorn._compile.inlining import is_exporting
from popcorn._models.host import is_readable
from popcorn._runtime.offsets import known_offsets

SHORTEST_ROUNDED = 256  # tokens


class _DistinctRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, x.shape
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.shape).index_put_((ctx.rows,), grad), None


def distinct_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]` where no row comes twice, so that the backward pass needs no atomic adds."""
    return _DistinctRows.apply(x, rows) if is_readable(x) else x.index_select(0, rows)


@dataclass(frozen=True)
class Kept:
    """The tokens that the layers run on, as one row. The last ones are filler, which rounds up their number."""

    rows: Tensor  # indices into the flattened batch
    count: int  # without the filler
    batch: int
    seq: int

    def gather(self, x: Tensor) -> Tensor:
        """[batch, seq, ...] as [1, tokens, ...]."""
        return distinct_rows(x.flatten(0, 1), self.rows)[None]

    def restore(self, x: Tensor) -> Tensor:
        """[1, tokens, ...] as [batch, seq, ...], with zeros in place of the dropped tokens."""
        x, rows = x.flatten(0, 1)[: self.count], self.rows[: self.count].to(x.device)
        return x.new_zeros(self.batch * self.seq, *x.shape[1:]).index_put_((rows,), x).unflatten(0, (self.batch, -1))


@dataclass(frozen=True)
class Lengthened:
    """Rows without padding, which the layers run on with copies of their last token added, to a length that recurs."""

    seq: int
    filler: int

    @staticmethod
    def of(seq: int) -> "Lengthened | None":
        """Adds under 16 tokens or under 3%. A length that is new costs PyTorch and the ops milliseconds on the host."""
        filler = -seq % max(16, 1 << max(seq.bit_length() - 6, 0))
        return Lengthened(seq, filler) if filler and seq >= SHORTEST_ROUNDED else None

    def extend(self, x: Tensor, axis: int) -> Tensor:
        last = x.narrow(axis, self.seq - 1, 1)
        return torch.cat([x, last.expand([self.filler if i == axis % x.ndim else -1 for i in range(x.ndim)])], axis)

    def restore(self, x: Tensor) -> Tensor:
        """[batch, longer, ...] as [batch, seq, ...]. The batch may also have been flattened into one row."""
        return x.reshape(-1, self.seq + self.filler, *x.shape[2:])[:, : self.seq].contiguous()


@dataclass(frozen=True)
class Keys:
    """The keys of documents that also see tokens of others. Each document's own tokens come last."""

    rows: Tensor  # indices of tokens
    offsets: Tensor  # of the documents in `rows`

    def seen(self, offsets: Tensor, tokens: int, window: int | None) -> Tensor:
        """[tokens, tokens], for documents whose queries have these offsets."""
        queries, keys = (torch.arange(n, device=offsets.device) for n in (tokens, len(self.rows)))
        ends = torch.bucketize(queries, offsets, right=True)
        behind = (queries + self.offsets[ends] - offsets[ends])[:, None] - keys
        seen = (behind >= 0) & (behind < (window or len(keys))) & (keys >= self.offsets[ends - 1, None])
        return seen.new_zeros(tokens, tokens).index_add_(1, self.rows, seen)


@dataclass(frozen=True)
class Causal:
    """Stands for an attention mask that hides the future, and whatever else its fields say."""

    window: int | None = None
    visible: Tensor | Keys | None = None  # [batch, 1, 1 or seq, keys]; a layer's own keys are the last ones
    offsets: Tensor | None = None  # of the documents in the flattened batch
    blind: Tensor | None = None  # [tokens, 1, 1]: pads with no real token before them, which attend to nothing
    kept: Kept | Lengthened | None = None  # given if a cache needs the batch's layout back
    tables: dict[str, Any] = field(default_factory=dict)  # where the layers of a step share their cast rotary tables

    def additive(self, query: Tensor, key: Tensor) -> Tensor:
        """The mask itself. Heads come before positions."""
        (batch, _, seq, _), kv_seq = query.shape, key.shape[2]
        if isinstance(self.visible, Keys):
            assert self.offsets is not None
            seen = self.visible.seen(self.offsets, seq, self.window)
            return query.new_zeros(1, 1, seq, seq).masked_fill(~seen, -torch.inf)
        seen = torch.ones(1, 1, seq, kv_seq, dtype=torch.bool, device=query.device).tril(kv_seq - seq)
        if self.window is not None:
            seen = seen.triu(kv_seq - seq - self.window + 1)
        if self.visible is not None:
            seen = seen & self.visible[..., -kv_seq:]
        if self.offsets is not None:
            tokens = torch.arange(batch * seq, device=query.device).view(batch, seq)
            seen = seen & same_document(torch.bucketize(tokens, self.offsets, right=True))
        if self.blind is not None:
            seen = seen & ~self.blind.view(batch, 1, seq, 1)
        return query.new_zeros(seen.shape).masked_fill(~seen, -torch.inf)


@dataclass(frozen=True)
class Recurrence:
    """What a recurrent layer needs to know of the batch."""

    real: Tensor | None = None  # [batch, seq]
    offsets: Tensor | None = None  # of the documents in the flattened batch
    kept: Kept | None = None  # given if the layer must run in the batch's layout, since pads change a cached state

    def last_documents(self, batch: int, seq: int) -> tuple[Tensor, Tensor]:
        """The index of each row's last document, and which tokens of [batch, seq] belong to those."""
        assert self.offsets is not None
        tokens = torch.arange(batch * seq, device=self.offsets.device).view(batch, seq)
        documents = torch.bucketize(tokens, self.offsets, right=True) - 1
        return documents[:, -1], documents == documents[:, -1:]


def round_up(tokens: int) -> int:
    """A token count that recurs from step to step, so that ops find it in their caches, and that suits the products.

    It adds under 128 tokens or under 3%, and never more than an eighth.
    """
    octave = 1 << max(tokens.bit_length() - 1, 0)
    multiple = max(min(octave // 8, 128), octave // 32, 1)
    return max(-(-tokens // multiple), 1) * multiple


def wanted_first(wanted: Tensor, count: int) -> Tensor:
    """The indices of the wanted tokens in order, then those of others up to `count`."""
    return torch.cat([wanted.nonzero(), (~wanted).nonzero()])[:count, 0]


def document_starts(
    shape: tuple[int, int],
    real: Tensor | None,
    positions: Tensor | None,
    labels: Tensor | None,
    offsets: Tensor | None,
    *,
    any_jump: bool,
) -> Tensor | None:
    """Which tokens of [batch, seq] begin a row or a document, or None if no argument could mark one.

    A document begins where the positions start again, where the documents' `labels` change, and at the `offsets`.
    With `any_jump` it also begins where positions skip ahead. Pads belong to the document before them, if any.
    """
    if positions is None and labels is None and offsets is None:
        return None
    device = next(x.device for x in (positions, labels, offsets) if x is not None)
    follows, previous = None, None
    if real is not None:
        previous = torch.where(real, torch.arange(shape[1], device=device), -1).cummax(1).values[:, :-1]
        follows, previous = real[:, 1:] & (previous >= 0), previous.clamp_min(0)

    def steps(x: Tensor) -> Tensor:
        """How much each token's value exceeds that of the real token before it."""
        x = x.expand(shape)
        return x[:, 1:] - (x[:, :-1] if previous is None else x.gather(1, previous))

    starts = torch.zeros(shape[0], shape[1] - 1, dtype=torch.bool, device=device)
    if positions is not None:
        step = steps(positions)
        starts = starts | (step != 1 if any_jump else (step < 0) | (positions[:, 1:] == 0))
    if labels is not None:
        starts = starts | (steps(labels) != 0)
    if offsets is not None:
        total = shape[0] * shape[1]
        fits = offsets[-1] == total  # beside a padding mask, they may count the real tokens only
        if real is None:
            assert_async(fits, "cu_seq_lens_q must end at the number of tokens in the batch")
        marked = starts.new_zeros(total + 1).index_fill(0, offsets.long().clamp(0, total), True)
        starts = starts | (marked[:total].view(shape)[:, 1:] & fits)
    return F.pad(starts if follows is None else starts & follows, (1, 0), value=True)


def same_document(documents: Tensor) -> Tensor:
    """[batch, 1, seq, seq], from each token's document."""
    return documents[:, None, :, None] == documents[:, None, None, :]


def offsets_of(starts: Tensor, device: torch.device, filler: int = 0) -> Tensor:
    """The documents' offsets, which the host can read without waiting. `filler` tokens make one more document."""
    bounds = [*starts.flatten().nonzero()[:, 0].tolist(), starts.numel()]
    return known_offsets(bounds + [bounds[-1] + filler] * (filler > 0), device)


@torch.library.custom_op("popcorn::document_offsets", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def traced_offsets(starts: Tensor) -> Tensor:
    """`offsets_of` in a compiled graph, where `nonzero` would be a graph break."""
    return offsets_of(starts.cpu(), starts.device)


@traced_offsets.register_fake
def _(starts: Tensor) -> Tensor:
    return starts.new_empty(unbacked_size(2), dtype=torch.int32)


def takes_traced_offsets() -> bool:
    """True under torch.compile. An exported program must load without the patch, and so without its op."""
    return torch.compiler.is_compiling() and not is_exporting()


def split_at_pads(real: Tensor, starts: Tensor | None, rows: Tensor) -> Tensor:
    """Which of these tokens begin a document, if each run of pads is one too."""
    row_numbers = torch.arange(len(real), device=real.device)[:, None]
    documents = row_numbers if starts is None else starts.flatten().cumsum(0).view_as(real)
    runs = (2 * documents + real).flatten()[rows]
    return F.pad(runs[1:] != runs[:-1], (1, 0), value=True)
