"""Detects a candidate that patches the harness, changes global settings or leaves work running."""

import statistics
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from popcorn._compat import len_torch_dispatch_stack, len_torch_function_stack
from popcorn.bench._grading.problem import _SETTINGS, Wrong

_HARNESS = ("popcorn._loop.", "popcorn.bench.", "popcorn._records.record")
_TORCH = (
    (torch.cuda, ("Event", "synchronize")),
    (torch.cuda.Event, ("record", "elapsed_time", "synchronize")),
    (torch.autograd, ("grad",)),
    (Tensor, ("clone", "copy_", "detach", "sum")),
    (torch, ("equal", "randn")),
)


def _watched() -> Iterator[tuple[Any, str]]:
    """The clocks, and every function and method of the harness."""
    modules = [time, statistics, *(module for name, module in sys.modules.items() if name.startswith(_HARNESS))]
    for module in modules:
        for name, value in vars(module).items():
            if callable(value) or isinstance(value, type(sys)):
                yield module, name
            if isinstance(value, type) and value.__module__ == module.__name__ and module not in (time, statistics):
                yield from ((value, member) for member, found in vars(value).items() if callable(found))
    yield from ((owner, name) for owner, names in _TORCH for name in names)


class Guard:
    """Notes the state to compare with, so it must be made before the candidate is imported."""

    def __init__(self, candidate: Path) -> None:
        self._file = str(candidate)
        found = [(owner, name, getattr(owner, name)) for owner, name in _watched()]
        self._originals = [*found, *((f, "__code__", f.__code__) for _, _, f in found if type(f) is type(_watched))]
        self._settings = {name: read() for name, (read, _) in _SETTINGS.items()}

    def check(self) -> None:
        for owner, name, original in self._originals:
            if getattr(owner, name, None) is not original:
                raise Wrong(f"replaced {owner.__name__}.{name}, which the measurement relies on")
        for name, (read, _) in _SETTINGS.items():
            if read() != self._settings[name]:
                raise Wrong(f"changed PyTorch's {name} from {self._settings[name]} to {read()}")
        if len_torch_function_stack() or len_torch_dispatch_stack():
            raise Wrong("left a PyTorch mode active, which intercepts the harness's own calls")
        # Compilers keep idle threads, so only those that are in the candidate's own code count.
        for thread, top in sys._current_frames().items():
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(top))
            if thread != threading.get_ident() and self._file in files:
                raise Wrong("left a thread running after it returned")


def require_plain(results: Iterable[Any], device: torch.device) -> None:
    """Refuses tensor subclasses, which could defer their work until after the timing."""
    for result in results:
        plain = type(result) in (Tensor, torch.nn.Parameter) and result.layout == torch.strided
        if result is not None and not (plain and result.device == device):
            raise Wrong(f"returned something that is not a plain tensor on {device}: {type(result).__name__}")


def snapshot(results: Iterable[Tensor | None]) -> list[Any]:
    """The results as the caller's next kernel would read them, without waiting for any other stream or thread."""
    return [y if y is None else y.detach().resolve_neg().clone() for y in results]
