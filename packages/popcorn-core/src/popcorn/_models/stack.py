"""The stack of decoder layers. It works out the batch's structure, drops the padding, and defers residual adds.

Each of these changes what passes between modules, so none happens while a hook could see it.
"""

import copy
import inspect
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module

from popcorn._models.attention import Attention
from popcorn._models.families import are_known, asks_for, family_of, home_of, source_of
from popcorn._models.gated_delta import GatedDelta
from popcorn._models.layers import WIDTH, Layer, norm_stand_in
from popcorn._models.norms import Unsummed, absorbs_add
from popcorn._models.observers import (
    descendants,
    is_compiled,
    is_inspected,
    is_intercepted,
    is_sdpa_replaced,
    is_tokenwise,
    is_watched,
    unwrapped,
)
from popcorn._models.padding import Needs, Reads, Route, masked, through_padding
from popcorn._models.probe import Fake, Probe, stand_in
from popcorn._models.rebinding import rebound
from popcorn._models.structure import (
    Causal,
    Kept,
    Recurrence,
    document_starts,
    is_readable,
    offsets_of,
    on_host,
    same_document,
    takes_traced_offsets,
    traced_offsets,
    upload,
)
from popcorn._models.swap import Swap, Unfit, swap_of

_FULL, _SLIDING = "create_causal_mask", "create_sliding_window_causal_mask"
_RECURRENT = "create_recurrent_attention_mask"
_OVERLAID = ("sdpa", "eager", "flex_attention")  # FlashAttention takes no mask, and finds the documents itself


def _full(attention_mask: Route, **others: Any) -> Causal:
    return attention_mask.causal


def _sliding(config: Any, attention_mask: Route, **others: Any) -> Causal:
    return replace(attention_mask.causal, window=config.sliding_window, tables={})


def _recurrent(attention_mask: Route, **others: Any) -> Tensor | None:
    return attention_mask.recurrence.real


@dataclass(frozen=True)
class _Packed:
    """The caller's mask and each token's document, on their way to the model's own mask functions."""

    mask: Tensor | None
    documents: Tensor

    def together(self, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        last = self.documents.shape[1] - 1  # a static cache has more keys than tokens
        return self.documents[row, query] == self.documents[row, key.clamp(max=last)]


@dataclass(frozen=True)
class _Apart:
    """Calls one of the model's own mask functions so that it keeps documents apart, even with a cache or padding."""

    home: Any
    name: str

    def __call__(self, attention_mask: _Packed, **arguments: Any) -> Any:
        make = getattr(self.home, self.name)
        return make(attention_mask=attention_mask.mask, and_mask_function=attention_mask.together, **arguments)


@dataclass
class _Batch:
    """The arguments of a call that bear on its structure."""

    tokens: Tensor  # the ids or the embeddings
    mask: Tensor | None
    past: int | None  # the tokens in the cache, if that can be known
    caches: bool
    markers: tuple[Tensor | None, ...]  # of documents: positions, labels and offsets

    def read(self) -> tuple[Tensor | None, Tensor | None]:
        """Which tokens are real and which begin a document, or None where that is trivial. It waits once."""
        mask, *markers = on_host(self.mask, *self.markers)
        real, starts = self.analyse(mask, *markers)
        return None if real is None or real.all() else real, starts if starts is None or starts[:, 1:].any() else None

    def analyse(self, mask: Tensor | None, *markers: Any) -> tuple[Tensor | None, Tensor | None]:
        real, (positions, labels, offsets) = None if mask is None else mask.bool(), markers
        any_jump = mask is None and not self.caches  # the only case in which transformers looks for documents itself
        shape = self.tokens.shape[0], self.tokens.shape[1]
        return real, document_starts(shape, real, positions, labels, offsets, any_jump)


def _batch(model: Any, kwargs: dict[str, Any], attention_layer: int) -> _Batch | None:
    """None if the caller brings masks of its own, or arguments that the model will refuse."""
    ids, embeddings, mask = kwargs.get("input_ids"), kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
    tokens, cache = embeddings if ids is None else ids, _cache(kwargs)
    if (ids is None) == (embeddings is None) or tokens.ndim != (3 if ids is None else 2) or not tokens.numel():
        return None
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        return None
    positions, labels, offsets = (kwargs.get(name) for name in ("position_ids", "seq_idx", "cu_seq_lens_q"))
    if positions is not None and positions.ndim == 3:  # a text position may come before the three of an image
        positions = positions[0] if len(positions) == 4 else None
    batch, seq = tokens.shape[:2]
    if any(x is not None and x.shape not in ((1, seq), (batch, seq)) for x in (positions, labels)):
        return None
    past = 0 if cache is None else cache.get_seq_length(attention_layer) if hasattr(cache, "layers") else None
    if isinstance(past, Tensor):  # a static cache counts on the device
        past = int(past) if seq > 1 and is_readable(past) else None
    if mask is not None and (past is None or mask.shape != (batch, past + seq)):
        return None
    wanted = model.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
    recomputes = model.gradient_checkpointing and model.training and torch.is_grad_enabled()
    markers = (positions, labels, offsets) if past == 0 and seq > 1 else (None, None, None)
    return _Batch(tokens, mask, past, cache is not None or bool(wanted and not recomputes), markers)


def _cache(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("past_key_values") if kwargs.get("cache") is None else kwargs["cache"]


@dataclass
class Stack(Swap):
    adds: bool
    masks: bool
    pads_are_read: bool = False  # by a head whose loss the patch does not know
    handles_modes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.home = home_of(self.stock)
        self.makers = {name: getattr(self.home, name) for name in (_FULL, _SLIDING) if hasattr(self.home, name)}
        self.structured = rebound(self.stock.forward, {_FULL: _full, _SLIDING: _sliding, _RECURRENT: _recurrent})
        self.apart = rebound(
            self.stock.forward, {name: _Apart(self.home, name) for name in (_FULL, _SLIDING, _RECURRENT)}
        )
        self.positional = tuple(inspect.signature(source_of(self.stock)).parameters)[1:-1]
        self.has_sinks = family_of(self.stock).sinks

    @property
    def ops(self) -> tuple[str, ...]:
        return ("add_rms_norm",) * self.adds + ("attn", "attn_varlen") * self.masks

    def forward(self, model: Any, *args: Any, popcorn_reads: Reads = None, **kwargs: Any) -> Any:
        named = dict(zip(self.positional, args, strict=False))
        if len(named) < len(args) or any(name in kwargs for name in named):
            return self.stock.forward(model, *args, **kwargs)
        kwargs, layers = named | kwargs, [unwrapped(layer) for layer in model.layers]
        intercepted, ours = is_intercepted(), all(type(swap_of(layer)) is Layer for layer in layers)
        understood = ours and not intercepted and are_known(kwargs)
        if understood and self.adds and _may_defer(model, kwargs):
            kwargs["popcorn_unsummed"] = True
        if ours and intercepted:
            kwargs["popcorn_own_code"] = True
        attention = [layer._modules.get("self_attn") for layer in layers]
        first = next((index for index, module in enumerate(attention) if module is not None), 0)
        batch = _batch(model, kwargs, first) if _is_causal(model, kwargs) and not is_sdpa_replaced() else None
        if batch is None:
            return self.stock.forward(model, **kwargs)
        structured = understood and self._takes_structure(model, layers, kwargs)
        recurs = any(module is None for module in attention)
        if not structured and all(marker is None for marker in batch.markers):
            return self.stock.forward(model, **kwargs)
        route, starts = self._route(model, layers, batch, popcorn_reads, kwargs, structured, recurs)
        if recurs and ours:
            kwargs["popcorn_recurrence"] = route.recurrence
        # Eager attention gives a query that sees nothing the mean of all values, where the ops give zero.
        averages = model.config._attn_implementation == "eager" and not self.has_sinks
        scored = torch.is_grad_enabled() or popcorn_reads not in (None, "last")
        if structured and not (averages and route.reads_pads and scored):
            if route.kept is not None:
                return self._without_padding(model, route, route.kept, kwargs)
            return self.structured(model, **kwargs | {"attention_mask": route})
        if "popcorn_recurrence" in kwargs:
            kwargs["popcorn_recurrence"] = Recurrence(None, None if starts is None else _offsets(starts, batch))
        if starts is None or model.config._attn_implementation not in _OVERLAID:
            return self.stock.forward(model, **kwargs)
        documents = upload(starts.cumsum(1), batch.tokens.device)
        return self.apart(model, **kwargs | {"attention_mask": _Packed(batch.mask, documents)})

    def _takes_structure(self, model: Any, layers: list[Any], kwargs: dict[str, Any]) -> bool:
        """Whether every attention layer will call an op, and nothing else looks at its mask."""
        cache, implementation = _cache(kwargs), model.config._attn_implementation
        if not self.masks or asks_for("output_attentions", model, kwargs):
            return False
        if cache is not None and type(cache) is not self.home.DynamicCache:
            return False
        if any(getattr(self.home, name) is not make for name, make in self.makers.items()):
            return False
        for layer in layers:
            if is_inspected(layer):
                return False
            if (module := layer._modules.get("self_attn")) is not None:
                swap = swap_of(module)
                if type(swap) is not Attention or not swap.takes_structure(module, implementation):
                    return False
        return True

    def _route(
        self,
        model: Any,
        layers: list[Any],
        batch: _Batch,
        reads: Reads,
        kwargs: dict[str, Any],
        structured: bool,
        recurs: bool,
    ) -> tuple[Route, Tensor | None]:
        """The way through the batch, and which tokens begin a document."""
        seq, device = batch.tokens.shape[1], batch.tokens.device
        if not all(is_readable(x) for x in (batch.tokens, batch.mask, *batch.markers) if x is not None):
            real, starts = batch.analyse(*(x if x is None else x.to(device) for x in (batch.mask, *batch.markers)))
            if starts is None or takes_traced_offsets():
                wanted = starts is not None and (recurs or (structured and real is None))
                return masked(real, starts, traced_offsets(starts) if wanted else None, seq), starts  # type: ignore[arg-type]
            if real is None:  # offsets have as many entries as the values say, so a mask takes their place
                causal = Causal(visible=same_document(starts.cumsum(1)))
                return Route(causal, Recurrence(None, _offsets(starts, batch) if recurs else None)), starts
            return masked(real, starts, _offsets(starts, batch) if recurs else None, seq), starts
        needs = None
        if structured and batch.mask is not None and batch.past == 0:
            needs = self._needs(model, layers, batch, reads, kwargs, recurs)  # while the device is still busy
        real, starts = batch.read()
        if real is not None and needs is not None:
            route = through_padding(real, starts, needs, device)
        else:
            offsets = None if starts is None else _offsets(starts, batch)
            route = masked(None if real is None else upload(real, device), None, offsets, seq)
        if route.causal.offsets is not None and any(map(_has_compiled_code, model.layers)):
            torch._dynamo.maybe_mark_dynamic(route.causal.offsets, 0)
            if route.recurrence.offsets is not None:
                torch._dynamo.maybe_mark_dynamic(route.recurrence.offsets, 0)
        return route, starts

    def _needs(
        self, model: Any, layers: list[Any], batch: _Batch, reads: Reads, kwargs: dict[str, Any], recurs: bool
    ) -> Needs:
        inside, home = descendants([*model.layers, model.norm, model.rotary_emb]), self.home.__name__
        mixers = [layer.linear_attn for layer in layers if "linear_attn" in layer._modules] if recurs else []
        if (
            self.pads_are_read
            or any(is_inspected(module) for module in inside)
            or not all(is_tokenwise(cls, home) for cls in set(map(type, inside)))
        ):
            reads = "all"
        elif reads is None and _cache(kwargs) is not None:
            reads = "last"  # from which the caller will go on
        window = getattr(model.config, "sliding_window", None)
        return Needs(
            reads,
            fixed_layout=reads == "all"
            or any(map(is_compiled, inside))
            or any(type(swap_of(mixer)) is not GatedDelta for mixer in mixers),
            counts_pads=recurs or bool(window and window < batch.tokens.shape[1]),
            caches=batch.caches,
        )

    def _without_padding(self, model: Any, route: Route, kept: Kept, kwargs: dict[str, Any]) -> Any:
        """Runs the layers on the kept tokens, and gives each output the batch's layout again."""
        ids, positions, as_dict = kwargs.get("input_ids"), kwargs.get("position_ids"), kwargs.get("return_dict")
        embeddings = kwargs["inputs_embeds"] if ids is None else model.embed_tokens(ids)
        if positions is None:
            positions, highest = (kept.rows % kept.seq)[None], kept.seq - 1
        else:
            rows = positions.expand(*positions.shape[:-2], kept.batch, kept.seq).flatten(-2)
            positions, highest = rows[..., None, kept.rows.to(rows.device)], positions.max()
        positions[..., -1].fill_(highest)  # dynamic and long RoPE choose their frequencies by it
        given = {"input_ids": None, "inputs_embeds": kept.gather(embeddings), "position_ids": positions}
        outputs = self.structured(model, **kwargs | given | {"attention_mask": route, "return_dict": True})
        last = outputs.last_hidden_state
        outputs.last_hidden_state = kept.restore(last)
        if "hidden_states" in outputs:
            outputs.hidden_states = tuple(
                outputs.last_hidden_state if x is last else None if x is None else kept.restore(x)
                for x in outputs.hidden_states
            )
        if "router_logits" in outputs:
            outputs.router_logits = tuple(kept.restore(x[None]).flatten(0, 1) for x in outputs.router_logits)
        return outputs if (model.config.return_dict if as_dict is None else as_dict) else outputs.to_tuple()


def _offsets(starts: Tensor, batch: _Batch) -> Tensor:
    return offsets_of(starts, batch.tokens.device) if is_readable(starts) else traced_offsets(starts)


def _has_compiled_code(layer: Module) -> bool:
    return is_compiled(layer) or is_compiled(unwrapped(layer))


def _is_causal(model: Any, kwargs: dict[str, Any]) -> bool:
    config = model.config
    bidirectional = kwargs.get("is_causal") is False or getattr(config, "use_bidirectional_attention", False)
    return not bidirectional and getattr(config, "is_causal", True)


def _may_defer(model: Any, kwargs: dict[str, Any]) -> bool:
    if asks_for("output_hidden_states", model, kwargs) or not absorbs_add(model.norm) or is_watched(model.norm):
        return False
    # A checkpoint would keep both terms of the sum, and a wrapper expects a tensor.
    return all(
        type(swap_of(layer)) is Layer
        and not is_watched(layer)
        and not (layer.training and layer.gradient_checkpointing)
        for layer in model.layers
    )


def _stand_in(probe: Probe, model: Any) -> Any:
    """Each layer averages over the positions that its mask shows, with a window that the probe exceeds."""

    def layer(x: Any, attention_mask: Any, popcorn_unsummed: bool = False, **others: Any) -> Any:
        x = x.residual + x.branch if type(x) is Unsummed else x
        if type(attention_mask) is Causal:
            attention_mask = attention_mask.additive(x[:, None], x[:, None])
        branch = x if attention_mask is None else attention_mask[:, 0].softmax(-1) @ x
        return Unsummed(branch, x) if popcorn_unsummed else x + branch

    config = copy.deepcopy(model.config)
    config._attn_implementation, config.output_hidden_states, config.use_cache = "eager", False, False
    if getattr(config, "sliding_window", None):
        config.sliding_window = 3
    norm = norm_stand_in(probe, model.norm) if absorbs_add(model.norm) else probe.linear(WIDTH, WIDTH)
    layers = [Fake(layer) for _ in model.layers]
    return stand_in(model, config=config, layers=layers, norm=norm, rotary_emb=Fake(lambda *_, **__: None))


def swap_stack(model: Any, stock: type[Module]) -> Swap:
    family_of(stock)
    layers = [unwrapped(layer) for layer in model.layers]
    if not all(type(swap_of(layer)) is Layer for layer in layers):
        raise Unfit("not all of its layers were replaced")
    adds = absorbs_add(model.norm)
    mixers = [swap_of(layer.self_attn) for layer in layers if "self_attn" in layer._modules]
    masks = all(type(swap) is Attention and "attn" in swap.ops for swap in mixers) and bool(mixers)
    if not (adds or masks):
        raise Unfit("neither its last norm nor all of its attention was replaced")
    swap, probe = Stack(stock, adds, masks), Probe()
    twin, x = _stand_in(probe, model), probe.tensor(2, 5, WIDTH)
    options: dict[str, Any] = {"popcorn_unsummed": True} if adds else {}
    if masks and _is_causal(model, {}):
        got = swap.structured(
            twin, inputs_embeds=x, return_dict=True, attention_mask=masked(None, None, None, 5), **options
        )
    else:
        got = stock.forward(twin, inputs_embeds=x, return_dict=True, **options)
    if not probe.agree(stock.forward(twin, inputs_embeds=x, return_dict=True)[0], got[0]):
        raise Unfit("does more than run its layers under causal masks on the probe")
    return swap
