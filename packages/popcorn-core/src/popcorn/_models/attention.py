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

from popcorn._compat import children_of
from popcorn._models.adapted import project_adapted
from popcorn._models.families import Family, family_of, home_of, source_of
from popcorn._models.keywords import are_known, asks_for, cache_in
from popcorn._models.linear import product_dtype
from popcorn._models.observers import is_inspected, is_sdpa_replaced
from popcorn._models.probe import Probe, mismatch, stand_in
from popcorn._models.projections import project_together
from popcorn._models.rebinding import Proxy, rebound, shallow_copy
from popcorn._models.rotary import FUNCTIONS, Rotation, rotation_of, stand_in_for
from popcorn._models.structure import Causal, Keys
from popcorn._models.swap import Swap, Unfit
from popcorn._sharding.detection import is_context_parallel
from popcorn.kernels import attn, attn_varlen

_SERVED = ("sdpa", "eager")  # the others have masks of other kinds
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
OPTIONS = ("dropout", "scaling", "sliding_window")
# The globals of a family's file that the module's forward reads, and that other libraries like to replace.
_GLOBALS = ("ALL_ATTENTION_FUNCTIONS", "eager_attention_forward")


def attend(
    stock: Callable[..., Any],
    eager: bool,
    extras: tuple[str, ...],
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """An attention function of `transformers`, which stands in for `stock`. Heads come before positions.

    `extras` are the keywords among `softcap` and `s_aux` that `stock` obeys.
    """
    mask = attention_mask
    if eager:  # which also returns the probabilities
        unserved = asks_for("output_attentions", module, kwargs) or is_inspected(module)
        # Its mask is finite, so a row that sees nothing gets even weights. A fused backward pass loses their sum.
        unserved = unserved or (isinstance(mask, Tensor) and torch.is_grad_enabled() and kwargs.get("s_aux") is None)
    else:
        unserved = bool(kwargs.get("output_attentions"))
    if unserved or is_sdpa_replaced() or kwargs.get("dropout") or not are_known(kwargs, (*OPTIONS, *extras)):
        return stock(module, q, k, v, mask.additive(q, k) if type(mask) is Causal else mask, **kwargs)
    if not q.dtype == k.dtype == v.dtype:  # under autocast, float32 tables and norms widen q and k
        dtype = product_dtype(v)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    scale, softcap, sinks = kwargs.get("scaling"), kwargs.get("softcap"), kwargs.get("s_aux")
    if type(mask) is Causal:
        return _attend_by_structure(q, k, v, mask, scale, softcap, sinks), None
    causal = False
    if mask is None and not eager:
        causal = module.is_causal if kwargs.get("is_causal") is None else kwargs["is_causal"]
        if causal and 1 < q.shape[1] < k.shape[1]:  # the first tokens into a static cache
            k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    return attn(q, k, v, causal, scale, mask, None, softcap, sinks), None


def _attend_by_structure(
    q: Tensor, k: Tensor, v: Tensor, mask: Causal, scale: float | None, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    window, visible, keys = mask.window, mask.visible, k.shape[1]
    # A compiler would compile again when the length passes the window. A rank has only a part of the keys.
    if window is not None and not (torch.compiler.is_compiling() or is_context_parallel()) and window >= keys:
        window = None
    if isinstance(visible, Keys):
        assert mask.offsets is not None
        k, v = (x[0].index_select(0, visible.rows.to(x.device)) for x in (k, v))
        return attn_varlen(q[0], k, v, mask.offsets, True, scale, visible.offsets, window, softcap, sinks)[None]
    if mask.offsets is None:
        if visible is not None and mask.window is not None:  # a sliding layer's cache has dropped the earliest keys
            visible = visible[..., -keys:]
        return attn(q, k, v, True, scale, visible, window, softcap, sinks)
    flat = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    y = attn_varlen(*flat, mask.offsets, True, scale, None, window, softcap, sinks)
    return (y if mask.blind is None else y.masked_fill(mask.blind, 0)).unflatten(0, q.shape[:2])


class _Interface:
    """Answers for the registry of attention functions."""

    def __init__(self, served: tuple[str, ...], extras: tuple[str, ...] = ()) -> None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        self.registry, self.served, self.sdpa = ALL_ATTENTION_FUNCTIONS, served, sdpa_attention_forward
        self.extras = extras

    def serves(self, name: str) -> bool:
        """Sequence parallelism, for one, registers a function of its own under a name that is taken."""
        return name in self.served and self.registry.get(name) is (self.sdpa if name == "sdpa" else None)

    def get_interface(self, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        if not self.serves(name):
            return self.registry.get_interface(name, default)
        if name == "sdpa":
            return functools.partial(attend, self.sdpa, False, ())
        return functools.partial(attend, default, True, self.extras)


_interface = functools.cache(_Interface)


def _extras(stock: type[Module], family: Family) -> tuple[str, ...]:
    caps = "softcap" in inspect.signature(home_of(stock).eager_attention_forward).parameters
    return ("softcap",) * caps + ("s_aux",) * family.sinks


@dataclass
class Attention(Swap):
    family: Family
    rotations: dict[str, Rotation]  # by the name of the function that each stands in for
    served: tuple[str, ...]  # the implementations that `attn` stands in for
    kept: dict[str, str]  # for each op that is not used, why

    def __post_init__(self) -> None:
        super().__post_init__()
        self.home, self.interface = home_of(self.stock), _interface(self.served, _extras(self.stock, self.family))
        self.globals = {name: getattr(self.home, name) for name in (*_GLOBALS, *self.rotations)}
        names = {name: stand_in_for(self.globals[name], how) for name, how in self.rotations.items()}
        self.narrows_tables = bool(self.rotations) and not any(how.keeps_dtype for how in self.rotations.values())
        self.rebound = rebound(self.stock.forward, names | {"ALL_ATTENTION_FUNCTIONS": self.interface})

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple({how.op: None for how in self.rotations.values()}) + ("attn", "attn_varlen") * (
            "attn" not in self.kept
        )

    @property
    def input_readers(self) -> tuple[str, ...]:
        return _PROJECTIONS

    @property
    def shortfall(self) -> str:
        return "; ".join(self.kept.values())

    def _is_current(self) -> bool:
        return all(getattr(self.home, name) is value for name, value in self.globals.items())

    def takes_structure(self, module: Any, implementation: str) -> bool:
        """Whether a call will reach an op, with nothing else looking at its mask."""
        if (
            (module.training and getattr(module, "attention_dropout", 0))
            or not module.is_causal
            or is_inspected(module)
        ):
            return False
        caps = implementation == "sdpa" and getattr(module, "attn_logit_softcapping", None) is not None
        return not caps and self.interface.serves(implementation) and self._is_current()

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_current():
            return self.stock.forward(module, *args, **kwargs)
        mask = kwargs.get("attention_mask")
        if type(mask) is Causal and not (args or torch.compiler.is_compiling()):  # so the call comes from the stack
            x = kwargs["hidden_states"]
            tables = kwargs.get("position_embeddings")
            if self.narrows_tables and tables is not None and cache_in(kwargs) is None:
                kwargs["position_embeddings"] = _narrow_tables(mask, tables, product_dtype(x))
            if getattr(module.config, "clip_qkv", None) is None:  # which clamps the projections in place
                module = _with_projections_made(module, x, cache_in(kwargs) is None)
        if type(mask) is Causal and self.family.chunks:  # in so short a row it changes nothing, but rows may be joined
            module = Proxy(module, attn_temperature_tuning=False)
        return self.rebound(module, *args, **kwargs)


def _narrow_tables(mask: Causal, tables: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Under autocast, float32 tables would widen q and k, only for attention to narrow them. Cast once for a step."""
    if tables[0].dtype == dtype or tables[0].requires_grad:
        return tables
    if mask.tables.get("given") is not tables:
        mask.tables.update(given=tables, narrow=tuple(table.to(dtype) for table in tables))
    return mask.tables["narrow"]


def _with_projections_made(module: Any, x: Tensor, narrow: bool) -> Any:
    """A shallow copy of the module, whose projections hand out results that were computed together."""
    linears = [children_of(module).get(name) for name in _PROJECTIONS]
    if None in linears or (results := project_together(x, linears, narrow)) is None:
        return module
    twin = shallow_copy(module)
    for name, linear, y in zip(_PROJECTIONS, linears, results, strict=True):
        vars(twin)[name] = lambda given, linear=linear, y=y: y if given is x else linear(given)
    if (output := children_of(module).get("o_proj")) is not None and type(output) is not torch.nn.Linear:
        vars(twin)["o_proj"] = lambda given: (project_adapted(given, [output]) or [output(given)])[0]
    return twin


def _attends_alike(module: Any, stock: Callable[..., Any], eager: bool, extras: tuple[str, ...]) -> bool:
    probe, extras = Probe(), extras if eager else ()
    q, k, v, sinks = probe.tensor(2, 4, 5, 8), probe.tensor(2, 2, 5, 8), probe.tensor(2, 2, 5, 8), probe.tensor(4)
    twin = stand_in(module, num_key_value_groups=2, **{"sinks": sinks} if "s_aux" in extras else {})
    options = {"scaling": 0.7, "dropout": 0.0} | {name: {"softcap": 1.5, "s_aux": sinks}[name] for name in extras}
    band = Causal(3).additive(q, k)
    for theirs, ours in ((None, None), (band, Causal(3)), (band, band)):
        got = attend(stock, eager, extras, twin, q, k, v, ours, output_attentions=False, **options)[0]
        if not probe.agree(stock(twin, q, k, v, theirs, **options)[0], got):
            return False
    return True


def swap_attention(module: Any, stock: type[Module], skip: frozenset[str]) -> Swap:
    family, home = family_of(stock), home_of(stock)
    names = source_of(stock).__code__.co_names
    if "ALL_ATTENTION_FUNCTIONS" not in names or not getattr(module, "is_causal", False):
        raise Unfit("is not the attention of the family's text model")
    lookup, default = home.ALL_ATTENTION_FUNCTIONS.get_interface, home.eager_attention_forward
    extras = _extras(stock, family)
    known = filter(_interface(_SERVED).serves, _SERVED)
    served = [name for name in known if _attends_alike(module, lookup(name, default), name == "eager", extras)]
    chosen, kept = module.config._attn_implementation, {}
    found = {name: rotation_of(getattr(home, name), name, family) for name in FUNCTIONS if name in names}
    rotations = {name: how for name, how in found.items() if how and how.op not in skip}
    for how in (how for name, how in found.items() if name not in rotations):
        kept["rope"] = f"{how.op} is skipped" if how else f"its rotary embedding {mismatch('rope')}"
    if not _interface(_SERVED).serves(chosen):
        kept["attn"] = f"keeps its {chosen} attention, as Popcorn only stands in for the built-in sdpa and eager"
    elif chosen not in served:
        kept["attn"] = f"its {chosen} attention {mismatch('attn')}"
    elif chosen == "sdpa" and "softcap" in extras and module.attn_logit_softcapping is not None:
        kept["attn"] = 'keeps sdpa, which cannot cap scores; load the model with attn_implementation="eager"'
    kept |= {op.removesuffix("_varlen"): f"{op} is skipped" for op in ("attn_varlen", "attn") if op in skip}
    swap = Attention(stock, family, rotations, () if skip & {"attn", "attn_varlen"} else tuple(served), kept)
    if not swap.ops:
        raise Unfit(swap.shortfall)
    return swap
