"""The gated delta layer of Qwen3-Next and Qwen3.5, with its convolution."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from popcorn._models.families import are_known, family_of, source_of
from popcorn._models.observers import is_intercepted, is_watched
from popcorn._models.probe import Fake, Probe, mismatch, stand_in
from popcorn._models.projections import project
from popcorn._models.rebinding import rebound
from popcorn._models.structure import Recurrence
from popcorn._models.swap import Swap, swap_of
from popcorn.kernels import causal_conv1d, gated_delta_rule, l2_norm

_KERNEL_FUNCTIONS = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)


@dataclass
class GatedDelta(Swap):
    @property
    def ops(self) -> tuple[str, ...]:
        return ("causal_conv1d", "l2_norm", "gated_delta_rule")

    def serves(self, mixer: Any, kwargs: dict[str, Any]) -> bool:
        cache = _cache(kwargs)
        if is_watched(mixer.conv1d) or is_intercepted() or not are_known(kwargs, ("cache_params",)):
            return False
        return cache is None or not cache.layers[mixer.layer_idx].record_past

    def forward(
        self, mixer: Any, hidden_states: Tensor, *args: Any, popcorn_offsets: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        cache, mask, index = _cache(kwargs), kwargs.get("attention_mask"), mixer.layer_idx
        offsets = kwargs.get("cu_seq_lens_q") if popcorn_offsets is None else popcorn_offsets
        resumed = cache is not None and cache.has_previous_state(index)
        unserved = kwargs.get("seq_idx") is not None if offsets is None else resumed
        if args or unserved or not self.serves(mixer, kwargs):
            return self.stock.forward(mixer, hidden_states, *args, **kwargs)
        x = hidden_states if mask is None else (hidden_states * mask[:, :, None]).to(hidden_states.dtype)
        batch, seq = x.shape[:2]
        parts, z, b, a = _project(mixer, x)
        last = None
        if offsets is not None:
            offsets = offsets.to(x.device)
            if cache is not None:  # which holds the state of each row's last document
                last, inside = Recurrence(offsets=offsets).last_documents(batch, seq)
                tail = torch.cat(parts, -1).masked_fill(~inside[..., None], 0)
                cache.update_conv_state(tail.mT, index, conv_kernel_size=mixer.conv_kernel_size)
            *parts, b, a = (y.flatten(0, 1)[None] for y in (*parts, b, a))
        q, k, v = _convolve(mixer, parts, cache if offsets is None else None, resumed, offsets)
        q, k = (l2_norm(y.unflatten(2, (-1, mixer.head_k_dim))) for y in (q, k))
        v = v.unflatten(2, (-1, mixer.head_v_dim))

        decay = -mixer.A_log.float().exp() * F.softplus(a.float() + mixer.dt_bias)
        state = cache.layers[index].recurrent_states[0] if resumed else None
        y: Any = gated_delta_rule(q, k, v, decay, b.sigmoid(), None, state, cache is not None, offsets)
        if cache is not None:
            y, state = y
            cache.update_recurrent_state(state if last is None else state.index_select(0, last), index)
        y = mixer.norm(y.reshape(-1, mixer.head_v_dim), z.reshape(-1, mixer.head_v_dim))
        return mixer.out_proj(y.reshape(batch, seq, mixer.value_dim))


def _cache(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("cache", kwargs.get("cache_params"))


def _project(mixer: Any, x: Tensor) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
    """q, k and v, in one piece or in three, then the output gate and the inputs of beta and of the decay."""
    if hasattr(mixer, "in_proj_qkv"):
        qkv, z, b, a = project(x, [mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a])
        return [qkv], z, b, a
    q, k, v, z, b, a = mixer.fix_query_key_value_ordering(*project(x, [mixer.in_proj_qkvz, mixer.in_proj_ba]))
    return [q.flatten(2), k.flatten(2), v.flatten(2)], z, b, a


def _convolve(mixer: Any, parts: list[Tensor], cache: Any, resumed: bool, offsets: Tensor | None) -> Sequence[Tensor]:
    weight, bias = mixer.conv1d.weight.squeeze(1), mixer.conv1d.bias
    widths = [mixer.key_dim, mixer.key_dim, mixer.value_dim]
    if cache is None:  # one result would have to be copied apart for the ops that follow
        parts = parts if len(parts) == 3 else parts[0].split(widths, -1)
        filters = zip(parts, weight.split(widths), [None] * 3 if bias is None else bias.split(widths), strict=True)
        return [causal_conv1d(x, own, shift, "silu", None, False, offsets) for x, own, shift in filters]
    qkv, seq, taps = torch.cat(parts, -1) if len(parts) == 3 else parts[0], parts[0].shape[1], mixer.conv_kernel_size
    seen = cache.update_conv_state(qkv.mT, mixer.layer_idx, conv_kernel_size=taps)
    before = seen[..., -seq - taps + 1 : -seq].mT if resumed else None
    return causal_conv1d(qkv, weight, bias, "silu", before).split(widths, -1)


def recur(mixer: Any, x: Tensor, structure: Recurrence | None, kwargs: dict[str, Any]) -> Tensor:
    """Calls a recurrent mixer, replaced or not, so that no state flows from one document to the next."""
    if structure is None:
        return mixer(hidden_states=x, **kwargs)
    if structure.kept is not None:
        whole = Recurrence(structure.real, structure.offsets)
        return structure.kept.gather(recur(mixer, structure.kept.restore(x), whole, kwargs))
    kwargs = {name: value for name, value in kwargs.items() if name not in ("cu_seq_lens_q", "seq_idx")}
    if structure.offsets is None:
        return mixer(hidden_states=x, **kwargs)
    if type(swap := swap_of(mixer)) is GatedDelta and swap.serves(mixer, kwargs):
        return mixer(hidden_states=x, popcorn_offsets=structure.offsets, **kwargs)
    if (mask := kwargs["attention_mask"]) is not None:
        x = (x * mask[:, :, None]).to(x.dtype)
    kwargs["attention_mask"] = None
    if _cache(kwargs) is not None:  # zeros before a document leave the state empty
        inside = structure.last_documents(*x.shape[:2])[1].to(x.device)
        mixer(hidden_states=x.masked_fill(~inside[..., None], 0), **kwargs)
    kwargs = {name: value for name, value in kwargs.items() if name not in ("cache", "cache_params")}
    tokens, bounds = x.flatten(0, 1)[None], pairwise(structure.offsets.tolist())
    return torch.cat([mixer(hidden_states=tokens[:, a:b], **kwargs) for a, b in bounds], 1).view_as(x)


def _undecorated(fn: Any) -> Any:
    """Where the `kernels` package is installed, it turns these functions into modules."""
    return inspect.unwrap(inspect.getclosurevars(fn.forward).nonlocals["func"] if isinstance(fn, Module) else fn)


def _in_plain_torch(stock: type[Module]) -> Any:
    """The forward without the GPU kernels that it takes from other packages when they are installed."""
    scope = source_of(stock).__globals__
    names = {name: _undecorated(scope[name]) for name in _KERNEL_FUNCTIONS}
    if "causal_conv1d_forward" in scope:
        names["causal_conv1d_forward"] = rebound(_undecorated(scope["causal_conv1d_forward"]), names)
    return rebound(source_of(stock), names)


def swap_gated_delta(mixer: Any, stock: type[Module]) -> Swap:
    family_of(stock)
    from transformers.cache_utils import Cache, LinearAttentionLayer

    probe, taps = Probe(), mixer.conv_kernel_size
    sizes = {"num_k_heads": 2, "num_v_heads": 4, "head_k_dim": 4, "head_v_dim": 3, "key_dim": 8, "value_dim": 12}
    widths = {"qkvz": 40, "ba": 8, "qkv": 28, "z": 12, "b": 4, "a": 4}
    children = {
        **{f"in_proj_{name}": probe.linear(8, n) for name, n in widths.items() if hasattr(mixer, f"in_proj_{name}")},
        "conv1d": stand_in(mixer.conv1d, weight=probe.tensor(28, 1, taps), bias=None),
        "norm": Fake(torch.mul),
        "out_proj": probe.linear(12, 8),
    }
    twin = stand_in(mixer, **sizes, **children, layer_idx=0, dt_bias=probe.tensor(4), A_log=probe.tensor(4, scale=0.3))
    name = "cache" if "cache" in inspect.signature(stock.forward).parameters else "cache_params"
    swap, x, mask = GatedDelta(stock), probe.tensor(2, 9, 8), torch.arange(9) >= torch.tensor([[0], [2]])

    def run(forward: Any) -> list[Tensor]:
        """In one piece, then through a cache: a prompt, a token, and more tokens."""
        cache = {name: Cache(layers=[LinearAttentionLayer()])}
        with torch.no_grad():
            pieces = [forward(twin, piece, **cache) for piece in x.split([5, 1, 3], 1)]
        return [forward(twin, x, attention_mask=mask), *pieces]

    if not probe.agree(run(_in_plain_torch(stock)), run(swap.forward)):
        raise mismatch("gated_delta_rule")
    return swap
