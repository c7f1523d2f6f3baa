"""Attention in the vision towers of Qwen-VL and its like, whose own code loops over the images or their windows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from popcorn._models.families import family_of, home_of, source_of
from popcorn._models.keywords import are_known
from popcorn._models.observers import is_sdpa_replaced
from popcorn._models.probe import Probe, mismatch, stand_in
from popcorn._models.rotary import rotate_pairs
from popcorn._models.swap import Swap
from popcorn.kernels import attn_varlen

_GLOBALS = ("apply_rotary_pos_emb_vision", "eager_attention_forward")
_REQUIRED = ("cu_seqlens", "position_embeddings")


def is_packed_tower(stock: type[Module]) -> bool:
    code = source_of(stock).__code__
    return "cu_seqlens" in code.co_varnames[: code.co_argcount] and _GLOBALS[0] in code.co_names


@dataclass
class PackedAttention(Swap):
    def __post_init__(self) -> None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        super().__post_init__()
        self.home, self.built_in = home_of(self.stock), {"sdpa": sdpa_attention_forward, "eager": None}
        self.globals: dict[str, Callable[..., Any]] = {name: getattr(self.home, name) for name in _GLOBALS}

    @property
    def ops(self) -> tuple[str, ...]:
        return ("rotary_embedding", "attn_varlen")

    def _serves(self, module: Any, kwargs: dict[str, Any]) -> bool:
        name = module.config._attn_implementation
        if name not in self.built_in or self.home.ALL_ATTENTION_FUNCTIONS.get(name) is not self.built_in[name]:
            return False
        if is_sdpa_replaced() or any(getattr(self.home, key) is not value for key, value in self.globals.items()):
            return False
        if not (kwargs.keys() >= {*_REQUIRED} and are_known(kwargs, (*_REQUIRED, "max_seqlen"))):
            return False
        return not (kwargs["position_embeddings"][0].requires_grad or (module.training and module.attention_dropout))

    def forward(self, module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or not self._serves(module, kwargs):
            return self.stock.forward(module, hidden_states, *args, **kwargs)
        q, k, v = module.qkv(hidden_states).unflatten(1, (3, module.num_heads, -1)).unbind(1)
        cos, sin = (x[None, :, : x.shape[1] // 2] for x in kwargs["position_embeddings"])
        q, k = (rotate_pairs(x[None], cos, sin, False)[0] for x in (q, k))
        return module.proj(attn_varlen(q, k, v, kwargs["cu_seqlens"].to(q.device), False, module.scaling).flatten(1))


def swap_packed_attention(module: Any, stock: type[Module]) -> Swap:
    family_of(stock)
    probe, swap = Probe(), PackedAttention(stock)
    config = type(module.config)(attn_implementation="eager")
    twin = stand_in(module, config=config, num_heads=2, qkv=probe.linear(8, 24), proj=probe.linear(8, 8))
    angles, offsets = probe.noise(7, 2).repeat(1, 2), torch.tensor([0, 3, 7], dtype=torch.int32)
    if not probe.matches(
        swap, twin, probe.tensor(7, 8), cu_seqlens=offsets, position_embeddings=(angles.cos(), angles.sin())
    ):
        raise mismatch("attn_varlen")
    return swap
