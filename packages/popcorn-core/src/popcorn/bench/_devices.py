"""Picks a device, and keeps the harness's work on it apart from the caller's."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from popcorn import _compat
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
def _without_saved_tensor_hooks() -> Iterator[None]:
    """Activation checkpointing counts the tensors that are saved under its hooks.

    They are removed, not covered by others, because any hook turns off autograd's check for overwritten tensors.
    """
    removed = []
    while hooks := _compat.top_saved_tensors_default_hooks(True):
        removed.append(hooks)
        _compat.pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(removed):
            _compat.push_saved_tensors_default_hooks(*hooks)


@contextlib.contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    """Restores the global random state, which a kernel or its library may draw from.

    This is skipped while other threads run, as rewinding would give them the same numbers twice.
    """

    def is_alone() -> bool:
        return sum(not thread.name.startswith("popcorn-") for thread in threading.enumerate()) == 1

    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    states = [rng.get_state() for rng in generators] if is_alone() else []
    try:
        yield
    finally:
        for rng, state in zip(generators, states if is_alone() else [], strict=False):
            rng.set_state(state)


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Undo whatever modes the caller is in."""
    with (
        torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
        _random_state_kept(device),
        torch.inference_mode(False),
        # The caller's autocast block would keep the casts of our weights until it ends.
        torch.autocast(device.type, enabled=False, cache_enabled=False),
        _without_saved_tensor_hooks(),
        # Backward on this thread: the caller may itself be autograd's thread for the device.
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
