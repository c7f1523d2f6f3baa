"""Carries a context variable into activation checkpointing's second run of a function.

That run happens on autograd's threads, or after the caller's `with` block has ended. It has to choose the kernels
that the first run chose, because it supplies their saved tensors.
"""

import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import is_inference_mode_enabled

from popcorn._compat import is_fwd_grad_enabled, top_saved_tensors_default_hooks

saved_tensor_hooks = top_saved_tensors_default_hooks
_outside_functions = is_fwd_grad_enabled  # off in an autograd.Function's forward, and in inference mode
_MODULE = "torch.utils.checkpoint"


@dataclass(frozen=True)
class _Bound:
    function: Callable[..., Any]
    variable: ContextVar[Any]
    value: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        token = self.variable.set(self.value)
        try:
            return self.function(*args, **kwargs)
        finally:
            self.variable.reset(token)


def recompute_with(variable: ContextVar[Any], value: Any) -> None:
    """Have the checkpoints that are running recompute with this value, unless they already have one."""
    if saved_tensor_hooks(True) or not (_outside_functions() or is_inference_mode_enabled()):
        for owner, name in _running():
            if (function := getattr(owner, name, None)) and not isinstance(function, _Bound):
                setattr(owner, name, _Bound(function, variable, value))


def _running() -> Iterator[tuple[Any, str]]:
    """For each running checkpoint, the object and attribute that hold its function. PyTorch has no API for this."""
    hooks = saved_tensor_hooks(True)
    if hooks and getattr(hooks[0], "__module__", None) == _MODULE:
        for name, cell in zip(hooks[0].__code__.co_freevars, hooks[0].__closure__ or (), strict=True):
            if name == "frame":
                yield cell.cell_contents, "recompute_fn"
    frame: Any = None if _outside_functions() else sys._getframe()
    while frame:
        if frame.f_code.co_qualname == "CheckpointFunction.forward":  # use_reentrant=True
            yield frame.f_locals.get("ctx"), "run_function"
        frame = frame.f_back


def is_checkpoint_signal(error: Exception) -> bool:
    """Whether this is the exception with which checkpointing ends a recomputation early, which must pass through."""
    return type(error).__module__ == _MODULE
