"""Decoder layers, with each residual add inside the norm that follows it, where one does."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import Module

from popcorn._compat import children_of
from popcorn._models.families import Family, family_of, setting
from popcorn._models.mixers.matching import kind_of
from popcorn._models.mixers.mixer import recur
from popcorn._models.norms import Unsummed, absorbs_add, add_and_norm
from popcorn._models.observers import OwnCode, is_intercepted
from popcorn._models.probe import Fake, Probe, mismatch, stand_in
from popcorn._models.rebinding import Proxy, Redirected
from popcorn._models.structure import Causal, Kept, Lengthened, Recurrence
from popcorn._models.swap import Swap, install, swap_of

WIDTH = 8  # of the stand-ins
CACHE_NAMES = ("cache", "past_key_values")


@dataclass(frozen=True)
class _RestoringCache:
    """Stores keys and values in the batch's layout, in an empty cache, and leaves attention those that it gave."""

    cache: Any
    kept: Kept | Lengthened

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.cache.update(*(self.kept.restore(x.transpose(1, 2)).transpose(1, 2) for x in (k, v)), *args, **kwargs)
        return k, v


class _LayerProxy(Proxy):
    forward = None  # transformers checkpoints a forward only if it is that of `type(self)`, and ours has done so


@dataclass
class Layer(Swap):
    """Strings name children. A layer that is not `fused` runs its own code, and passes the batch's structure on."""

    family: Family
    attention: str | None
    recurrent: str | None
    fused: bool
    unfused_because: str = ""
    handles_modes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        family = self.family
        self.after_mixer, self.before_mlp, self.after_mlp = family.after_mixer, family.before_mlp, family.after_mlp
        names = family.before_mixer, self.attention, family.mlps, family.branch_scale
        self.is_usual = self.fused and names == ("input_layernorm", "self_attn", ("mlp",), None)

    @property
    def ops(self) -> tuple[str, ...]:
        return ("add_rms_norm",) * self.fused

    @property
    def shortfall(self) -> str:
        return self.unfused_because

    def forward(
        self,
        layer: Any,
        hidden_states: Any,
        *args: Any,
        popcorn_unsummed: bool = False,
        popcorn_own_code: bool = False,
        popcorn_recurrence: Recurrence | None = None,
        popcorn_kept: Kept | None = None,
        popcorn_graphs: Any = None,
        **kwargs: Any,
    ) -> Any:
        """With `popcorn_unsummed`, the last add is left to whatever comes next.

        `popcorn_own_code` says that the stack ran under a mode. A checkpoint recomputes outside it, but must take
        the same path. With `popcorn_kept`, pads were dropped but the mask has the batch's layout.
        """
        if popcorn_own_code and not is_intercepted():
            with OwnCode():
                return self.forward(layer, hidden_states, *args, popcorn_recurrence=popcorn_recurrence, **kwargs)
        if args:
            return self.stock.forward(layer, hidden_states, *args, **kwargs)
        mask = kwargs.setdefault("attention_mask", None)
        if type(mask) is Recurrence:
            popcorn_recurrence, kwargs["attention_mask"] = mask, mask.real
        if type(mask) is Causal and mask.kept is not None:
            for name in CACHE_NAMES:
                if kwargs.get(name) is not None:
                    kwargs[name] = _RestoringCache(kwargs[name], mask.kept)
        if not self.fused:
            if self.recurrent:
                mixer = getattr(layer, self.recurrent)
                layer = _LayerProxy(
                    layer, **{self.recurrent: Redirected(mixer, run=partial(_recur, mixer, popcorn_recurrence))}
                )
            return self.stock.forward(layer, hidden_states, **kwargs)
        if popcorn_graphs and popcorn_kept is None and (replayed := popcorn_graphs.run(layer, hidden_states, kwargs)):
            return replayed
        first, children = getattr(layer, self.family.before_mixer), children_of(layer)
        if type(hidden_states) is Unsummed:
            x, residual = add_and_norm(first, *hidden_states, [children.get(self.recurrent or "self_attn")])
        else:
            x, residual = first(hidden_states), hidden_states
        if self.recurrent:
            x = recur(getattr(layer, self.recurrent), popcorn_recurrence, x, **_for_recurrence(**kwargs))
        elif popcorn_kept is not None:
            kwargs["position_embeddings"] = tuple(map(popcorn_kept.restore, kwargs["position_embeddings"]))
            kwargs["position_ids"] = popcorn_kept.restore(kwargs["position_ids"])
            x = popcorn_kept.gather(layer.self_attn(hidden_states=popcorn_kept.restore(x), **kwargs)[0])
        else:
            x = layer.self_attn(hidden_states=x, **kwargs)[0]
        x, mlps = self._branch(layer, x, self.after_mixer), [children.get(name) for name in self.family.mlps]
        x, residual = add_and_norm(getattr(layer, self.before_mlp), x, residual, mlps)
        x = self._branch(layer, self._mlps(layer, x), self.after_mlp)
        return Unsummed(x, residual) if popcorn_unsummed else residual + x

    def _mlps(self, layer: Any, x: Tensor) -> Tensor:
        total: Any = None
        for name in self.family.mlps:
            if (mlp := getattr(layer, name, None)) is not None:
                y = mlp(x)
                y = y[0].view(x.shape) if isinstance(y, tuple) else y  # with the router's scores
                total = y if total is None else total + y
        return total

    def _branch(self, layer: Any, x: Tensor, after: str | None) -> Tensor:
        x = getattr(layer, after)(x) if after else x
        return x * setting(layer, self.family.branch_scale, 1.0) if self.family.branch_scale else x


def _recur(mixer: Any, structure: Recurrence | None, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    """Falcon-H1's layers give their attention and their recurrence the same cache."""
    kwargs = {name: value.cache if type(value) is _RestoringCache else value for name, value in kwargs.items()}
    return recur(mixer, structure, hidden_states, **kwargs)


def mixers_of(layer: Any) -> tuple[Any, Any]:
    """A layer's attention and its recurrent mixer. Either may be None."""
    swap, children = swap_of(layer), children_of(layer)
    attention, recurrent = (swap.attention, swap.recurrent) if type(swap) is Layer else ("self_attn", "linear_attn")
    return children.get(attention or ""), children.get(recurrent or "")


def _for_recurrence(position_embeddings: Any = None, position_ids: Any = None, **kwargs: Any) -> dict[str, Any]:
    return {"cache_params" if name == "past_key_values" else name: value for name, value in kwargs.items()}


def norm_stand_in(probe: Probe, norm: Module) -> Module:
    """A narrow copy of a patched norm, patched likewise."""
    twin = stand_in(norm, weight=probe.tensor(WIDTH, mean=0.5))
    install(twin, swap_of(norm))
    return twin


def _matches(swap: Layer, layer: Any) -> bool:
    probe, family = Probe(), swap.family
    children: dict[str, Any] = {
        name: child and probe.linear(WIDTH, WIDTH) for name, child in children_of(layer).items()
    }
    children[family.before_mlp] = norm_stand_in(probe, getattr(layer, family.before_mlp))
    mixer, mlp = probe.linear(WIDTH, WIDTH), probe.linear(WIDTH, WIDTH)
    if family.scored_mlp and "experts" in children_of(getattr(layer, family.mlps[0])):
        children[family.mlps[0]] = Fake(lambda x: (mlp(x), None))

    def mix(hidden_states: Tensor, attention_mask: Tensor, position_embeddings: Any = 1, **others: Any) -> Any:
        y = mixer(hidden_states * attention_mask) * position_embeddings
        return y if swap.recurrent else (y, None)

    twin = stand_in(layer, **children | {swap.recurrent or "self_attn": Fake(mix)})
    x, mask, positions = (probe.tensor(2, 3, WIDTH) for _ in range(3))
    rotates = "position_embeddings" in inspect.signature(swap.stock.forward).parameters
    return probe.matches(swap, twin, x, attention_mask=mask, **{"position_embeddings": positions} if rotates else {})


def swap_layer(layer: Any, stock: type[Module], skip: frozenset[str]) -> Swap:
    family, children = family_of(stock), dict(layer.named_children())
    recurrent = next((name for name, child in children.items() if kind_of(child)), None)
    attending = (name for name, child in children.items() if type(child).__name__.endswith("Attention"))
    attention = next((name for name in attending if name != recurrent), None)
    if attention is None and recurrent != "self_attn" and "self_attn" in children:
        attention = "self_attn"
    unfused = partial(Layer, stock, family, attention, recurrent, False)
    if not family.fuses_adds:
        return unfused()
    if "add_rms_norm" in skip:
        return unfused("add_rms_norm is skipped")
    if not absorbs_add(getattr(layer, family.before_mlp)):
        return unfused(f"its {family.before_mlp} was not replaced by rms_norm")
    swap = Layer(stock, family, attention, recurrent, True)
    if not _matches(swap, layer):
        raise mismatch("add_rms_norm")
    return swap
