"""Linear layers with adapters or 4-bit weights: the base products go to `frozen`, and the adapters to their ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from popcorn._models.adapters import Adapter, is_lora, split_adapters
from popcorn._models.frozen import Frozen, add_product, frozen_of, multiply_shared
from popcorn._models.gating import GATES
from popcorn._models.linear import is_transformed, product_dtype
from popcorn._models.observers import is_watched
from popcorn._models.swap import Swap, Unfit
from popcorn.kernels import lora_expand, lora_glu, lora_shrink

ADAPTER_OPS = ("lora_shrink", "lora_expand", "lora_glu", "dequantize_4bit")
_UNFUSED = "_popcorn_unfused"
_GLU_RANKS = 64  # the most that the kernel of `lora_glu` takes; its reference is slower than the separate ops


class _Layer(NamedTuple):
    base: Module
    frozen: Frozen | None  # if None, `base` is called
    adapters: list[Adapter]

    @property
    def gains(self) -> bool:
        return bool(self.adapters) or (self.frozen is not None and type(self.frozen) is not Frozen)

    def returned(self, y: Tensor, given: torch.dtype) -> Tensor:
        """y in the dtype that the layer returns for an input of dtype `given`."""
        return y.to(given) if self.frozen and self.frozen.widens else y


def _may_round(weight: Tensor, dtype: torch.dtype) -> bool:
    """peft keeps adapters in float32 by default. Float16 lacks the range for a new adapter's gradients."""
    return product_dtype(weight) == dtype or (weight.dtype, dtype) == (torch.float32, torch.bfloat16)


def set_unfused(model: Module, unfused: bool) -> None:
    """For `skip`. The mark is on the base layers, since adapters may be added after patching."""
    for module in model.modules():
        if unfused and isinstance(module, torch.nn.Linear):
            vars(module)[_UNFUSED] = True
        else:
            vars(module).pop(_UNFUSED, None)


def _layer(module: Module, x: Tensor) -> _Layer:
    (base, adapters), dtype = split_adapters(module), product_dtype(x)
    if _UNFUSED in vars(base) or not all(_may_round(a, dtype) and _may_round(b, dtype) for a, b, _, _ in adapters):
        return _Layer(module, None, [])
    return _Layer(base, frozen_of(base, x), adapters)


def _takes(x: Tensor) -> bool:
    """A compiler fuses peft's own code."""
    if torch.compiler.is_compiling() or is_transformed():
        return False
    return type(x) is Tensor and x.ndim > 1 and x.is_floating_point() and x.numel() > 0


def _layers(x: Tensor, modules: Sequence[Any]) -> list[_Layer] | None:
    if all(type(module) is torch.nn.Linear for module in modules) or not _takes(x) or any(map(is_watched, modules)):
        return None
    layers = [_layer(module, x) for module in modules]
    return layers if any(layer.gains for layer in layers) else None


def _seeds(x: Tensor, dropout: float, *adapters: int) -> Tensor | None:
    """From the device's own generator, whose state a checkpoint restores before it recomputes."""
    shape = *x.shape[:-1], *adapters
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=x.device) if dropout else None


def _shrink(x: Tensor, adapters: Sequence[Adapter]) -> list[Tensor]:
    """Each adapter's first half. Those that are alike read x together."""
    kinds: dict[Any, list[int]] = {}
    for index, (a, _, _, dropout) in enumerate(adapters):
        kinds.setdefault((len(a), a.dtype, dropout), []).append(index)
    lows: dict[int, Tensor] = {}
    for (_, _, dropout), indices in kinds.items():
        weights = [adapters[index].a for index in indices]
        stacked = weights[0][None] if len(weights) == 1 else torch.stack(weights)
        low = lora_shrink(x, stacked, _seeds(x, dropout, len(weights)), dropout)
        lows.update(zip(indices, [low.squeeze(-2)] if len(weights) == 1 else low.unbind(-2), strict=True))
    return [lows[index] for index in range(len(adapters))]


def _expand(y: Any, lows: Sequence[Tensor], adapters: Sequence[Adapter]) -> Tensor:
    for low, (_, b, scale, _) in zip(lows, adapters, strict=True):
        fits = y is None or y.dtype == low.dtype
        y = lora_expand(low, b, y, scale) if fits else y + lora_expand(low, b, None, scale).to(y.dtype)
    return y


def _halves(x: Tensor, layers: Sequence[_Layer]) -> list[tuple[Tensor, list[Tensor]]]:
    """For each layer, its base's result and its adapters' first halves."""
    alias, *products = multiply_shared(x.to(product_dtype(x)), [layer.frozen for layer in layers if layer.frozen])
    lows = _shrink(alias, [adapter for layer in layers for adapter in layer.adapters])
    return [
        (products.pop(0) if layer.frozen else layer.base(x), [lows.pop(0) for _ in layer.adapters]) for layer in layers
    ]


def _project(x: Tensor, layers: Sequence[_Layer]) -> list[Tensor]:
    return [_expand(*halves, layer.adapters) for halves, layer in zip(_halves(x, layers), layers, strict=True)]


def _project_last(x: Tensor, layer: _Layer, lows: Sequence[Tensor] | None = None) -> Tensor:
    """The base product comes after all that saves a tensor, so a checkpoint that ends here does not recompute it."""
    narrow = x.to(product_dtype(x))
    lows = _shrink(narrow, layer.adapters) if lows is None else lows
    if layer.frozen is None:
        return _expand(layer.base(x), lows, layer.adapters)
    if not lows:
        return multiply_shared(narrow, [layer.frozen])[1]
    return add_product(_expand(None, lows, layer.adapters), narrow, layer.frozen)


def project_adapted(x: Tensor, modules: Sequence[Any], narrow: bool = False) -> list[Tensor] | None:
    """Each layer's result, or None if none has anything to fuse. With `narrow`, results stay in autocast's dtype."""
    if (layers := _layers(x, modules)) is None:
        return None
    results = _project(x, layers)
    return results if narrow else [layer.returned(y, x.dtype) for y, layer in zip(results, layers, strict=True)]


def _fit_one_op(layers: Sequence[_Layer]) -> bool:
    if len(layers) != 3 or any(len(layer.adapters) != 1 for layer in layers):
        return False
    gate, up, down = (layer.adapters[0] for layer in layers)
    return len(gate.a) == len(up.a) == len(down.a) <= _GLU_RANKS and gate.scale == up.scale


def adapted_mlp(activation: Any, x: Tensor, modules: Sequence[Any]) -> Tensor | None:
    """A gated MLP, or None if it has nothing to fuse. The gate and up projections may be one module."""
    if (layers := _layers(x, modules)) is None:
        return None
    *inward, down = layers
    halves, lows = _halves(x, inward), None
    given = x.dtype if inward[0].frozen and inward[0].frozen.widens else halves[0][0].dtype  # to down, in stock
    if _fit_one_op(layers) and all(y.dtype == low[0].dtype for y, low in halves):
        ((a, (a_low,)), (b, (b_low,))), (gate, up, last) = halves, (layer.adapters[0] for layer in layers)
        dropping = _seeds(x, last.dropout), last.dropout
        h, *lows = lora_glu(a, b, a_low, b_low, gate.b, up.b, last.a, gate.scale, activation, *dropping)
    else:
        parts = [_expand(*half, layer.adapters) for half, layer in zip(halves, inward, strict=True)]
        a, b = parts[0].chunk(2, -1) if len(parts) == 1 else parts
        h = GATES[activation](a, b.to(a.dtype))
    return down.returned(_project_last(h if down.frozen else h.to(given), down, lows), given)


@dataclass
class Adapted(Swap):
    """For a LoRA layer that is called by itself, in any model."""

    takes_keywords: ClassVar[bool] = False

    @property
    def ops(self) -> tuple[str, ...]:
        return ("lora_shrink", "lora_expand")

    def forward(self, module: Module, x: Tensor, *args: Any) -> Tensor:
        if args or not _takes(x) or not (layer := _layer(module, x)).gains:
            return self.stock.forward(module, x, *args)
        return layer.returned(_project(x, [layer])[0], x.dtype)


def swap_adapted(module: Any, stock: type[Module]) -> Swap:
    if not is_lora(module) or not all(type(a) is torch.nn.Linear for a in module.lora_A.values()):
        raise Unfit("is not LoRA on a linear layer")
    if split_adapters(module)[0] is module and module.lora_variant:
        raise Unfit("uses a variant of LoRA, such as DoRA")
    return Adapted(stock)
