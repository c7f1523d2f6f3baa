"""Finds the kind of a recurrent layer, and probes whether that gives the layer's own results."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from popcorn._compat import children_of
from popcorn._models.families import family_of, source_of
from popcorn._models.keywords import CACHES
from popcorn._models.mixers.delta import GatedDelta, KimiDelta
from popcorn._models.mixers.mixer import HIDDEN, Mixer
from popcorn._models.mixers.state_space import Mamba, Mamba2, ShortConv
from popcorn._models.probe import Probe, mismatch, stand_in
from popcorn._models.rebinding import rebound
from popcorn._models.swap import Swap

# By the end of a class's name.
KINDS: dict[str, type[Mixer]] = {
    "GatedDeltaNet": GatedDelta,
    "DeltaAttention": KimiDelta,
    "Mixer": Mamba2,
    "MambaLayer": Mamba2,
    "ShortConv": ShortConv,
}


def kind_of(module: Module) -> type[Mixer] | None:
    return next(
        (kind for cls in type(module).__mro__ for end, kind in KINDS.items() if cls.__name__.endswith(end)), None
    )


def _in_plain_torch(fn: Any) -> Any:
    """A function without the GPU kernels that it and those in its file take from other packages, if installed."""
    if isinstance(fn, Module):  # the `kernels` package turns functions into modules
        fn = inspect.getclosurevars(fn.forward).nonlocals["func"]
    fn = inspect.unwrap(fn)
    used = {name: fn.__globals__.get(name) for name in fn.__code__.co_names}
    own = {name: value for name, value in used.items() if isinstance(value, Module) or _is_beside(value, fn)}
    return rebound(fn, {name: _in_plain_torch(value) for name, value in own.items()})


def _is_beside(value: Any, fn: Any) -> bool:
    return inspect.isfunction(value) and inspect.unwrap(value).__globals__ is fn.__globals__


def swap_mixer(mixer: Any, stock: type[Module]) -> Swap:
    family_of(stock)
    from transformers.cache_utils import Cache, LinearAttentionLayer

    kind, probe = Mamba if "dt_proj" in children_of(mixer) else kind_of(mixer), Probe()
    assert kind is not None
    swap = kind(stock)
    conv = getattr(mixer, swap.conv)
    twin = stand_in(mixer, **swap.small(mixer, probe), layer_idx=0, **{swap.conv: conv})
    width, biased = sum(swap.widths(twin)), conv.bias is not None
    weights = {"weight": probe.tensor(width, 1, *conv.kernel_size), "bias": probe.tensor(width) if biased else None}
    vars(twin)[swap.conv] = stand_in(conv, **weights)
    name = next(name for name in CACHES if name in inspect.signature(stock.forward).parameters)
    x, mask = probe.tensor(2, 9, HIDDEN), torch.arange(9) >= torch.tensor([[0], [2]])

    def run(forward: Any) -> list[Tensor]:
        """In one piece, then through a cache: a prompt, a token, and more tokens."""
        cache = {name: Cache(layers=[LinearAttentionLayer()])}
        with torch.no_grad():
            pieces = [forward(twin, piece, **cache) for piece in x.split([5, 1, 3], 1)[: 2 + swap.resumes_prompts]]
        return [forward(twin, x, attention_mask=mask), *pieces]

    if not probe.agree(run(_in_plain_torch(source_of(stock))), run(swap.forward)):
        raise mismatch(swap.ops[-1])
    return swap
