"""Layers with a gated delta rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from popcorn._models.mixers.mixer import HIDDEN, Mixer, Scan, linears
from popcorn._models.probe import Fake, Probe
from popcorn._models.projections import project
from popcorn.kernels import gated_delta_rule, kda, kda_gate, l2_norm


@dataclass
class GatedDelta(Mixer):
    """Of Qwen3-Next, Qwen3.5 and OLMo Hybrid."""

    @property
    def ops(self) -> tuple[str, ...]:
        return ("causal_conv1d", "l2_norm", "kda_gate", "gated_delta_rule")

    def inputs(self, mixer: Any, x: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        if hasattr(mixer, "in_proj_qkv"):
            *parts, z, b, a = project(x, [mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a])
        elif hasattr(mixer, "in_proj_qkvz"):
            *parts, z, b, a = mixer.fix_query_key_value_ordering(*project(x, [mixer.in_proj_qkvz, mixer.in_proj_ba]))
        else:
            *parts, z, b, a = project(x, [getattr(mixer, f"{name}_proj") for name in "qkvgba"])
        return [part.flatten(2) for part in parts], [b, a], z.flatten(2)

    def widths(self, mixer: Any) -> list[int]:
        return [mixer.key_dim, mixer.key_dim, mixer.value_dim]

    def scan(self, mixer: Any, tokens: Sequence[Tensor], scan: Scan) -> Any:
        q, k, v, b, a = tokens
        q, k = (l2_norm(y.unflatten(2, (-1, mixer.head_k_dim))) for y in (q, k))
        v, beta = v.unflatten(2, (-1, mixer.head_v_dim)), b.sigmoid()
        decay = kda_gate(a.unsqueeze(3), mixer.A_log, mixer.dt_bias).squeeze(3)  # one launch in place of seven
        beta = 2 * beta if getattr(mixer, "allow_neg_eigval", False) else beta
        return gated_delta_rule(q, k, v, decay, beta, None, scan.state, scan.caches, scan.offsets)

    def last_layers(self, mixer: Any) -> tuple[Any, Module]:
        """The gated norm and the output layer."""
        return (mixer.norm, mixer.out_proj) if hasattr(mixer, "out_proj") else (mixer.o_norm, mixer.o_proj)

    def output(self, mixer: Any, y: Tensor, gate: Tensor) -> tuple[Tensor, Module]:
        norm, out = self.last_layers(mixer)
        return norm(y.reshape(-1, mixer.head_v_dim), gate.reshape(-1, mixer.head_v_dim)).reshape(gate.shape), out

    def small(self, mixer: Any, probe: Probe) -> dict[str, Any]:
        norm, out = ("norm", "out_proj") if hasattr(mixer, "out_proj") else ("o_norm", "o_proj")
        return {
            "num_k_heads": 2,
            "num_v_heads": 4,
            "head_k_dim": 4,
            "head_v_dim": 3,
            "key_dim": 8,
            "value_dim": 12,
            **linears(mixer, probe, in_proj_qkvz=40, in_proj_ba=8, in_proj_qkv=28, in_proj_z=12, in_proj_b=4),
            **linears(mixer, probe, in_proj_a=4, q_proj=8, k_proj=8, v_proj=12, g_proj=12, b_proj=4, a_proj=4),
            norm: Fake(torch.mul),
            out: probe.linear(12, HIDDEN),
            "dt_bias": probe.tensor(4),
            "A_log": probe.tensor(4, scale=0.3),
        }


@dataclass
class KimiDelta(Mixer):
    @property
    def ops(self) -> tuple[str, ...]:
        return ("causal_conv1d", "l2_norm", "kda")

    def inputs(self, mixer: Any, x: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        *parts, b, low = project(x, [mixer.q_proj, mixer.k_proj, mixer.v_proj, mixer.b_proj, mixer.g_a_proj])
        return parts, [mixer.forget_gate(x), b], mixer.g_b_proj(low)

    def widths(self, mixer: Any) -> list[int]:
        return [mixer.qkv_dim] * 3

    def scan(self, mixer: Any, tokens: Sequence[Tensor], scan: Scan) -> Any:
        (q, k, v), (decay, b) = (y.unflatten(2, (-1, mixer.head_dim)) for y in tokens[:3]), tokens[3:]
        return kda(l2_norm(q), l2_norm(k), v, decay, b.sigmoid(), None, scan.state, scan.caches, scan.offsets)

    def output(self, mixer: Any, y: Tensor, gate: Tensor) -> tuple[Tensor, Module]:
        return mixer.o_norm(*(x.unflatten(2, (-1, mixer.head_dim)) for x in (y, gate))).flatten(2), mixer.o_proj

    def small(self, mixer: Any, probe: Probe) -> dict[str, Any]:
        rates = probe.linear(HIDDEN, 8)
        return {
            "num_heads": 2,
            "head_dim": 4,
            "qkv_dim": 8,
            "o_norm": Fake(torch.mul),
            **linears(mixer, probe, q_proj=8, k_proj=8, v_proj=8, b_proj=2, g_a_proj=8, g_b_proj=8, o_proj=8),
            "forget_gate": Fake(lambda x: F.logsigmoid(rates(x)).unflatten(2, (2, 4))),
        }
