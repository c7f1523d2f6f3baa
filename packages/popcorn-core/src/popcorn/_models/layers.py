"""Decoder layers, with each residual add inside the norm that follows it."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import Module

from popcorn._compat import children_of
from popcorn._models.families import family_of
from popcorn._models.gated_delta import recur
from popcorn._models.norms import Unsummed, absorbs_add, add_and_norm
from popcorn._models.observers import OwnCode, is_intercepted
from popcorn._models.probe import Fake, Probe, mismatch, stand_in
from popcorn._models.structure import Causal, Kept, Lengthened, Recurrence
from popcorn._models.swap import Swap, Unfit, install, swap_of

WIDTH = 8  # of the stand-ins


@dataclass(frozen=True)
class _RestoringCache:
    """Stores keys and values in the batch's layout, in an empty cache, and leaves attention those that it gave."""

    cache: Any
    kept: Kept | Lengthened

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.cache.update(*(self.kept.restore(x.transpose(1, 2)).transpose(1, 2) for x in (k, v)), *args, **kwargs)
        return k, v


@dataclass
class Layer(Swap):
    after_mixer: str | None
    before_mlp: str
    after_mlp: str | None
    recurrent: bool
    handles_modes: ClassVar[bool] = True

    @property
    def ops(self) -> tuple[str, ...]:
        return ("add_rms_norm",)

    def forward(
        self,
        layer: Any,
        hidden_states: Any,
        *args: Any,
        popcorn_unsummed: bool = False,
        popcorn_own_code: bool = False,
        popcorn_recurrence: Recurrence | None = None,
        **kwargs: Any,
    ) -> Any:
        """With `popcorn_unsummed`, the last add is left to whatever comes next.

        `popcorn_own_code` says that the stack ran under a mode. A checkpoint recomputes outside it, but must take
        the same path.
        """
        if popcorn_own_code and not is_intercepted():
            with OwnCode():
                return self.forward(layer, hidden_states, *args, popcorn_recurrence=popcorn_recurrence, **kwargs)
        if args:
            return self.stock.forward(layer, hidden_states, *args, **kwargs)
        if type(hidden_states) is Unsummed:
            x, residual = add_and_norm(layer.input_layernorm, *hidden_states)
        else:
            x, residual = layer.input_layernorm(hidden_states), hidden_states
        mask = kwargs.setdefault("attention_mask", None)
        if self.recurrent:
            x = recur(layer.linear_attn, x, popcorn_recurrence, _for_recurrence(**kwargs))
        else:
            if type(mask) is Causal and mask.kept is not None:
                for name in ("cache", "past_key_values"):
                    if kwargs.get(name) is not None:
                        kwargs[name] = _RestoringCache(kwargs[name], mask.kept)
            x = layer.self_attn(hidden_states=x, **kwargs)[0]
        if self.after_mixer:
            x = getattr(layer, self.after_mixer)(x)
        x, residual = add_and_norm(getattr(layer, self.before_mlp), x, residual)
        x = layer.mlp(x)
        if isinstance(x, tuple):  # with the router's scores
            x = x[0]
        if self.after_mlp:
            x = getattr(layer, self.after_mlp)(x)
        return Unsummed(x, residual) if popcorn_unsummed else residual + x


def _for_recurrence(position_embeddings: Any = None, position_ids: Any = None, **kwargs: Any) -> dict[str, Any]:
    return {"cache_params" if name == "past_key_values" else name: value for name, value in kwargs.items()}


def norm_stand_in(probe: Probe, norm: Module) -> Module:
    """A narrow copy of a patched norm, patched likewise."""
    twin = stand_in(norm, weight=probe.tensor(WIDTH, mean=0.5))
    install(twin, swap_of(norm))
    return twin


def swap_layer(layer: Any, stock: type[Module]) -> Swap:
    family = family_of(stock)
    after_mixer, before_mlp, after_mlp = family.after_mixer, family.before_mlp, family.after_mlp
    if not absorbs_add(getattr(layer, before_mlp)):
        raise Unfit(f"its {before_mlp} was not replaced by rms_norm")
    swap, probe = Layer(stock, after_mixer, before_mlp, after_mlp, "linear_attn" in children_of(layer)), Probe()
    children = {name: probe.linear(WIDTH, WIDTH) for name in children_of(layer)}
    children[before_mlp] = norm_stand_in(probe, getattr(layer, before_mlp))
    mixer, mlp = probe.linear(WIDTH, WIDTH), children["mlp"]
    if family.scored_mlp:
        children["mlp"] = Fake(lambda x: (mlp(x), None))

    def mix(hidden_states: Tensor, attention_mask: Tensor, position_embeddings: Any = 1, **others: Any) -> Any:
        y = mixer(hidden_states * attention_mask) * position_embeddings
        return y if swap.recurrent else (y, None)

    twin = stand_in(layer, **children | {"linear_attn" if swap.recurrent else "self_attn": Fake(mix)})
    x, mask, positions = (probe.tensor(2, 3, WIDTH) for _ in range(3))
    if not probe.matches(swap, twin, x, attention_mask=mask, position_embeddings=positions):
        raise mismatch("add_rms_norm")
    return swap
