"""The stack of decoder layers. It works out the batch's structure, drops the padding, and defers residual adds.

Each of these changes what passes between modules, so none happens while a hook could see it.
"""

import copy
import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch.nn import Module

from popcorn import _compat
from popcorn._compat import children_of, descendants
from popcorn._models.attention import Attention
from popcorn._models.batch import Batch, cache_in
from popcorn._models.families import are_known, asks_for, family_of, home_of, source_of
from popcorn._models.gated_delta import GatedDelta
from popcorn._models.layers import WIDTH, Layer, norm_stand_in
from popcorn._models.masks import FROM_ROUTE, KeepingApart, Packed
from popcorn._models.norms import Unsummed, absorbs_add
from popcorn._models.observers import (
    is_compiled,
    is_inspected,
    is_intercepted,
    is_sdpa_replaced,
    is_tokenwise,
    is_watched,
    unwrapped,
)
from popcorn._models.padding import Needs, Reads, Route
from popcorn._models.probe import Fake, Probe, stand_in
from popcorn._models.rebinding import rebound
from popcorn._models.structure import Causal, Kept, Lengthened, Recurrence, upload
from popcorn._models.swap import Swap, Unfit, swap_of

_MASKED = ("sdpa", "eager", "flex_attention")  # FlashAttention takes no mask, and finds the documents itself


@dataclass
class Stack(Swap):
    adds: bool
    masks: bool
    pads_are_read: bool = False  # by a head whose loss the patch does not know
    handles_modes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.home = home_of(self.stock)
        self.makers = {name: getattr(self.home, name) for name in FROM_ROUTE if hasattr(self.home, name)}
        self.structured = rebound(self.stock.forward, FROM_ROUTE)
        self.apart = rebound(self.stock.forward, {name: KeepingApart(self.home, name) for name in FROM_ROUTE})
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
        batch = Batch.of(model, layers, kwargs) if _is_causal(model, kwargs) and not is_sdpa_replaced() else None
        if batch is None:
            return self.stock.forward(model, **kwargs)
        implementation, recurs = model.config._attn_implementation, batch.recurs and ours
        takes_mask = implementation in _MASKED and not batch.has_own_mask
        if understood and takes_mask and self._takes_structure(model, layers, kwargs):
            has_pads = batch.mask is not None and batch.past == 0 and batch.is_readable
            needs = self._needs(model, layers, batch, popcorn_reads, kwargs) if has_pads else None
            longer = self._lengthened(model, layers, batch, kwargs, needs)
            real, starts = batch.read()  # last, so that the host did the rest while the device was busy
            if longer and real is None:
                return self._at_a_round_length(model, batch, longer, starts, kwargs)
            route = batch.route(real, starts, needs)
            # Eager attention gives a query that sees nothing the mean of all values, where the ops give zero.
            averages = implementation == "eager" and not self.has_sinks
            if not (averages and route.reads_pads and (torch.is_grad_enabled() or popcorn_reads not in (None, "last"))):
                return self._by_structure(
                    model, route, kwargs | ({"popcorn_recurrence": route.recurrence} if recurs else {})
                )
        else:
            starts = batch.read()[1] if batch.may_be_packed and (takes_mask or recurs) else None
        if recurs and batch.may_be_packed:
            kwargs["popcorn_recurrence"] = Recurrence(offsets=batch.offsets(starts))
        if starts is None or not takes_mask:
            return self.stock.forward(model, **kwargs)
        documents = upload(starts.cumsum(1), batch.tokens.device)
        return self.apart(model, **kwargs | {"attention_mask": Packed(batch.mask, documents)})

    def _takes_structure(self, model: Any, layers: list[Any], kwargs: dict[str, Any]) -> bool:
        """Whether every attention layer will call an op, and nothing else looks at its mask."""
        cache, implementation = cache_in(kwargs), model.config._attn_implementation
        if not self.masks or asks_for("output_attentions", model, kwargs):
            return False
        if cache is not None and type(cache) is not self.home.DynamicCache:
            return False
        if any(getattr(self.home, name) is not make for name, make in self.makers.items()):
            return False
        for layer in layers:
            if is_inspected(layer):
                return False
            if (module := children_of(layer).get("self_attn")) is not None:
                swap = swap_of(module)
                if type(swap) is not Attention or not swap.takes_structure(module, implementation):
                    return False
        return True

    def _needs(self, model: Any, layers: list[Any], batch: Batch, reads: Reads, kwargs: dict[str, Any]) -> Needs:
        inside, home = descendants([*model.layers, model.norm, model.rotary_emb]), self.home.__name__
        mixers = [layer.linear_attn for layer in layers if "linear_attn" in children_of(layer)]
        if (
            self.pads_are_read
            or is_inspected(model)
            or any(is_inspected(module) for module in inside)
            or not all(is_tokenwise(cls, home) for cls in set(map(type, inside)))
        ):
            reads = "all"
        elif reads is None and cache_in(kwargs) is not None:
            reads = "last"  # from which the caller will go on
        window = getattr(model.config, "sliding_window", None)
        return Needs(
            reads,
            fixed_layout=reads == "all"
            or any(map(is_compiled, inside))
            or any(type(swap_of(mixer)) is not GatedDelta for mixer in mixers),
            counts_pads=batch.recurs or bool(window and window < batch.tokens.shape[1]),
            caches=batch.caches,
        )

    def _lengthened(
        self, model: Any, layers: list[Any], batch: Batch, kwargs: dict[str, Any], needs: Needs | None
    ) -> Lengthened | None:
        """For a training batch that turns out to have no padding. Filler would end up in a cached recurrent state."""
        if not (batch.is_readable and torch.is_grad_enabled()) or batch.past != 0 or (batch.caches and batch.recurs):
            return None
        longer = Lengthened.of(batch.tokens.shape[1])
        if not longer or (needs or self._needs(model, layers, batch, None, kwargs)).fixed_layout:
            return None
        return longer

    def _at_a_round_length(
        self, model: Any, batch: Batch, longer: Lengthened, starts: Any, kwargs: dict[str, Any]
    ) -> Any:
        """The filler follows every real token, so none of those sees it."""
        ids, positions = kwargs.get("input_ids"), kwargs.get("position_ids")
        embeddings = kwargs["inputs_embeds"] if ids is None else model.embed_tokens(ids)
        if positions is None:
            positions = torch.arange(longer.seq, device=embeddings.device)[None]
        offsets = None if starts is None else batch.offsets(F.pad(starts, (0, longer.filler)))
        route = Route(Causal(offsets=offsets, kept=longer if batch.caches else None), Recurrence(offsets=offsets))
        given: dict[str, Any] = {"inputs_embeds": longer.extend(embeddings, 1)}
        given["position_ids"] = longer.extend(positions, -1)
        given |= {"popcorn_recurrence": route.recurrence} if batch.recurs else {}
        return self._in_another_layout(model, route, longer, kwargs | given)

    def _by_structure(self, model: Any, route: Route, kwargs: dict[str, Any]) -> Any:
        if route.kept is not None:
            return self._without_padding(model, route, route.kept, kwargs)
        for offsets in (route.causal.offsets, route.recurrence.offsets):
            if offsets is not None and not torch.compiler.is_compiling():
                _compat.maybe_mark_dynamic(offsets, 0)  # for layers that are compiled one by one
        return self.structured(model, **kwargs | {"attention_mask": route})

    def _without_padding(self, model: Any, route: Route, kept: Kept, kwargs: dict[str, Any]) -> Any:
        """Runs the layers on the kept tokens."""
        ids, positions = kwargs.get("input_ids"), kwargs.get("position_ids")
        embeddings = kwargs["inputs_embeds"] if ids is None else model.embed_tokens(ids)
        if positions is None:
            positions, highest = (kept.rows % kept.seq)[None], kept.seq - 1
        else:
            rows = positions.expand(*positions.shape[:-2], kept.batch, kept.seq).flatten(-2)
            positions, highest = rows[..., None, kept.rows.to(rows.device)], positions.max()
        positions[..., -1].fill_(highest)  # dynamic and long RoPE choose their frequencies by it
        given = {"inputs_embeds": kept.gather(embeddings), "position_ids": positions}
        return self._in_another_layout(model, route, kept, kwargs | given)

    def _in_another_layout(self, model: Any, route: Route, kept: Kept | Lengthened, kwargs: dict[str, Any]) -> Any:
        """Runs the layers on `inputs_embeds`, and gives each output the batch's layout again."""
        as_dict = kwargs.get("return_dict")
        outputs = self.structured(model, **kwargs | {"input_ids": None, "attention_mask": route, "return_dict": True})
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
    mixers = [swap_of(layer.self_attn) for layer in layers if "self_attn" in children_of(layer)]
    masks = all(type(swap) is Attention and "attn" in swap.ops for swap in mixers) and bool(mixers)
    if not (adds or masks):
        raise Unfit("neither its last norm nor all of its attention was replaced")
    swap, probe = Stack(stock, adds, masks), Probe()
    twin, x = _stand_in(probe, model), probe.tensor(2, 5, WIDTH)
    options: dict[str, Any] = {"popcorn_unsummed": True} if adds else {}
    if masks and _is_causal(model, {}):
        got = swap.structured(
            twin, inputs_embeds=x, return_dict=True, attention_mask=Route(Causal(), Recurrence()), **options
        )
    else:
        got = stock.forward(twin, inputs_embeds=x, return_dict=True, **options)
    if not probe.agree(stock.forward(twin, inputs_embeds=x, return_dict=True)[0], got[0]):
        raise Unfit("does more than run its layers under causal masks on the probe")
    return swap
