"""Picks a device, and keeps the harness's work on it apart from the caller's."""

import contextlib
from collections.abc import Iterator

import torch

from popcorn._registry import default_device


def resolve_device(device: torch.device | str | None) -> torch.device:
    """The device with its index, or ValueError with the choices."""
    count = torch.cuda.device_count()
    try:
        found = default_device() if device is None else torch.device(device)
    except RuntimeError:
        found = torch.device("meta")
    if found.type == "cpu":
        return torch.device("cpu")
    if found.type != "cuda" or (found.index or 0) >= count:
        choices = ", ".join(["cpu", *(f"cuda:{index}" for index in range(count))])
        raise ValueError(f"cannot measure on the device {str(device)!r}; this machine has {choices}")
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Undo whatever modes the caller is in, and leave its random state as it was."""
    on_gpu = device.type == "cuda"
    with (
        torch.cuda.device(device) if on_gpu else contextlib.nullcontext(),
        torch.random.fork_rng([device] * on_gpu),
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
        # Activation checkpointing counts the tensors that are saved under its own hooks.
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        # Backward on this thread: the caller may itself be autograd's thread for the device.
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
