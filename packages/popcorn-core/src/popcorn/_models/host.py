"""Copies between the host and a device that wait as little as they can."""

from typing import Any

import torch
from torch import Tensor

from popcorn._models.linear import is_transformed


class HostCopy:
    """A tensor on its way to the host. Once a later copy has arrived, reading this one doesn't wait."""

    def __init__(self, x: Tensor) -> None:
        self._copy = x.to("cpu", non_blocking=x.is_cuda)
        self._event = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None

    def read(self) -> Tensor:
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        return self._copy


def on_host(*tensors: Tensor | None) -> list[Any]:
    """Copies, for one wait."""
    copies = [None if x is None else HostCopy(x) for x in tensors]
    return [copy and copy.read() for copy in reversed(copies)][::-1]


def upload(x: Tensor, device: torch.device) -> Tensor:
    return x.to(device, non_blocking=device.type == "cuda")


def is_readable(x: Tensor) -> bool:
    """Whether the host may look at the values, which it cannot while they are traced, transformed or captured."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta:
        return False
    return not (is_transformed() or (x.is_cuda and torch.cuda.is_current_stream_capturing()))
