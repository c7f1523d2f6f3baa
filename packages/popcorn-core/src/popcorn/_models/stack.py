"""The stack of decoder layers. It works out the batch's structure, drops the padding, and defers residual adds.

Each of these changes what passes between modules, so none happens while a hook could see it.
"""

import copy
import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module

from popcorn import _compat
from popcorn._compat import children_of, descendants
from popcorn._models.attention import Attention
from popcorn._models.batch import Batch
from popcorn._models.families import Family, family_of, home_of, is_known, source_of
from popcorn._models.generation import sessions
from popcorn._models.host import on_host, upload
from popcorn._models.keywords import are_known, asks_for, cache_in, is_causal
from popcorn._models.layer_graphs import LayerGraphs
from popcorn._models.layers import WIDTH, Layer, mixers_of, norm_stand_in
from popcorn._models.layouts import DEEPSTACK, at_a_round_length, without_padding
from popcorn._models.masks import FROM_ROUTE, KeepingApart, Packed, with_recurrence_as_mask
from popcorn._models.mixers.mixer import Mixer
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
from popcorn._models.padding import Needs, Reads, Route, read_pads
from popcorn._models.prefixes import adds_noise, through_prefixes
from popcorn._models.probe import Fake, Probe, stand_in
from popcorn._models.rebinding import rebound
from popcorn._models.split_batch import across_ranks, frequencies_of_whole_rows, own_positions
from popcorn._models.structure import Causal, Kept, Lengthened, Recurrence
from popcorn._models.swap import Swap, Unfit, swap_of
from popcorn._sharding.detection import is_context_parallel

_MASKED = ("sdpa", "eager", "flex_attention")  # FlashAttention takes no mask, and finds the documents itself
_GRADIENT_HOOKS = ("transformers.modeling_utils", "peft.")  # their hooks only make the embeddings require a gradient


@dataclass
class Stack(Swap):
    family: Family
    adds: bool  # a layer may leave its last residual add to the next norm
    masks: bool  # every attention module takes a `Causal` in place of a mask
    attends: bool  # some layer has attention
    has_sinks: bool
    has_new_code: bool  # a module has unknown code, which may depend on the layout of the tokens
    pads_are_read: bool = False  # the head has a loss that the patch does not know, which may read pads
    handles_modes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        from transformers import DynamicCache

        super().__post_init__()
        self.home, self.dynamic_cache = home_of(self.stock), DynamicCache
        self.makers = {name: getattr(self.home, name) for name in FROM_ROUTE if hasattr(self.home, name)}
        self.structured = rebound(self.stock.forward, FROM_ROUTE)
        self.apart = rebound(self.stock.forward, {name: KeepingApart(self.home, name) for name in FROM_ROUTE})
        if not self.makers:
            self.structured = self.apart = partial(with_recurrence_as_mask, self.stock.forward)
        self.positional = tuple(inspect.signature(source_of(self.stock)).parameters)[1:-1]
        self.graphs = LayerGraphs()
        self.further = DEEPSTACK if DEEPSTACK[0] in self.positional else ()

    @property
    def ops(self) -> tuple[str, ...]:
        return ("add_rms_norm",) * self.adds + ("attn", "attn_varlen") * (self.masks and self.attends)

    @property
    def shortfall(self) -> str:
        return "computes its pads, as it holds a module with unknown code; see popcorn.add_family" * self.has_new_code

    def forward(
        self,
        model: Any,
        *args: Any,
        popcorn_reads: Reads = None,
        popcorn_padding: Tensor | None = None,
        popcorn_shares: bool = False,
        **kwargs: Any,
    ) -> Any:
        """`popcorn_padding` is the mask from which the caller has made those that it gives the layers.

        With `popcorn_shares`, rows are likely to begin alike.
        """
        if not torch.compiler.is_compiling() and sessions.IDLE and torch.is_grad_enabled():
            sessions.release()
        named = dict(zip(self.positional, args, strict=False))
        if len(named) < len(args) or any(name in kwargs for name in named):
            return self.stock.forward(model, *args, **kwargs)
        kwargs, layers = named | kwargs, [unwrapped(layer) for layer in model.layers]
        intercepted, ours = is_intercepted(), all(type(swap_of(layer)) is Layer for layer in layers)
        understood = ours and not intercepted and are_known(kwargs, self.further)
        if understood and self.adds and _may_defer(model, getattr(model, self.family.last_norm), kwargs):
            kwargs["popcorn_unsummed"] = True
        if ours and intercepted:
            kwargs["popcorn_own_code"] = True
        if (
            understood
            and popcorn_padding is not None
            and (kept := self._kept_around_attention(model, layers, popcorn_padding, popcorn_reads, kwargs))
        ):
            return without_padding(self, model, kwargs["attention_mask"], kept, kwargs | {"popcorn_kept": kept})
        batch = Batch.of(model, layers, kwargs) if is_causal(model, kwargs) and not is_sdpa_replaced() else None
        if batch is None:
            return self.stock.forward(model, **kwargs)
        implementation, recurs = model.config._attn_implementation, batch.recurs and ours
        takes_mask = implementation in _MASKED and not batch.has_own_mask
        structured = understood and takes_mask and self._takes_structure(model, layers, batch, kwargs)
        if is_context_parallel():
            return self._on_a_ranks_part(model, batch, structured, popcorn_reads, kwargs)
        if structured:
            has_pads = batch.mask is not None and batch.past == 0 and batch.is_readable
            needs = self._needs(model, layers, batch, popcorn_reads, kwargs) if has_pads else None
            longer = self._lengthened(model, layers, batch, kwargs, needs)
            may_replay = "popcorn_unsummed" in kwargs and not self.has_new_code
            if may_replay and (step := self.graphs.step(model, self.home.__name__, batch)):
                kwargs["popcorn_graphs"] = step
            real, starts = batch.read()  # this waits for the device, so the host's other work comes first
            if longer and real is None:
                return at_a_round_length(self, model, batch, longer, starts, kwargs)
            route = self._sharing(model, batch, real, needs, kwargs) if popcorn_shares else None
            route = route or batch.route(real, starts, needs)
            # Eager attention gives a query that sees nothing the mean of all values, where the ops give zero.
            averages = implementation == "eager" and self.attends and not self.has_sinks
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

    def _on_a_ranks_part(self, model: Any, batch: Batch, structured: bool, reads: Reads, kwargs: dict[str, Any]) -> Any:
        """Runs the layers on this rank's part of each row, under `context_parallel`."""
        if cache_in(kwargs) is not None:
            return self.stock.forward(model, **kwargs)
        if kwargs.get("position_ids") is None:
            kwargs = kwargs | {"position_ids": own_positions(batch)}
            if kwargs.get("attention_mask") is None:  # or transformers takes a gap in the positions for a new document
                kwargs["attention_mask"] = torch.ones_like(kwargs["position_ids"]).expand(len(batch.tokens), -1)
        if structured:
            kwargs = kwargs | across_ranks(batch, reads, _reach(model.config) if self.family.chunks else None)
        with frequencies_of_whole_rows(getattr(model, "rotary_emb", None), kwargs["position_ids"]):
            return (self.structured if structured else self.stock.forward)(model, **kwargs)

    def _takes_structure(self, model: Any, layers: list[Any], batch: Batch, kwargs: dict[str, Any]) -> bool:
        """Whether every attention layer will call an op, and nothing else looks at its mask."""
        cache = cache_in(kwargs)
        if asks_for("output_attentions", model, kwargs):
            return False
        if cache is not None and type(cache) is not self.dynamic_cache:
            return False
        if self.family.chunks and (batch.past is None or batch.past + batch.tokens.shape[1] >= _reach(model.config)):
            return False
        return self.attends_by_ops(model, layers)

    def attends_by_ops(self, model: Any, layers: list[Any]) -> bool:
        """Whether the modules, hooks and config let every attention layer call an op, whatever the arguments."""
        implementation = model.config._attn_implementation
        if not self.masks or any(getattr(self.home, name) is not make for name, make in self.makers.items()):
            return False
        for layer in layers:
            if is_inspected(layer):
                return False
            if (module := mixers_of(layer)[0]) is not None:
                swap = swap_of(module)
                if type(swap) is not Attention or not swap.takes_structure(module, implementation):
                    return False
        return True

    def _needs(self, model: Any, layers: list[Any], batch: Batch, reads: Reads, kwargs: dict[str, Any]) -> Needs:
        inside = descendants([child for name, child in model.named_children() if name != self.family.embedding])
        home, mixers = self.home.__name__, [mixer for layer in layers if (mixer := mixers_of(layer)[1]) is not None]
        if (
            self.pads_are_read
            or self.has_new_code
            or is_inspected(model)
            or any(is_inspected(module) for module in inside)
            or not all(is_tokenwise(cls, home) for cls in set(map(type, inside)))
        ):
            reads = "all"
        elif reads is None and cache_in(kwargs) is not None:
            reads = "last"  # a caller with a cache goes on from each row's last position
        window = getattr(model.config, "sliding_window", None)
        return Needs(
            reads,
            fixed_layout=reads == "all"
            or any(map(is_compiled, inside))
            or not all(isinstance(swap := swap_of(x), Mixer) and swap.ignores_leading_pads(x) for x in mixers),
            counts_pads=batch.recurs or bool(window and window < batch.tokens.shape[1]),
            caches=batch.caches,
        )

    def _kept_around_attention(
        self, model: Any, layers: list[Any], padding: Tensor, reads: Reads, kwargs: dict[str, Any]
    ) -> Kept | None:
        """For masks that the ops cannot express. Attention runs in the batch's layout, and the rest without pads."""
        batch = Batch.of(model, layers, kwargs | {"attention_mask": padding})
        if batch is None or batch.past != 0 or not batch.is_readable or not isinstance(kwargs["attention_mask"], dict):
            return None
        if not all(swap_of(layer).is_usual for layer in layers) or asks_for("output_attentions", model, kwargs):
            return None
        needs, (real, starts) = self._needs(model, layers, batch, reads, kwargs), batch.read()
        route = batch.route(real, starts, needs)
        # Eager attention gives a pad that sees nothing the mean of its row's values, those of other pads included.
        return None if route.reads_pads and model.config._attn_implementation == "eager" else route.kept

    def _sharing(
        self, model: Any, batch: Batch, real: Any, needs: Needs | None, kwargs: dict[str, Any]
    ) -> Route | None:
        """The route that runs rows' common prefixes once, if equal tokens at equal positions have equal results."""
        if real is None or needs is None or needs.fixed_layout or needs.caches or batch.recurs:
            return None
        if kwargs.get("input_ids") is None or kwargs.get("position_ids") is not None or batch.may_be_packed:
            return None
        if read_pads(real, needs.reads).any() or is_watched(getattr(model, self.family.embedding), _GRADIENT_HOOKS):
            return None
        route = through_prefixes(on_host(batch.tokens)[0], real, model.config.hidden_size, batch.tokens.device)
        return None if route is None or any(map(adds_noise, descendants([model]))) else route

    def _lengthened(
        self, model: Any, layers: list[Any], batch: Batch, kwargs: dict[str, Any], needs: Needs | None
    ) -> Lengthened | None:
        """How to lengthen a training batch if it has no padding. None where a cached state would take in the filler."""
        if not (batch.is_readable and torch.is_grad_enabled()) or batch.past != 0 or (batch.caches and batch.recurs):
            return None
        longer = Lengthened.of(batch.tokens.shape[1])
        if not longer or (needs or self._needs(model, layers, batch, None, kwargs)).fixed_layout:
            return None
        return longer

    def _by_structure(self, model: Any, route: Route, kwargs: dict[str, Any]) -> Any:
        if route.kept is not None:
            return without_padding(self, model, route, route.kept, kwargs)
        for offsets in (route.causal.offsets, route.recurrence.offsets):
            if offsets is not None and not torch.compiler.is_compiling():
                _compat.maybe_mark_dynamic(offsets, 0)  # for layers that are compiled one by one
        return self.structured(model, **kwargs | {"attention_mask": route})


def _reach(config: Any) -> int:
    """The length from which Llama 4 has a second chunk, or scales a query."""
    return min(config.attention_chunk_size or config.floor_scale, config.floor_scale)


def _may_defer(model: Any, norm: Any, kwargs: dict[str, Any]) -> bool:
    if asks_for("output_hidden_states", model, kwargs) or not absorbs_add(norm) or is_watched(norm):
        return False
    if kwargs.get(DEEPSTACK[1]) is not None:
        return False
    # A checkpoint would keep both terms of the sum, and a wrapper expects a tensor.
    return all(
        type(swap_of(layer)) is Layer
        and swap_of(layer).fused
        and not is_watched(layer)
        and not (layer.training and layer.gradient_checkpointing)
        for layer in model.layers
    )


def _inert(child: Any) -> Any:
    """A stand-in that returns its first argument."""
    if isinstance(child, torch.nn.ModuleList):
        return [_inert(item) for item in child]
    fake: Any = Fake(lambda x, *_, **__: x)
    fake.config = getattr(child, "config", None)
    return fake


def _stand_in(probe: Probe, model: Any, family: Family) -> Any:
    """Each layer averages over the positions that its mask shows, with a window that the probe exceeds."""

    def layer(x: Any, attention_mask: Any, popcorn_unsummed: bool = False, **others: Any) -> Any:
        x = x.residual + x.branch if type(x) is Unsummed else x
        if type(attention_mask) is Causal:
            attention_mask = attention_mask.additive(x[:, None], x[:, None])
        branch = attention_mask[:, 0].softmax(-1) @ x if isinstance(attention_mask, Tensor) else x
        branch = branch * others["popcorn_probed"] if makes_masks else branch
        y = Unsummed(branch, x) if popcorn_unsummed else x + branch
        return (y, None) if family.returns_tuple else y

    makes_masks = any(hasattr(home_of(type(model)), name) for name in FROM_ROUTE)
    config = copy.deepcopy(model.config)
    config._attn_implementation, config.output_hidden_states, config.use_cache = "eager", False, False
    if getattr(config, "sliding_window", None):
        config.sliding_window = 3
    if family.chunks:
        config.attention_chunk_size = 8
    last = getattr(model, family.last_norm)
    layers: list[Any] = [Fake(layer) for _ in model.layers]
    for fake, real in zip(layers, model.layers, strict=True):
        fake.block_type = getattr(unwrapped(real), "block_type", None)
    children = {name: child and _inert(child) for name, child in children_of(model).items() if name != "layers"}
    children[family.last_norm] = norm_stand_in(probe, last) if absorbs_add(last) else probe.linear(WIDTH, WIDTH)
    return stand_in(model, config=config, layers=layers, gradient_checkpointing=False, **children)


def swap_stack(model: Any, stock: type[Module]) -> Swap:
    family, layers = family_of(stock), [unwrapped(layer) for layer in model.layers]
    if not all(type(swap_of(layer)) is Layer for layer in layers):
        raise Unfit("not all of its layers were replaced")
    adds = absorbs_add(getattr(model, family.last_norm)) and all(swap_of(layer).fused for layer in layers)
    modules = [module for layer in layers if (module := mixers_of(layer)[0]) is not None]
    attentions = [swap_of(module) for module in modules]
    masks = all(type(swap) is Attention and "attn" in swap.ops for swap in attentions)
    unswapped = {type(module) for module in model.modules() if swap_of(module) is None}
    has_new_code = not all(is_known(cls) for cls in unswapped if home_of(cls) is home_of(stock))
    has_sinks = all(getattr(module, "sinks", None) is not None for module in modules)
    swap, probe = Stack(stock, family, adds, masks, bool(attentions), has_sinks, has_new_code), Probe()
    twin, x = _stand_in(probe, model, family), probe.tensor(2, 5, WIDTH)
    # The layers need `popcorn_probed`, which shows that keywords reach them.
    given: dict[str, Any] = {"inputs_embeds": x, "return_dict": True, "popcorn_probed": 0.5}
    options: dict[str, Any] = {"popcorn_unsummed": True} if adds else {}
    if masks and is_causal(model, {}):
        got = swap.structured(twin, attention_mask=Route(Causal(), Recurrence()), **given, **options)
    else:
        got = stock.forward(twin, **given, **options)
    if not probe.agree(stock.forward(twin, **given)[0], got[0]):
        raise Unfit("does more than run its layers under causal masks on the probe")
    return swap
