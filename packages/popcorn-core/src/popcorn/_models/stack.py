"""The stack of decoder layers: spares it a causal mask, and lets each layer leave its last add to the next norm.

Both change what passes between modules, so neither happens while a hook could see it.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from popcorn._models.attention import Attention, Causal
from popcorn._models.families import asks_for, family_of, source_of
from popcorn._models.layers import WIDTH, Layer, norm_stand_in
from popcorn._models.norms import Unsummed, absorbs_add
from popcorn._models.probe import Fake, Probe, stand_in
from popcorn._models.rebinding import rebound
from popcorn._models.swap import Swap, Unfit, is_watched, swap_of


def _full(**arguments: Any) -> Causal:
    return Causal()


def _sliding(config: Any, **arguments: Any) -> Causal:
    return Causal(config.sliding_window)


_MASK_MAKERS: dict[str, Any] = {"create_causal_mask": _full, "create_sliding_window_causal_mask": _sliding}


def _takes_causal(layer: Any, implementation: str) -> bool:
    if swap_of(layer).recurrent:
        return True
    attention = layer.self_attn
    swap = swap_of(attention)
    served = type(swap) is Attention and swap.interface.serves(implementation)
    return served and attention.is_causal and not is_watched(attention)


@dataclass
class Stack(Swap):
    adds: bool
    masks: bool

    def __post_init__(self) -> None:
        self.unmasked = rebound(self.stock.forward, _MASK_MAKERS)
        self.growing_cache = source_of(self.stock).__globals__["DynamicCache"]

    @property
    def ops(self) -> tuple[str, ...]:
        return ("add_rms_norm",) * self.adds + ("attn",) * self.masks

    def forward(self, model: Any, input_ids: Any = None, *args: Any, **kwargs: Any) -> Any:
        layers = list(model.layers)
        if args or any(type(swap_of(layer)) is not Layer or is_watched(layer) for layer in layers):
            return self.stock.forward(model, input_ids, *args, **kwargs)
        if self.adds and _may_defer(model, layers, kwargs):
            kwargs["popcorn_unsummed"] = True
        if self.masks and self._is_only_causal(model, layers, kwargs):
            return self.unmasked(model, input_ids, **kwargs | {"attention_mask": None})
        return self.stock.forward(model, input_ids, **kwargs)

    def _is_only_causal(self, model: Any, layers: list[Any], kwargs: dict[str, Any]) -> bool:
        """Left to itself, `transformers` builds a mask for windows, for eager attention and whenever it is compiled."""
        config, mask = model.config, kwargs.get("attention_mask")
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if kwargs.get("is_causal") is False or not getattr(config, "is_causal", True):
            return False
        if cache is not None and type(cache) is not self.growing_cache:
            return False
        implementation = config._attn_implementation
        if mask is None and cache is None and kwargs.get("position_ids") is not None:
            return False  # they may mark packed sequences
        if mask is not None and implementation == "sdpa" and not getattr(config, "sliding_window", None):
            return False  # `transformers` drops a mask of ones itself, so asking too would wait for the device twice
        if not all(_takes_causal(layer, implementation) for layer in layers):
            return False
        if mask is None:
            return True
        return type(mask) is Tensor and mask.ndim == 2 and not torch.compiler.is_compiling() and bool(mask.all())


def _may_defer(model: Any, layers: list[Any], kwargs: dict[str, Any]) -> bool:
    if asks_for("output_hidden_states", model, kwargs) or not absorbs_add(model.norm) or is_watched(model.norm):
        return False
    # A checkpoint would keep both terms of the sum.
    return not any(layer.training and layer.gradient_checkpointing for layer in layers)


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
    if not all(type(swap_of(layer)) is Layer for layer in model.layers):
        raise Unfit("not all of its layers were replaced")
    adds = absorbs_add(model.norm)
    mixers = [swap_of(layer.self_attn) for layer in model.layers if "self_attn" in layer._modules]
    masks = all(type(swap) is Attention and "attn" in swap.ops for swap in mixers) and bool(mixers)
    if not (adds or masks):
        raise Unfit("neither its last norm nor all of its attention was replaced")
    swap, probe = Stack(stock, adds, masks), Probe()
    twin, x = _stand_in(probe, model), probe.tensor(2, 5, WIDTH)
    run = swap.unmasked if masks else stock.forward
    got = run(twin, inputs_embeds=x, return_dict=True, **{"popcorn_unsummed": True} if adds else {})
    if not probe.agree(stock.forward(twin, inputs_embeds=x, return_dict=True)[0], got[0]):
        raise Unfit("does more than run its layers under causal masks on the probe")
    return swap
