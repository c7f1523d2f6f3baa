"""The frequencies of a rotary embedding, under the scalings that extend a model's context."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from popcorn._errors import unknown

Scaled = tuple[Tensor, float]  # the frequencies, and the amplitude of the tables


def _default(plain: Tensor, base: float) -> Scaled:
    return plain, 1.0


def _linear(plain: Tensor, base: float, factor: float) -> Scaled:
    return plain / factor, 1.0


def _llama3(
    plain: Tensor,
    base: float,
    factor: float,
    original_max_position_embeddings: int,
    low_freq_factor: float,
    high_freq_factor: float,
) -> Scaled:
    """Slows the channels that turn only a few times within the original context."""
    if high_freq_factor <= low_freq_factor:
        raise ValueError(
            f"RotaryEmbedding: high_freq_factor must exceed low_freq_factor {low_freq_factor}, got {high_freq_factor}"
        )
    turns = plain * original_max_position_embeddings / math.tau
    slowed = (high_freq_factor - turns) / (high_freq_factor - low_freq_factor)
    return plain.lerp(plain / factor, slowed.clamp(0, 1)), 1.0


def _yarn(
    plain: Tensor,
    base: float,
    factor: float,
    original_max_position_embeddings: int,
    beta_fast: float = 32,
    beta_slow: float = 1,
    truncate: bool = True,
    attention_factor: float | None = None,
    mscale: float | None = None,
    mscale_all_dim: float | None = None,
) -> Scaled:
    """Like `_llama3`, but the blend is linear in the channel's index, and the scores are sharpened."""

    def channel_with(turns: float) -> float:
        return len(plain) * math.log(original_max_position_embeddings / (turns * math.tau), base)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = channel_with(beta_fast), channel_with(beta_slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)  # the bound that checkpoints were trained with
    slowed = (torch.arange(len(plain), dtype=plain.dtype, device=plain.device) - first) / (last - first or 1e-3)
    amplitude = sharpening(mscale) / sharpening(mscale_all_dim) if mscale and mscale_all_dim else sharpening(1)
    return plain.lerp(plain / factor, slowed.clamp(0, 1)), attention_factor or amplitude


_SCALINGS: dict[str, Callable[..., Scaled]] = {"default": _default, "linear": _linear, "llama3": _llama3, "yarn": _yarn}


def frequencies(head_dim: int, base: float, scaling: Mapping[str, Any]) -> Scaled:
    """In float64 on the CPU. `scaling` has the keys of a Hugging Face config's `rope_parameters`."""
    options = {name: value for name, value in scaling.items() if value is not None and name != "rope_theta"}
    kind = options.pop("rope_type", options.pop("type", "default"))  # older config.json files say "type"
    if (share := options.pop("partial_rotary_factor", 1)) != 1:
        raise ValueError(
            f"RotaryEmbedding: it rotates whole heads, so partial_rotary_factor must be 1, got {share}; "
            "the op rotary_embedding rotates a part"
        )
    if kind not in _SCALINGS:
        raise ValueError(f"RotaryEmbedding: {unknown('rope_type', kind, _SCALINGS)}")
    signature = inspect.signature(_SCALINGS[kind])
    try:
        signature.bind(None, None, **options)
    except TypeError as error:
        keys = ", ".join(list(signature.parameters)[2:]) or "nothing else"
        raise ValueError(f"RotaryEmbedding: {kind} scaling: {error}; it takes {keys}") from None
    for name, value in {"base": base, **options}.items():
        is_switch = name == "truncate" or (name.startswith("mscale") and value == 0)
        if not is_switch and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ValueError(f"RotaryEmbedding: {name} must be a positive number, got {value!r}")
    plain = base ** (-torch.arange(0, head_dim, 2, dtype=torch.float64, device="cpu") / head_dim)
    return _SCALINGS[kind](plain, base, **options)
