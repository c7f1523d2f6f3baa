"""Decoder layers, with each residual add inside the norm that follows it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module

from popcorn._models.families import family_of
from popcorn._models.norms import Unsummed, absorbs_add, add_and_norm
from popcorn._models.probe import Fake, Probe, mismatch, stand_in
from popcorn._models.swap import Swap, Unfit, install, swap_of

# The children that come after the mixer, before the MLP and after the MLP.
_USUAL = (None, "post_attention_layernorm", None)
_SANDWICH = ("post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
_LAYOUTS = {
    "gemma2": _SANDWICH,
    "gemma3": _SANDWICH,
    "phi3": ("resid_attn_dropout", "post_attention_layernorm", "resid_mlp_dropout"),
}
WIDTH = 8  # of the stand-ins


@dataclass
class Layer(Swap):
    after_mixer: str | None
    before_mlp: str
    after_mlp: str | None
    recurrent: bool

    @property
    def ops(self) -> tuple[str, ...]:
        return ("add_rms_norm",)

    def forward(self, layer: Any, hidden_states: Any, *args: Any, popcorn_unsummed: bool = False, **kwargs: Any) -> Any:
        """With `popcorn_unsummed`, the last add is left to whatever comes next."""
        if args:
            return self.stock.forward(layer, hidden_states, *args, **kwargs)
        if type(hidden_states) is Unsummed:
            x, residual = add_and_norm(layer.input_layernorm, *hidden_states)
        else:
            x, residual = layer.input_layernorm(hidden_states), hidden_states
        kwargs.setdefault("attention_mask", None)
        if self.recurrent:
            x = layer.linear_attn(hidden_states=x, **_for_recurrence(**kwargs))
        else:
            x = layer.self_attn(hidden_states=x, **kwargs)[0]
        if self.after_mixer:
            x = getattr(layer, self.after_mixer)(x)
        x, residual = add_and_norm(getattr(layer, self.before_mlp), x, residual)
        x = layer.mlp(x)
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
    after_mixer, before_mlp, after_mlp = _LAYOUTS.get(family_of(stock), _USUAL)
    if not absorbs_add(getattr(layer, before_mlp)):
        raise Unfit(f"its {before_mlp} was not replaced by rms_norm")
    swap, probe = Layer(stock, after_mixer, before_mlp, after_mlp, "linear_attn" in layer._modules), Probe()
    children = {name: probe.linear(WIDTH, WIDTH) for name in layer._modules}
    children[before_mlp] = norm_stand_in(probe, getattr(layer, before_mlp))
    mixer = probe.linear(WIDTH, WIDTH)

    def mix(hidden_states: Tensor, attention_mask: Tensor, position_embeddings: Any = 1, **others: Any) -> Any:
        y = mixer(hidden_states * attention_mask) * position_embeddings
        return y if swap.recurrent else (y, None)

    twin = stand_in(layer, **children | {"linear_attn" if swap.recurrent else "self_attn": Fake(mix)})
    x, mask, positions = (probe.tensor(2, 3, WIDTH) for _ in range(3))
    if not probe.matches(swap, twin, x, attention_mask=mask, position_embeddings=positions):
        raise mismatch("add_rms_norm")
    return swap
