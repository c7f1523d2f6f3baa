"""Offsets of packed sequences that the host can read without waiting for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def known_offsets(bounds: Sequence[int], device: torch.device) -> Tensor:
    """`bounds` as an int32 tensor whose `tolist` answers from the host's copy. It must never be written to.

    Implementations size their launches from `tolist`, which would otherwise wait once in every layer.
    """
    offsets = torch.tensor(bounds, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
    vars(offsets)["tolist"] = list(bounds).copy
    return offsets


def is_on_host(offsets: Tensor) -> bool:
    return offsets.is_cpu or "tolist" in vars(offsets)
