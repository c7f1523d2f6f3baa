"""Reads a batch's structure from the arguments of a call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from popcorn._models.host import is_readable, on_host, upload
from popcorn._models.keywords import cache_in
from popcorn._models.layers import mixers_of
from popcorn._models.padding import Needs, Route, masked, through_padding
from popcorn._models.structure import (
    Causal,
    Recurrence,
    document_starts,
    offsets_of,
    same_document,
    takes_traced_offsets,
    traced_offsets,
)


@dataclass
class Batch:
    tokens: Tensor  # the ids or the embeddings
    mask: Tensor | None  # of padding
    has_own_mask: bool  # the caller brings a whole attention mask
    past: int | None  # the tokens in the cache, if that can be known
    caches: bool
    recurs: bool  # the model has recurrent layers
    markers: tuple[Tensor | None, ...]  # of documents: positions, labels and offsets

    @staticmethod
    def of(model: Any, layers: list[Any], kwargs: dict[str, Any]) -> "Batch | None":
        """None for arguments that only the model's own code understands, or that it will refuse."""
        ids, embeddings, mask = kwargs.get("input_ids"), kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
        tokens: Any = embeddings if ids is None else ids
        if (ids is None) == (embeddings is None) or tokens.ndim != (3 if ids is None else 2) or not tokens.numel():
            return None
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim in (2, 4)):
            return None
        has_own_mask, (batch, seq) = mask is not None and mask.ndim == 4, tokens.shape[:2]
        positions, labels, offsets = (kwargs.get(name) for name in ("position_ids", "seq_idx", "cu_seq_lens_q"))
        if positions is not None and positions.ndim == 3:  # a text position may come before the three of an image
            positions = positions[0] if len(positions) == 4 else None
        if any(x is not None and x.shape not in ((1, seq), (batch, seq)) for x in (positions, labels)):
            return None
        mixers = [mixers_of(layer) for layer in layers]
        attending = [index for index, (attention, _) in enumerate(mixers) if attention is not None]
        recurring = [index for index, (_, recurrent) in enumerate(mixers) if recurrent is not None]
        mask, cache, past = None if has_own_mask else mask, cache_in(kwargs), None
        if cache is None:
            past = 0
        elif recurring and not attending:  # nothing counts the tokens
            past = None if cache.has_previous_state(recurring[0]) else 0
        elif hasattr(cache, "layers") and hasattr(cache, "get_seq_length"):
            past = cache.get_seq_length(attending[0] if attending else 0)
            if isinstance(past, Tensor):  # a static cache counts on the device
                past = int(past) if seq > 1 and is_readable(past) else None
        if mask is not None and (past is None or mask.shape != (batch, past + seq)):
            return None
        wanted = model.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
        recomputes = getattr(model, "gradient_checkpointing", False) and model.training and torch.is_grad_enabled()
        caches = cache is not None or bool(wanted and not recomputes)
        markers = (positions, labels, offsets) if past == 0 and seq > 1 else (None, None, None)
        return Batch(tokens, mask, has_own_mask, past, caches, bool(recurring), markers)

    @property
    def may_be_packed(self) -> bool:
        return any(marker is not None for marker in self.markers)

    @property
    def is_readable(self) -> bool:
        return all(is_readable(x) for x in (self.tokens, self.mask, *self.markers) if x is not None)

    def read(self) -> tuple[Tensor | None, Tensor | None]:
        """Which tokens are real and which begin a document. Each is None where it is known to say nothing.

        They are on the host, after one wait, unless the batch is not readable.
        """
        readable, given = self.is_readable, (self.mask, *self.markers)
        mask, *markers = on_host(*given) if readable else [x if x is None else x.to(self.tokens.device) for x in given]
        real = None if mask is None else mask.bool()
        # transformers looks for documents itself only in this case, and then also where positions skip ahead.
        any_jump = mask is None and not (self.caches or self.has_own_mask)
        starts = document_starts((self.tokens.shape[0], self.tokens.shape[1]), real, *markers, any_jump=any_jump)
        if not readable:
            return real, starts
        return None if real is None or real.all() else real, starts if starts is None or starts[:, 1:].any() else None

    def offsets(self, starts: Tensor | None) -> Tensor | None:
        if starts is None:
            return None
        return offsets_of(starts, self.tokens.device) if self.is_readable else traced_offsets(starts)

    def route(self, real: Tensor | None, starts: Tensor | None, needs: Needs | None) -> Route:
        """The way through what `read` gave. Without `needs`, pads are hidden by a mask."""
        device, seq = self.tokens.device, self.tokens.shape[1]
        if real is not None and needs is not None:
            return through_padding(real, starts, needs, device)
        if real is None and (starts is None or self.is_readable or takes_traced_offsets()):
            offsets = self.offsets(starts)
            return Route(Causal(offsets=offsets), Recurrence(offsets=offsets))
        offsets = self.offsets(starts) if self.recurs else None
        if real is None and starts is not None:  # offsets have as many entries as the values say, and a mask has not
            return Route(Causal(visible=same_document(starts.cumsum(1))), Recurrence(offsets=offsets))
        assert real is not None
        return masked(upload(real, device), starts, offsets, seq)
