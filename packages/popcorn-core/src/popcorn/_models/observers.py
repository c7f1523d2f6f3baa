"""Finds the hooks, wrappers and modes that would notice if a model's own code did not run as it is written."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from popcorn import _compat
from popcorn._compat import get_current_function_mode_stack, len_torch_function_stack, scaled_dot_product_attention

GLOBAL_HOOKS = (
    _compat.global_forward_pre_hooks,
    _compat.global_forward_hooks,
    _compat.global_backward_pre_hooks,
    _compat.global_backward_hooks,
)
# transformers leaves these hooks in place for good, but they only act in a call that asks for their outputs.
_RECORDER = "transformers.utils.output_capturing"
_SHARDING = "torch.distributed.fsdp"
# The children in which torch.compile, checkpoint_wrapper and FSDP keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# The packages whose modules treat each token alike, wherever it stands in a batch.
_TOKENWISE = (
    *(f"torch.nn.modules.{name}" for name in ("activation", "container", "dropout", "linear", "normalization")),
    *("transformers.activations", "peft.tuners.lora", "peft.utils.other", "bitsandbytes.nn", "popcorn.nn._norms"),
    *("torch.distributed.fsdp", "torch.distributed.algorithms._checkpoint", "torch._dynamo.eval_frame"),
)


def is_watched(module: Module, harmless: tuple[str, ...] = (_RECORDER,)) -> bool:
    """Whether a hook or a wrapper would notice if this module's call were skipped or its arguments changed.

    Forward hooks that come from the `harmless` packages don't count.
    """
    if module._backward_hooks or module._backward_pre_hooks or any(GLOBAL_HOOKS):
        return True
    if module._forward_hooks or module._forward_pre_hooks:
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if not (getattr(hook, "__module__", None) or "").startswith(harmless):
                return True
    return "forward" in module.__dict__


def is_inspected(module: Module) -> bool:
    """Whether something looks at the module's masks or at the layout of its tokens. FSDP's hooks look at neither."""
    return is_watched(module, (_RECORDER, _SHARDING))


def unwrapped(module: Module) -> Any:
    """The module inside PyTorch's own wrappers, unless one of those is inspected."""
    for name in _WRAPPED:
        if name in module._modules and not is_inspected(module):
            return unwrapped(module._modules[name])  # type: ignore[arg-type]
    return module


def descendants(modules: Iterable[Module]) -> list[Any]:
    """These modules and all inside them. `Module.modules` takes five times as long, since it also builds names."""
    found: list[Any] = list(modules)
    for module in found:
        if module._modules:
            found.extend(child for child in module._modules.values() if child is not None)
    return found


@functools.cache
def is_tokenwise(cls: type[Module], home: str) -> bool:
    """Whether modules of this class need no particular layout. `home` is the file of a family that the patch knows."""
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    return owner in (Module, torch.nn.Conv1d) or owner.__module__.startswith((home, *_TOKENWISE))


def is_compiled(module: Module) -> bool:
    return "_compiled_call_impl" in module.__dict__ or "_orig_mod" in module._modules


def is_intercepted() -> bool:
    """Whether a `TorchFunctionMode` is waiting for the functions that the model's own code calls.

    PyTorch's own modes, for the default device and for tracing, take any function.
    """
    if not len_torch_function_stack():
        return False
    homes = [type(mode).__module__ for mode in get_current_function_mode_stack()]
    return any(not home.startswith("torch.") or home.startswith("torch.distributed") for home in homes)


def is_sdpa_replaced() -> bool:
    """Context parallelism, for one, puts a function of its own in `torch.nn.functional`."""
    return F.scaled_dot_product_attention is not scaled_dot_product_attention


class OwnCode(TorchFunctionMode):
    """A mode that changes nothing, but under which patched modules run their own code, as they do under any."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))
