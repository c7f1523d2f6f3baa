"""Rotary embedding and attention.

The module runs its own code, which finds a private attention interface and rotary function in place of the global
ones. So the registries and the config, which other models share, stay as they are.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from popcorn._models.families import asks_for, family_of, source_of
from popcorn._models.linear import product_dtype
from popcorn._models.probe import Probe, mismatch, stand_in
from popcorn._models.rebinding import rebound
from popcorn._models.swap import Swap, Unfit, is_watched
from popcorn.kernels import attn, rope

_SERVED = ("sdpa", "eager")  # the others have masks of other kinds


@dataclass(frozen=True)
class Causal:
    """Stands for a mask that hides only the future and what lies beyond the window."""

    window: int | None = None

    def additive(self, query: Tensor, key: Tensor) -> Tensor:
        seq, kv_seq = query.shape[2], key.shape[2]
        visible = torch.ones(1, 1, seq, kv_seq, dtype=torch.bool, device=query.device).tril(kv_seq - seq)
        if self.window is not None:
            visible = visible.triu(kv_seq - seq - self.window + 1)
        return query.new_zeros(visible.shape).masked_fill(~visible, -torch.inf)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Tables narrower than a head rotate only its first channels."""
    width = cos.shape[-1]
    if width == q.shape[-1]:
        return rope(q, k, cos, sin)
    (q, q_rest), (k, k_rest) = (x.split([width, x.shape[-1] - width], -1) for x in (q, k))
    q, k = rope(q, k, cos, sin)
    return torch.cat([q, q_rest], -1), torch.cat([k, k_rest], -1)


def attend(
    stock: Callable[..., Any], eager: bool, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """An attention function of `transformers`, which stands in for `stock`. Heads come before positions."""
    softcap, window = kwargs.get("softcap"), None
    if eager:  # which also returns the probabilities
        unserved = asks_for("output_attentions", module, kwargs) or is_watched(module)
    else:  # which ignores or refuses a cap, depending on the version
        unserved = softcap is not None or bool(kwargs.get("output_attentions"))
    if unserved or kwargs.get("dropout"):
        return stock(module, q, k, v, mask.additive(q, k) if type(mask) is Causal else mask, **kwargs)
    if type(mask) is Causal:
        causal, window, mask = True, mask.window if mask.window and mask.window < k.shape[2] else None, None
    elif mask is None and not eager:
        causal = module.is_causal if kwargs.get("is_causal") is None else kwargs["is_causal"]
        if causal and 1 < q.shape[2] < k.shape[2]:  # the first tokens into a static cache
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    else:
        causal = False
    if not q.dtype == k.dtype == v.dtype:  # under autocast, float32 tables and norms widen q and k
        dtype = product_dtype(v)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return attn(q, k, v, causal, kwargs.get("scaling"), mask, window, softcap), None


class _Interface:
    """Answers for the registry of attention functions."""

    def __init__(self, served: tuple[str, ...]) -> None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        self.registry, self.served, self.sdpa = ALL_ATTENTION_FUNCTIONS, served, sdpa_attention_forward

    def serves(self, name: str) -> bool:
        """Sequence parallelism, for one, registers a function of its own under a name that is taken."""
        return name in self.served and self.registry.get(name) is (self.sdpa if name == "sdpa" else None)

    def get_interface(self, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        if self.serves(name):
            return functools.partial(attend, self.sdpa if name == "sdpa" else default, name == "eager")
        return self.registry.get_interface(name, default)


_interface = functools.cache(_Interface)


@functools.cache
def _rotary(stock: Callable[..., Any]) -> Callable[..., Any]:
    def apply(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if q.dtype != k.dtype or cos.requires_grad or cos.shape[-2] != q.shape[2]:
            return stock(q, k, cos, sin)
        return rotate(q, k, cos, sin)

    return apply


@dataclass
class Attention(Swap):
    served: tuple[str, ...]  # the implementations that `attn` stands in for
    kept: dict[str, str]  # for each op that is not used, why

    def __post_init__(self) -> None:
        self.interface = _interface(self.served)
        names: dict[str, Any] = {"ALL_ATTENTION_FUNCTIONS": self.interface}
        if "rope" not in self.kept:
            names["apply_rotary_pos_emb"] = _rotary(source_of(self.stock).__globals__["apply_rotary_pos_emb"])
        self.forward = rebound(self.stock.forward, names)  # type: ignore[misc]

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(op for op in ("rope", "attn") if op not in self.kept)

    @property
    def shortfall(self) -> str:
        return "; ".join(self.kept.values())


def _rotates_alike(stock: Callable[..., Any], partly: bool) -> bool:
    probe = Probe()
    q, k, angles = probe.tensor(2, 4, 3, 8), probe.tensor(2, 2, 3, 8), probe.noise(2, 3, 4)
    tables = [angles.repeat(1, 1, 2), *[angles[..., :2].repeat(1, 1, 2)] * partly]
    return all(probe.agree(stock(q, k, x.cos(), x.sin()), rotate(q, k, x.cos(), x.sin())) for x in tables)


def _attends_alike(module: Any, stock: Callable[..., Any], eager: bool) -> bool:
    probe, twin = Probe(), stand_in(module, num_key_value_groups=2)
    q, k, v = probe.tensor(2, 4, 5, 8), probe.tensor(2, 2, 5, 8), probe.tensor(2, 2, 5, 8)
    options = {"scaling": 0.7, "dropout": 0.0}
    if eager and "softcap" in inspect.signature(stock).parameters:
        options["softcap"] = 1.5
    band = Causal(3).additive(q, k)
    for theirs, ours in ((None, None), (band, Causal(3)), (band, band)):
        expected = stock(twin, q, k, v, theirs, **options)[0]
        if not probe.agree(expected, attend(stock, eager, twin, q, k, v, ours, output_attentions=False, **options)[0]):
            return False
    return True


def swap_attention(module: Any, stock: type[Module], skip: frozenset[str]) -> Swap:
    family, scope = family_of(stock), source_of(stock).__globals__
    lookup, default = scope["ALL_ATTENTION_FUNCTIONS"].get_interface, scope["eager_attention_forward"]
    known = filter(_interface(_SERVED).serves, _SERVED)
    served = [name for name in known if _attends_alike(module, lookup(name, default), name == "eager")]
    chosen, kept = module.config._attn_implementation, {}
    if not _rotates_alike(scope["apply_rotary_pos_emb"], partly=family in ("phi3", "qwen3_next")):
        kept["rope"] = f"its rotary embedding {mismatch('rope')}"
    if not _interface(_SERVED).serves(chosen):
        kept["attn"] = f"keeps its {chosen} attention, as Popcorn only stands in for the built-in sdpa and eager"
    elif chosen not in served:
        kept["attn"] = f"its {chosen} attention {mismatch('attn')}"
    elif chosen == "sdpa" and family == "gemma2" and module.attn_logit_softcapping is not None:
        kept["attn"] = 'keeps sdpa, which cannot cap scores; load the model with attn_implementation="eager"'
    kept |= {op: f"{op} is skipped" for op in ("rope", "attn") if op in skip}
    swap = Attention(stock, () if "attn" in skip else tuple(served), kept)
    if not swap.ops:
        raise Unfit(swap.shortfall)
    return swap
