"""Mamba's layers, and the gated convolution that has no recurrence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from popcorn._compat import buffers_of, children_of
from popcorn._models.linear import is_bare_linear
from popcorn._models.mixers.mixer import HIDDEN, Mixer, Scan
from popcorn._models.probe import Fake, Probe
from popcorn.kernels import mamba2_scan, selective_scan


def _fake_norm(run: Any) -> Module:
    """The model's own code hands these attributes to a fused kernel, which the probe goes without."""
    norm: Any = Fake(run)
    norm.weight = norm.variance_epsilon = None
    return norm


@dataclass
class Mamba2(Mixer):
    """Also of Nemotron-H, Falcon-H1, Bamba and Granite 4."""

    @property
    def ops(self) -> tuple[str, ...]:
        return ("causal_conv1d", "mamba2_scan")

    def inputs(self, mixer: Any, x: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        if hasattr(mixer, "mup_vector"):  # Falcon-H1's buffer, which stays in float32 under FSDP's mixed precision
            y = mixer.in_proj(x * mixer.ssm_in_multiplier)
            y = (y * mixer.mup_vector).to(y.dtype)
        else:
            y = mixer.in_proj(x)
        gate, convolved, steps = y.split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], -1)
        return [convolved], [steps], gate

    def widths(self, mixer: Any) -> list[int]:
        return [mixer.intermediate_size, *[mixer.n_groups * mixer.ssm_state_size] * 2]

    def scan(self, mixer: Any, tokens: Sequence[Tensor], scan: Scan) -> Any:
        (*convolved, steps), bias, limits = tokens, mixer.dt_bias, tuple(mixer.time_step_limit)
        x, B, C = convolved if scan.mask is None else [(y * scan.mask).to(y.dtype) for y in convolved]
        x, B, C = x.unflatten(2, (mixer.num_heads, -1)), *(y.unflatten(2, (mixer.n_groups, -1)) for y in (B, C))
        # transformers doesn't limit the steps while it decodes.
        if limits != (0.0, math.inf) and not (scan.state is not None and x.shape[1] == 1):
            steps, bias = F.softplus(steps.float() + bias).clamp(*limits), None
        rates, softplus = -mixer.A_log.float().exp(), bias is not None
        return mamba2_scan(x, steps, rates, B, C, mixer.D, bias, softplus, scan.state, scan.caches, scan.offsets)

    def output(self, mixer: Any, y: Tensor, gate: Tensor) -> tuple[Tensor, Module]:
        has_norm = getattr(mixer, "mamba_rms_norm", True)
        return (mixer.norm(y, gate) if has_norm else y * F.silu(gate)).to(y.dtype), mixer.out_proj

    def small(self, mixer: Any, probe: Probe) -> dict[str, Any]:
        return {
            "num_heads": 4,
            "head_dim": 3,
            "intermediate_size": 12,
            "n_groups": 2,
            "ssm_state_size": 5,
            "conv_dim": 32,
            "groups_time_state_size": 10,
            "chunk_size": 4,
            "norm": _fake_norm(torch.mul),
            "in_proj": probe.linear(HIDDEN, 48),
            "out_proj": probe.linear(12, HIDDEN),
            "dt_bias": probe.tensor(4),
            "A_log": probe.tensor(4, scale=0.3),
            "D": probe.tensor(4),
            **({"mup_vector": probe.noise(1, 1, 48)} if "mup_vector" in buffers_of(mixer) else {}),
        }


@dataclass
class Mamba(Mixer):
    """Also of Falcon Mamba and Jamba, which normalize the inputs of the scan."""

    resumes_prompts: ClassVar[bool] = False  # transformers starts such a scan afresh
    norms: ClassVar[tuple[str, ...]] = ("dt_layernorm", "b_layernorm", "c_layernorm")

    @property
    def ops(self) -> tuple[str, ...]:
        return ("causal_conv1d", "selective_scan")

    def serves(self, mixer: Any, kwargs: dict[str, Any]) -> bool:
        return is_bare_linear(mixer.dt_proj) and super().serves(mixer, kwargs)

    def inputs(self, mixer: Any, x: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        convolved, gate = mixer.in_proj(x).chunk(2, -1)
        return [convolved], [gate], gate

    def widths(self, mixer: Any) -> list[int]:
        return [mixer.intermediate_size]

    def scan(self, mixer: Any, tokens: Sequence[Tensor], scan: Scan) -> Any:
        x, gate = tokens
        x = x if scan.mask is None else (x * scan.mask).to(x.dtype)
        parts = mixer.x_proj(x).split([mixer.time_step_rank, mixer.ssm_state_size, mixer.ssm_state_size], -1)
        if hasattr(mixer, self.norms[0]):
            parts = [getattr(mixer, name)(y).to(x.dtype) for name, y in zip(self.norms, parts, strict=True)]
        steps, bias, rates = F.linear(parts[0], mixer.dt_proj.weight), mixer.dt_proj.bias, -mixer.A_log.float().exp()
        arguments = x, steps, rates, parts[1], parts[2], mixer.D.float(), gate, bias.float(), True
        return selective_scan(*arguments, scan.state, scan.caches, scan.offsets)

    def output(self, mixer: Any, y: Tensor, gate: Tensor) -> tuple[Tensor, Module]:
        return y, mixer.out_proj

    def small(self, mixer: Any, probe: Probe) -> dict[str, Any]:
        return {
            "intermediate_size": 12,
            "ssm_state_size": 5,
            "time_step_rank": 3,
            "use_mambapy": False,
            "in_proj": probe.linear(HIDDEN, 24),
            "x_proj": probe.linear(12, 13),
            "dt_proj": probe.linear(3, 12),
            "out_proj": probe.linear(12, HIDDEN),
            "A_log": probe.tensor(12, 5, scale=0.3),
            "D": probe.tensor(12),
            **{name: _fake_norm(torch.tanh) for name in self.norms if name in children_of(mixer)},
        }


@dataclass
class ShortConv(Mixer):
    """LFM2's gated convolution, which has no recurrence."""

    conv: ClassVar[str] = "conv"
    activation: ClassVar[Any] = None
    has_state: ClassVar[bool] = False

    @property
    def ops(self) -> tuple[str, ...]:
        return ("causal_conv1d",)

    def inputs(self, mixer: Any, x: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        before, after, y = mixer.in_proj(x).chunk(3, -1)
        return [before * y], [], after

    def widths(self, mixer: Any) -> list[int]:
        return [mixer.conv.out_channels]

    def scan(self, mixer: Any, tokens: Sequence[Tensor], scan: Scan) -> Any:
        return tokens[0]

    def output(self, mixer: Any, y: Tensor, gate: Tensor) -> tuple[Tensor, Module]:
        return gate * y, mixer.out_proj

    def small(self, mixer: Any, probe: Probe) -> dict[str, Any]:
        width = mixer.conv.out_channels
        return {"in_proj": probe.linear(HIDDEN, 3 * width), "out_proj": probe.linear(width, HIDDEN)}
