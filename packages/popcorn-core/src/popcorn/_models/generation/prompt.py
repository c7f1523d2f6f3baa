"""A single short prompt at one of two lengths, so that it can come from a graph too.

It is padded on the right, where no real token looks, and the first steps overwrite the pads' slots. A recurrent
layer would take the pads in, so it gets them on the left, where they leave its state empty.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from popcorn._models.generation.cache import COUNTER, MOST_PROMPT_TOKENS, Ring, StepCache, states_of, windows_of
from popcorn._models.generation.coverage import kind_of, length_limits, stack_of
from popcorn._models.generation.step import forward_by_route
from popcorn._models.keywords import CACHES, cache_in
from popcorn._models.layers import mixers_of
from popcorn._models.padding import Route
from popcorn._models.structure import Causal, Recurrence
from popcorn._models.swap import swap_of

_ATTENDING = ("DynamicLayer", "DynamicSlidingWindowLayer")
_SMALL_MODEL_BYTES = 2**32  # a larger one gets half the tokens, which take an H100 as long as reading its weights


def _is_empty(layer: Any) -> bool:
    if getattr(layer, "record_past", False):
        return False
    if kind_of(layer) == "LinearAttentionLayer":
        return not any(layer.has_previous_state.values())
    return kind_of(layer) == "DummyLayer" or (kind_of(layer) in _ATTENDING and not layer.is_initialized)


def _mixers(model: Any) -> list[Any]:
    return [mixer for layer in stack_of(model).layers if (mixer := mixers_of(layer)[1]) is not None]


def is_plain_prompt(model: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any]) -> bool:
    """One row with no pads, the usual positions and nothing before it. This waits for the device."""
    (batch, length), mask, positions = input_ids.shape, inputs.get("attention_mask"), inputs["position_ids"]
    if batch > 1 or length > MOST_PROMPT_TOKENS or inputs.get("inputs_embeds") is not None or config.prefill_chunk_size:
        return False
    layers = cache_in(inputs).layers
    if not layers or length_limits(model) or not all(map(_is_empty, layers)):
        return False
    if not all(swap_of(mixer).ignores_leading_pads(mixer) for mixer in _mixers(model)):
        return False
    if any(x is not None and (x.shape, x.device) != (input_ids.shape, input_ids.device) for x in (mask, positions)):
        return False
    usual = positions == torch.arange(length, device=positions.device)
    return bool((usual if mask is None else usual & mask.bool()).all())


def padded_lengths(model: Any, own_cache: Any) -> list[int]:
    """In ascending order. No window is shorter, so the prompt fits in every ring."""
    is_small = sum(weight.nbytes for weight in model.parameters()) <= _SMALL_MODEL_BYTES
    most, windows = MOST_PROMPT_TOKENS // (1 if is_small else 2), [*filter(None, windows_of(own_cache))]
    return sorted({min([tokens, *windows]) for tokens in (most // 2, most)})


def padded(input_ids: Tensor, tokens: int) -> Tensor:
    return torch.cat([input_ids, input_ids[:, -1:].expand(1, tokens - input_ids.shape[1])], 1)


@dataclass(frozen=True)
class _Rotated:
    """Moves one row's pads from its end to its start and back. It stands where `Kept` does."""

    there: Tensor
    back: Tensor

    def restore(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.there)

    def gather(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.back)


def _recurrence(tokens: int, length: Tensor) -> Recurrence:
    places = torch.arange(tokens, device=length.device)
    rotated: Any = _Rotated((places + length) % tokens, (places - length) % tokens)
    return Recurrence((rotated.there < length)[None], None, rotated)


def _new_cache(like: Any, device: torch.device) -> Any:
    """With no windows, which would drop the real tokens for the pads."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    cache = DynamicCache()
    cache.layers = [DynamicLayer() if kind_of(layer) in _ATTENDING else type(layer)() for layer in like.layers]
    for layer in cache.layers:
        if hasattr(layer, COUNTER):  # a graph cannot copy it from the host
            setattr(layer, COUNTER, torch.zeros_like(getattr(layer, COUNTER), device=device))
    return cache


def _forward(model: Any, input_ids: Tensor, length: Tensor, own_cache: Any) -> Any:
    stack, name = stack_of(model), next(name for name in CACHES if name in swap_of(model).parameters)
    recurrence = _recurrence(input_ids.shape[1], length) if _mixers(model) else Recurrence()
    inputs = {"input_ids": input_ids, name: _new_cache(own_cache, input_ids.device), "use_cache": True}
    inputs |= {"logits_to_keep": length - 1, "popcorn_recurrence": recurrence, "popcorn_unsummed": swap_of(stack).adds}
    return forward_by_route(model, stack, Route(Causal(), recurrence), **inputs)


def prefill(model: Any, input_ids: Tensor, tokens: int, own_cache: Any) -> Any:
    """What `_prefill` returns, by the kernels that the graph will hold, so that a first call compiles one set."""
    length = input_ids.shape[1]
    outputs = _forward(model, padded(input_ids, tokens), input_ids.new_full((1,), length), own_cache)
    for own, layer in zip(own_cache.layers, cache_in(outputs).layers, strict=True):
        if kind_of(own) in _ATTENDING:
            own.update(layer.keys[:, :, :length], layer.values[:, :, :length])
        else:
            states_of(layer).give(own, 1, length)
    outputs[next(name for name in outputs if name in CACHES)] = own_cache
    return outputs


def run_prompt(model: Any, cache: StepCache, tokens: int, own_cache: Any) -> None:
    """Reads `cache.prompt`, fills the cache, and leaves the last real token's logits in `cache.logits`."""
    outputs = _forward(model, cache.prompt[:, :tokens], cache.counts.long(), own_cache)
    cache.logits.copy_(outputs.logits[:, 0])
    for own, layer in zip(cache.layers, cache_in(outputs).layers, strict=True):
        if isinstance(own, Ring):
            own.keys[:, :tokens], own.values[:, :tokens] = layer.keys.transpose(1, 2), layer.values.transpose(1, 2)
        else:
            for state, given in own.beside(layer):
                state.copy_(given)
