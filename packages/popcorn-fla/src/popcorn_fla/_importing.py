"""Imports FLA, and takes back what that does to the rest of the process."""

import functools
import importlib
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.distributions import Distribution

from popcorn import _compat

# Modules with tuned kernels that their own package doesn't import.
_UNLISTED = (
    "attn.decoding",
    "rwkv7.channel_mixing",
    "rwkv7.fused_addcmul",
    "rwkv7.fused_k_update",
    "rwkv7.gate_output_correction",
)
_IMPORTING = threading.Lock()


@functools.cache
def import_fla() -> None:
    with _IMPORTING:
        if "fla.utils" not in sys.modules:  # otherwise the changes are the user's own
            _import_and_restore()


def _import_and_restore() -> None:
    from triton.runtime.autotuner import Autotuner

    run, allocator, validating = Autotuner.run, _compat.allocator.get(), _compat.validate_args
    try:
        _import_kernels()
    finally:
        Autotuner.run = run
        # Importing FLA calls torch.compile, which switches off the argument checks of torch.distributions.
        Distribution.set_default_validate_args(validating)
        if not isinstance(allocator, _compat.NullAllocator):  # without one of the user's, FLA needs its own
            _compat.set_allocator(allocator)
    # FLA puts a lock on every Triton autotuner, as two devices' backward threads can tune one kernel at once. Only
    # FLA's own autotuners keep it.
    lock = importlib.import_module("fla.utils.env").AUTOTUNE_LOCK
    for tuner in {kernel for kernel in _kernels() if isinstance(kernel, Autotuner)}:
        tuner.run = _holding(lock, tuner.run)


def _import_kernels() -> None:
    for package in ("fla.ops", "fla.modules"):
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            if module.ispkg:
                importlib.import_module(f"{package}.{module.name}")
    for name in _UNLISTED:
        importlib.import_module(f"fla.ops.{name}")


def _kernels() -> Iterator[Any]:
    """Each layer of each kernel in FLA's imported modules."""
    from triton.runtime import KernelInterface

    modules = [module for name, module in sys.modules.copy().items() if name.startswith("fla.")]
    for value in [value for module in modules for value in vars(module).values()]:
        while isinstance(value, KernelInterface):
            yield value
            value = getattr(value, "fn", None)


def _holding(lock: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    def locked(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return run(*args, **kwargs)

    return locked
