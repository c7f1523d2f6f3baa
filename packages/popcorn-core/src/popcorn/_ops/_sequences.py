"""Types and helpers that the linear recurrences share."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn._ops._common import LOG_GATE, MODERATE, NORMAL, positive
from popcorn._ops._recurrence import PACKING
from popcorn._ops._shapes import Shape, sequences
from popcorn.spec import Float, MixedFloat

Keys = Float[Tensor, "batch seq heads key_dim", MODERATE]
HeadValues = Float[Tensor, "batch seq heads value_dim", MODERATE]
HeadGates = MixedFloat[Tensor, "batch seq heads", LOG_GATE]
KeyGates = MixedFloat[Tensor, "batch seq heads key_dim", LOG_GATE]
Memory = MixedFloat[Tensor, "states heads key_dim value_dim", NORMAL]
Result = Tensor | tuple[Tensor, Tensor]


def at_lengths(*models: Mapping[str, int]) -> list[Shape]:
    """Each model from decoding to training."""
    shapes: list[Shape] = [{**model} for model in models]
    return sequences(*shapes, lengths=[(1, 1), (64, 1), (2, 64), (4, 512), (1, 4096)])


HEAD_RULES = [positive("key_dim"), *PACKING]
HEAD_SHAPES = at_lengths(
    {"heads": 4, "key_dim": 64, "value_dim": 64},
    {"heads": 16, "key_dim": 128, "value_dim": 128},
    {"heads": 4, "key_dim": 128, "value_dim": 256},
)
CHANNEL_SHAPES = at_lengths({"hidden": 256}, {"hidden": 2048}, {"hidden": 4096})


def training_and_decoding(**options: Any) -> list[dict[str, Any]]:
    """Models train without a state, and decode from a float32 one."""
    return [options, {**options, "initial_state": torch.float32, "output_final_state": True}]


def memory_flops(batch: int, seq: int, heads: int, key_dim: int, value_dim: int) -> int:
    """One write and one read of the memory for each token."""
    return 4 * batch * seq * heads * key_dim * value_dim


def finish(output: Tensor, like: Tensor, state: Tensor | None, output_final_state: bool) -> Result:
    """The output rounded to the dtype of `like`, with the state if that was asked for."""
    output = output.to(like.dtype).contiguous()
    return (output, state.contiguous()) if output_final_state and state is not None else output


def with_ones(v: Tensor, normalize: bool) -> Tensor:
    """A weighted sum of these values has the sum of the weights in its first column, if that is needed."""
    return F.pad(v, (1, 0), value=1.0) if normalize else v


def normalized(sums: Tensor, normalize: bool, eps: float) -> Tensor:
    """Weighted sums of `with_ones` values as the op's output."""
    if not normalize:
        return sums
    total, numerator = sums.split([1, sums.shape[-1] - 1], -1)
    return numerator / (total + eps)
