"""The structure of a batch under `context_parallel`, where each rank has only a part of every row."""

import contextlib
import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from popcorn._models.batch import Batch
from popcorn._models.host import HostCopy, upload
from popcorn._models.padding import Reads, Route
from popcorn._models.structure import Causal, Recurrence, offsets_of, split_at_pads


def own_positions(batch: Batch) -> Tensor:
    """[1, seq]: where this rank's tokens are in a whole row."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(own_positions)(batch)
    from popcorn._sharding.context import pieces_of

    spans = pieces_of().spans(batch.tokens.shape[1])
    return torch.cat([torch.arange(*span, device=batch.tokens.device) for span in spans])[None]


def frequencies_of_whole_rows(rotary: Any, positions: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Dynamic and long RoPE choose their frequencies by the highest position. In the block, that is of all ranks."""
    kinds: Any = getattr(rotary, "rope_type", None) or ""  # one, or one for each kind of layer
    if not any("dynamic" in kind or kind == "longrope" for kind in ([kinds] if type(kinds) is str else kinds.values())):
        return contextlib.nullcontext()
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(frequencies_of_whole_rows)(rotary, positions)
    from popcorn._sharding.context import pieces_of

    highest, hooks = pieces_of().ranks.gather(positions.max()).max(), contextlib.ExitStack()

    def extend(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = inspect.signature(rotary.forward).bind(*args, **kwargs)
        given = call.arguments["position_ids"]
        call.arguments["position_ids"] = torch.cat([given, highest.expand_as(given[..., :1])], -1)
        return call.args, call.kwargs

    def trim(_: Any, args: tuple[Any, ...], tables: Any) -> Any:
        return tables[:, :-1] if isinstance(tables, Tensor) else tuple(table[:, :-1] for table in tables)

    hooks.enter_context(rotary.register_forward_pre_hook(extend, with_kwargs=True))
    hooks.enter_context(rotary.register_forward_hook(trim, prepend=True))
    return hooks


def across_ranks(batch: Batch, reads: Reads, chunk: int | None) -> dict[str, Any]:
    """Keywords for the stack of layers. The ranks exchange the mask and the positions, to find pads and documents.

    `chunk` is the length from which the model cuts a row into chunks, if it does.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(across_ranks)(batch, reads, chunk)
    from popcorn._sharding.context import over_rows, pieces_of

    pieces, (rows, seq), device = pieces_of(), batch.tokens.shape[:2], batch.tokens.device
    positions, labels, given_offsets = batch.markers
    if chunk is not None and (length := seq * pieces.ranks.count) >= chunk:
        raise ValueError(
            f"popcorn.patch: under context_parallel, rows must be shorter than the model's attention chunk of {chunk} "
            f"tokens, got {length}; shard the batch instead"
        )

    def whole(x: Tensor | None) -> Any:
        return None if x is None else pieces.whole(upload(x, device).long(), 1)

    tokens = torch.empty(rows, seq * pieces.ranks.count, dtype=torch.bool, device=device)
    markers = whole(positions), whole(labels), given_offsets
    real, starts = replace(batch, tokens=tokens, mask=whole(batch.mask), markers=markers).read()
    offsets = None if starts is None else over_rows(offsets_of(starts, device), rows)
    causal, own = Causal(offsets=offsets), None
    if real is not None and batch.mask is not None:
        own, resumes = upload(batch.mask, device).bool(), real[:, 1:] & ~real[:, :-1]
        read = whole(reads.read()).cpu().bool() & ~real if isinstance(reads, HostCopy) else torch.tensor(bool(reads))
        if starts is None and (resumes.any() or read.any()):
            causal = Causal(visible=own[:, None, None])
        elif starts is not None and resumes.any():
            if (resumes & ~starts[:, 1:] & (real.cumsum(1)[:, :-1] > 0)).any():
                raise ValueError(
                    "popcorn.patch: under context_parallel, a packed document has pads inside; remove them"
                )
            split = split_at_pads(real, starts, torch.arange(real.numel(), device="cpu"))
            causal = Causal(offsets=over_rows(offsets_of(split, device), rows))
    route = Route(causal, Recurrence(own, offsets))
    keywords: dict[str, Any] = {"attention_mask": route, "use_cache": False}
    return keywords | ({"popcorn_recurrence": route.recurrence} if batch.recurs else {})
