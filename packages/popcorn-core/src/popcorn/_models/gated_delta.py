"""Qwen3-Next's gated delta layer, with its convolution."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from popcorn._models.families import family_of, source_of
from popcorn._models.probe import Fake, Probe, mismatch, stand_in
from popcorn._models.rebinding import rebound
from popcorn._models.swap import Swap, is_watched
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

    def forward(self, mixer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        cache: Any = kwargs.get("cache", kwargs.get("cache_params"))
        mask, index = kwargs.get("attention_mask"), mixer.layer_idx
        offsets = kwargs.get("cu_seq_lens_q")
        if offsets is None:
            unserved = kwargs.get("seq_idx") is not None or (cache is not None and cache.layers[index].record_past)
        else:
            unserved = cache is not None or len(hidden_states) != 1
        if args or unserved or is_watched(mixer.conv1d):
            return self.stock.forward(mixer, hidden_states, *args, **kwargs)
        x = hidden_states if mask is None else (hidden_states * mask[:, :, None]).to(hidden_states.dtype)
        resumed = cache is not None and cache.has_previous_state(index)

        q, k, v, z, b, a = mixer.fix_query_key_value_ordering(mixer.in_proj_qkvz(x), mixer.in_proj_ba(x))
        parts = _convolve(mixer, [q.flatten(2), k.flatten(2), v.flatten(2)], cache, resumed, offsets)
        q, k, v = parts[0].view(q.shape), parts[1].view(k.shape), parts[2].view(v.shape)

        decay = -mixer.A_log.float().exp() * F.softplus(a.float() + mixer.dt_bias)
        state = cache.layers[index].recurrent_states[0] if resumed else None
        y: Any = gated_delta_rule(
            l2_norm(q), l2_norm(k), v, decay, b.sigmoid(), None, state, cache is not None, offsets
        )
        if cache is not None:
            y, state = y
            cache.update_recurrent_state(state, index)
        y = mixer.norm(y.reshape(-1, mixer.head_v_dim), z.reshape(-1, mixer.head_v_dim))
        return mixer.out_proj(y.reshape(*x.shape[:2], mixer.value_dim))


def _convolve(mixer: Any, parts: list[Tensor], cache: Any, resumed: bool, offsets: Tensor | None) -> Sequence[Tensor]:
    weight, bias, widths = mixer.conv1d.weight.squeeze(1), mixer.conv1d.bias, [x.shape[-1] for x in parts]
    if cache is None:  # joining them and taking them apart again would move more bytes than the convolution does
        filters = zip(parts, weight.split(widths), [None] * 3 if bias is None else bias.split(widths), strict=True)
        return [causal_conv1d(x, own, shift, "silu", None, False, offsets) for x, own, shift in filters]
    qkv, seq, taps = torch.cat(parts, -1), parts[0].shape[1], mixer.conv_kernel_size
    seen = cache.update_conv_state(qkv.mT, mixer.layer_idx, conv_kernel_size=taps)
    before = seen[..., -seq - taps + 1 : -seq].mT if resumed else None
    return causal_conv1d(qkv, weight, bias, "silu", before).split(widths, -1)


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
    children = {
        "in_proj_qkvz": probe.linear(8, 40),
        "in_proj_ba": probe.linear(8, 8),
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
